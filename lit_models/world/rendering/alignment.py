"""Finding the smooth optical flow that warps each of several images onto one target.

A flow is a coarse grid of offsets [2,rows,columns], as x and y in units of half the image's side, which is interpolated
bilinearly (Szeliski and Coughlan, 1997). It is fitted by Gauss-Newton steps that use the target's gradients, as in the
inverse compositional method (Baker and Matthews, 2004), so that all images and steps share one Hessian.
"""

from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor

from ...core.resampling import pixel_centres
from .images import WHOLE, Box, Size, blurred, scaled_to_area

GRID = (7, 9)
FITTED_PIXELS = 24 * 32
"""The images are shrunk to about this many pixels for the fit."""
SMOOTHNESS = 5.0
"""The weight of the squared differences between neighbouring offsets."""
DAMPING = 0.02
"""The weight of the squared offsets, which keeps an image without texture in its place."""
LARGEST_RESIDUAL = 0.15
"""Larger residuals are clipped, as by the Huber loss, so that an object in only one of the images pulls little."""
COARSE_SIGMA = 1.2
STEPS = 2
"""This many steps are taken on images blurred by `COARSE_SIGMA` pixels, and as many again on the images themselves."""


def align(images: Tensor, target: Tensor) -> Tensor:
    """Return the flows [N,2,*GRID] that warp images [N,3,h,w] onto the target [3,h,w]."""
    flows = images.new_zeros(len(images), 2, *GRID)
    size = scaled_to_area((target.shape[1], target.shape[2]), FITTED_PIXELS)
    if min(size) < 2:
        return flows
    images = F.adaptive_avg_pool2d(images, size)
    target = F.adaptive_avg_pool2d(target, size)
    flows = _refined(flows, blurred(images, COARSE_SIGMA), blurred(target, COARSE_SIGMA))
    return _refined(flows, images, target)


def warp(images: Tensor, flows: Tensor, box: Box = WHOLE, size: Size | None = None) -> Tensor:
    """Warp images [N,3,H,W] to `size`, by default their own, and return the part of the result that lies in `box`."""
    height, width = size or images.shape[2:]
    rows, columns = box
    offsets = _interpolation(height, GRID[0])[rows] @ flows @ _interpolation(width, GRID[1])[columns].T
    offsets[:, 0] += _pixel_centres(width)[columns]
    offsets[:, 1] += _pixel_centres(height)[rows, None]
    return F.grid_sample(images, offsets.movedim(1, 3), "bilinear", "border", align_corners=False)


def _refined(flows: Tensor, images: Tensor, target: Tensor) -> Tensor:
    height, width = target.shape[1:]
    by_row = _interpolation(height, GRID[0])
    by_column = _interpolation(width, GRID[1])
    pixel_weight = GRID[0] * GRID[1] / (height * width)
    down, across = torch.gradient(target, dim=(1, 2), spacing=(2 / height, 2 / width))
    gradients = torch.stack([across, down])

    hessian = pixel_weight * _gauss_newton_matrix(gradients) + _regulariser()
    cholesky = torch.linalg.cholesky(hessian)

    for _ in range(STEPS):
        residuals = target - warp(images, flows)
        residuals = residuals - residuals.mean(dim=(2, 3), keepdim=True)  # The exposure may differ.
        residuals = residuals.clamp(-LARGEST_RESIDUAL, LARGEST_RESIDUAL)
        pull = by_row.T @ (residuals[:, None] * gradients).sum(dim=2) @ by_column
        descent = pixel_weight * pull.flatten(1) - flows.flatten(1) @ _regulariser()
        flows = flows + torch.cholesky_solve(descent.T, cholesky).T.reshape(flows.shape)
    return flows


def _gauss_newton_matrix(gradients: Tensor) -> Tensor:
    """Return JᵀJ, where J is the derivative of an image with these gradients [2,3,h,w] by a flattened flow.

    A point's weight at a pixel is that of its row times that of its column, so the sum runs over one axis at a time.
    """
    height, width = gradients.shape[2:]
    structure_tensor = (gradients[:, None] * gradients).sum(dim=2)
    sums = _pairs(height, GRID[0]).T @ structure_tensor @ _pairs(width, GRID[1])
    by_point = sums.view(2, 2, GRID[0], GRID[0], GRID[1], GRID[1]).permute(0, 2, 4, 1, 3, 5)
    return by_point.flatten(3).flatten(0, 2)


@lru_cache(maxsize=64)
def _pixel_centres(length: int) -> Tensor:
    return pixel_centres(length, like=torch.empty(0, dtype=torch.float32, device="cpu"))


@lru_cache(maxsize=64)
def _interpolation(length: int, points: int) -> Tensor:
    """Return each pixel's weights [length,points] for points that are evenly spaced from one edge to the other."""
    positions = (_pixel_centres(length) + 1) / 2 * (points - 1)
    distances = positions[:, None] - torch.arange(points, device="cpu")
    return (1 - distances.abs()).clamp_min(0)


@lru_cache(maxsize=16)
def _pairs(length: int, points: int) -> Tensor:
    """Return the products [length,points²] of each pixel's weights for every two points."""
    weights = _interpolation(length, points)
    return (weights[:, :, None] * weights[:, None]).flatten(1)


@lru_cache(maxsize=1)
def _regulariser() -> Tensor:
    """Return the matrix of the quadratic penalty on a flattened flow."""
    rows = torch.eye(GRID[0], dtype=torch.float32, device="cpu")
    columns = torch.eye(GRID[1], dtype=torch.float32, device="cpu")
    differences = torch.cat([torch.kron(rows.diff(dim=0), columns), torch.kron(rows, columns.diff(dim=0))])
    one_axis = SMOOTHNESS * differences.T @ differences + DAMPING * torch.kron(rows, columns)
    return torch.block_diag(one_axis, one_axis)
