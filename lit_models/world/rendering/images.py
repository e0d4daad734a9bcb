"""Resizing and blurring images on the CPU. An image is a float tensor [...,3,H,W] in [-1,1] unless it says `pixels`."""

from functools import lru_cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

Size = tuple[int, int]
"""A height and a width."""


def size_of(pixels: np.ndarray) -> Size:
    height, width = pixels.shape[:2]
    return height, width


def scaled_to_area(size: Size, area: int) -> Size:
    """Return a size of the same shape with about this many pixels, or `size` itself if it has fewer."""
    height, width = size
    scale = min(1, (area / (height * width)) ** 0.5)
    return max(1, round(height * scale)), max(1, round(width * scale))


def resized_pixels(pixels: np.ndarray, size: Size) -> np.ndarray:
    """Resize uint8 [H,W,3]. It shrinks as a latent cache's frames do, and enlarges by bicubic interpolation."""
    if size_of(pixels) == size:
        return pixels
    shrinks = size[0] <= pixels.shape[0] and size[1] <= pixels.shape[1]
    mode = "bilinear" if shrinks else "bicubic"
    channels_first = torch.tensor(pixels).permute(2, 0, 1)
    resized = F.interpolate(channels_first[None], size, mode=mode, antialias=True)
    return resized[0].permute(1, 2, 0).contiguous().numpy()


def to_image(pixels: np.ndarray, size: Size) -> Tensor:
    """Convert uint8 [H,W,3] to an image [3,*size]."""
    channels_first = torch.tensor(resized_pixels(pixels, size)).permute(2, 0, 1).contiguous()
    return channels_first.float().div_(127.5).sub_(1)


def blurred(images: Tensor, sigma: float) -> Tensor:
    """Blur with a Gaussian of `sigma` pixels. For small images, two matrix products are faster than a convolution."""
    height, width = images.shape[-2:]
    return _gaussian_matrix(height, sigma) @ images @ _gaussian_matrix(width, sigma).T


@lru_cache(maxsize=64)
def _gaussian_matrix(length: int, sigma: float) -> Tensor:
    positions = torch.arange(length, dtype=torch.float32, device="cpu")
    distances = (positions[:, None] - positions) / sigma
    weights = torch.exp(-0.5 * distances.square())
    weights[distances.abs() > 4] = 0  # Subnormal numbers would slow the products down.
    return weights / weights.sum(dim=1, keepdim=True)
