"""The causal video VAE."""

from .batch import VideoBatch
from .causal import CausalAutoencoder
from .chunked import ChunkedAutoencoder
from .discriminator import PatchDiscriminator
from .light import LightAutoencoder
from .module import VideoVAE
from .perceptual import Perceptual
from .scoring import SSIM_WINDOW, psnr, psnr_from_mse, ssim
from .stream import Stream
from .views import camera_pixels, mean_over_cameras, shortest_side
from .wan import WanAutoencoder, from_patches, to_patches
from .wan_weights import ORIGINAL_NAMES, WanWeights, read_if_ours, read_vae

__all__ = [
    "ORIGINAL_NAMES",
    "SSIM_WINDOW",
    "CausalAutoencoder",
    "ChunkedAutoencoder",
    "LightAutoencoder",
    "PatchDiscriminator",
    "Perceptual",
    "Stream",
    "VideoBatch",
    "VideoVAE",
    "WanAutoencoder",
    "WanWeights",
    "camera_pixels",
    "from_patches",
    "mean_over_cameras",
    "psnr",
    "psnr_from_mse",
    "read_if_ours",
    "read_vae",
    "shortest_side",
    "ssim",
    "to_patches",
]
