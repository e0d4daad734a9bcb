"""Resizing frames, and sampling them at fractional positions on every device and under deterministic algorithms."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

Interpolation = Literal["bilinear", "bicubic"]

WITHOUT_GRID_SAMPLE = ("mps",)
"""The devices on which some supported versions of torch lack part of `grid_sample`, such as its backward pass."""
CUBIC_A = -0.75
"""The parameter of the cubic convolution kernel (Keys, 1981), as torch sets it."""


def pixel_centres(count: int, like: Tensor) -> Tensor:
    """Return the coordinates of a row of pixels whose outer edges are ±1."""
    return (2 * torch.arange(count, device=like.device, dtype=like.dtype) + 1) / count - 1


def resized(pictures: Tensor, size: Sequence[int]) -> Tensor:
    """Resize float pictures [B,C,H,W]."""
    if tuple(pictures.shape[2:]) == tuple(size):
        return pictures
    return F.interpolate(pictures, tuple(size), mode="bilinear", antialias=True)


def resized_frames(frames: np.ndarray, size: Sequence[int]) -> Tensor:
    """Resize uint8 frames [B,H,W,3]."""
    pictures = resized(torch.tensor(frames).permute(0, 3, 1, 2).float(), size)
    return pictures.round().byte().permute(0, 2, 3, 1).contiguous()


def grid_sample(frames: Tensor, grid: Tensor, mode: Interpolation) -> Tensor:
    """Sample frames [N,C,H,W] at the (x, y) of `grid` [N,h,w,2], where ±1 are the outer edges. The border repeats."""
    if grid.requires_grad or frames.requires_grad:
        grid = grid.nan_to_num(0)  # On the CPU, the backward pass of a NaN position crashes the process.
    # On CUDA, torch's backward pass sums in no fixed order, so deterministic mode refuses it.
    must_be_deterministic = torch.are_deterministic_algorithms_enabled() and not frames.is_cpu
    if must_be_deterministic or frames.device.type in WITHOUT_GRID_SAMPLE:
        return gather_sample(frames, grid, mode)
    return F.grid_sample(frames, grid, mode, "border", align_corners=False)


def gather_sample(frames: Tensor, grid: Tensor, mode: Interpolation) -> Tensor:
    """Compute `grid_sample` as a weighted sum of gathered pixels. It is slower, and equal up to rounding."""
    channels, height, width = frames.shape[1:]
    columns, column_weights = _neighbours(grid[..., 0], width, mode)
    rows, row_weights = _neighbours(grid[..., 1], height, mode)
    indices = rows[..., :, None] * width + columns[..., None, :]
    weights = row_weights[..., :, None] * column_weights[..., None, :]
    pixels = frames.flatten(2).gather(2, indices.flatten(1)[:, None].expand(-1, channels, -1))
    return (pixels.unflatten(2, indices.shape[1:]) * weights[:, None]).sum(dim=(-2, -1))


def _neighbours(coordinates: Tensor, size: int, mode: Interpolation) -> tuple[Tensor, Tensor]:
    """Return the indices and the weights [...,2 or 4] of the pixels around each coordinate, along one axis."""
    position = ((coordinates + 1) * size - 1) / 2
    before = position.detach().floor()
    fraction = position - before
    if mode == "bilinear":
        offsets = torch.arange(2, device=position.device)
        weights = [1 - fraction, fraction]
    else:
        offsets = torch.arange(-1, 3, device=position.device)
        weights = [_far(1 + fraction), _near(fraction), _near(1 - fraction), _far(2 - fraction)]
    indices = (before.long()[..., None] + offsets).clamp(0, size - 1)
    return indices, torch.stack(weights, dim=-1)


def _near(distance: Tensor) -> Tensor:
    """The cubic kernel from 0 to 1 pixel away."""
    return (CUBIC_A + 2) * distance**3 - (CUBIC_A + 3) * distance**2 + 1


def _far(distance: Tensor) -> Tensor:
    """The cubic kernel from 1 to 2 pixels away."""
    return CUBIC_A * (distance - 1) * (distance - 2) ** 2
