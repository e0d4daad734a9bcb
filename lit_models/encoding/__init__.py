"""Frozen encoders, run by `Trainer.predict` to fill a cache."""

from .latent_encoder import LatentEncoder

__all__ = ["LatentEncoder"]
