"""Frozen encoders, run by `Trainer.predict` to fill a cache."""

from .codec import Codec
from .latent_encoder import LatentEncoder
from .layouts import CameraLayout, LayoutName, compose, read_resized
from .loading import load_recorded_codec
from .text_encoder import TextEncoder
from .text_encoder import clean as clean_text

__all__ = [
    "CameraLayout",
    "Codec",
    "LatentEncoder",
    "LayoutName",
    "TextEncoder",
    "clean_text",
    "compose",
    "load_recorded_codec",
    "read_resized",
]
