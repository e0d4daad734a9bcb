"""The causal video VAE."""

from .batch import VideoBatch
from .causal import CausalAutoencoder
from .discriminator import PatchDiscriminator
from .light import LightAutoencoder
from .module import VideoVAE

__all__ = ["CausalAutoencoder", "LightAutoencoder", "PatchDiscriminator", "VideoBatch", "VideoVAE"]
