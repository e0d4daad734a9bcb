"""Frozen encoders, run by `Trainer.predict` to fill a cache."""

from .latent_encoder import LatentEncoder
from .text_encoder import TextEncoder

__all__ = ["LatentEncoder", "TextEncoder"]
