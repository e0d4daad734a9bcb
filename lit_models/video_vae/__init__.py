"""The causal video VAE."""

from .causal import CausalAutoencoder
from .discriminator import PatchDiscriminator
from .light import LightAutoencoder
from .module import VideoBatch, VideoVAE

__all__ = ["CausalAutoencoder", "LightAutoencoder", "PatchDiscriminator", "VideoBatch", "VideoVAE"]
