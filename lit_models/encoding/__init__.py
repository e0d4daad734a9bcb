"""Frozen encoders, run by `Trainer.predict` to fill a cache."""

from .codec import Codec
from .latent_encoder import LatentEncoder
from .loading import load_recorded_codec
from .text_encoder import TextEncoder

__all__ = ["Codec", "LatentEncoder", "TextEncoder", "load_recorded_codec"]
