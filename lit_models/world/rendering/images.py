"""Resizing and blurring images on the CPU. An image is a float tensor [...,3,H,W] in [-1,1] unless it says `pixels`."""

from functools import lru_cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

Size = tuple[int, int]
"""A height and a width."""
Box = tuple[slice, slice]
"""The rows and the columns of a part of an image."""
WHOLE: Box = (slice(None), slice(None))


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
    channels_first = torch.tensor(pixels, device="cpu").permute(2, 0, 1)
    resized = F.interpolate(channels_first[None], size, mode=mode, antialias=True)
    return resized[0].permute(1, 2, 0).contiguous().numpy()


def to_image(pixels: np.ndarray, size: Size) -> Tensor:
    """Convert uint8 [H,W,3] to an image [3,*size]."""
    channels_first = np.moveaxis(resized_pixels(pixels, size), 2, 0).astype(np.float32, order="C")
    return torch.from_numpy(channels_first).div_(127.5).sub_(1)


def interpolated(images: Tensor, size: Size, mode: str, box: Box = WHOLE) -> Tensor:
    """Return a box of what `F.interpolate` gives. Two matrix products are several times as fast."""
    height, width = images.shape[-2:]
    rows = _interpolation_matrix(height, size[0], mode)[box[0]]
    columns = _interpolation_matrix(width, size[1], mode)[box[1]]
    return rows @ (images @ columns.T)


def bounding_box(weight: Tensor, size: Size) -> Box | None:
    """Return the box outside which `weight` [h,w] is 0 after bilinear interpolation to `size`, or None if it all is."""
    is_used = weight.numpy() > 0
    reaches_row = _interpolation_matrix(weight.shape[0], size[0], "bilinear").numpy() @ is_used.any(axis=1)
    reaches_column = _interpolation_matrix(weight.shape[1], size[1], "bilinear").numpy() @ is_used.any(axis=0)
    rows = np.flatnonzero(reaches_row)
    columns = np.flatnonzero(reaches_column)
    if not len(rows) or not len(columns):
        return None
    return slice(rows[0], rows[-1] + 1), slice(columns[0], columns[-1] + 1)


@lru_cache(maxsize=64)
def _interpolation_matrix(length: int, new_length: int, mode: str) -> Tensor:
    identity = torch.eye(length, dtype=torch.float32, device="cpu")
    return F.interpolate(identity[None, None], (new_length, length), mode=mode)[0, 0]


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
