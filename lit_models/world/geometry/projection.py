"""Reprojecting earlier frames into a new camera. Image coordinates and intrinsics are normalised to [0,1]."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ...core.precision import at_least_float32, no_autocast
from ...core.resampling import Interpolation, grid_sample
from .cameras import rigid_inverse

NEAREST = 1e-3


def pixel_centres(height: int, width: int, like: Tensor) -> Tensor:
    """Return each pixel's (x, y), [2,H,W]."""
    y = (torch.arange(height, device=like.device, dtype=like.dtype) + 0.5) / height
    x = (torch.arange(width, device=like.device, dtype=like.dtype) + 0.5) / width
    return torch.stack(torch.broadcast_tensors(x, y[:, None]))


def project(
    w2c: Tensor, intrinsic: Tensor, new_w2c: Tensor, new_intrinsic: Tensor, inverse_depth: Tensor
) -> tuple[Tensor, Tensor]:
    """Where each pixel of a new view lies in each earlier one.

    Args:
        w2c: The earlier cameras' world-to-camera matrices, [B,N,4,4].
        intrinsic: The earlier cameras' intrinsics, [B,N,3,3].
        new_w2c: The new camera's world-to-camera matrix, [B,4,4].
        new_intrinsic: The new camera's intrinsics, [B,3,3].
        inverse_depth: The inverse depth of each pixel of the new view, [B,H,W].

    Returns:
        The (x, y) coordinates [B,N,H,W,2], and whether each point is in front of that camera and inside its image.
    """
    with no_autocast(w2c.device):
        rho = at_least_float32(inverse_depth)
        pixels = pixel_centres(rho.shape[1], rho.shape[2], rho).flatten(1)
        lens = new_intrinsic.to(rho.dtype)
        rays = (pixels - lens[:, :2, 2:]) / lens.diagonal(dim1=1, dim2=2)[:, :2, None]
        points = torch.cat([F.pad(rays, (0, 0, 0, 1), value=1.0), rho.flatten(1)[:, None]], dim=1)
        relative = (w2c @ rigid_inverse(new_w2c)[:, None]).to(rho.dtype)  # Far from the origin, poses may need float64.
        seen = (intrinsic.to(rho.dtype) @ relative[..., :3, :] @ points[:, None]).mT.unflatten(2, rho.shape[1:])
        places = seen[..., :2] / seen[..., 2:].clamp_min(NEAREST)
        in_front = seen[..., 2] > NEAREST
        in_image = ((places >= 0) & (places <= 1)).all(dim=-1)
        return places, in_front & in_image


def covered(w2c: Tensor, intrinsic: Tensor, new_w2c: Tensor, new_intrinsic: Tensor, depth: float, side: int) -> Tensor:
    """Which points of a grid over the new view, all at this depth, each earlier camera sees: [B,N,side²]."""
    inverse_depth = w2c.new_full((len(w2c), side, side), 1 / depth)
    _, visible = project(w2c, intrinsic, new_w2c, new_intrinsic, inverse_depth)
    return visible.flatten(2)


def resample(frames: Tensor, places: Tensor, mode: Interpolation) -> Tensor:
    """Sample frames [B,N,C,H,W] at the coordinates from `project`, with border padding."""
    with no_autocast(frames.device):
        grid = (2 * places - 1).clamp(-2, 2).flatten(0, 1)
        read = grid_sample(frames.flatten(0, 1).to(grid.dtype), grid, mode)
        return read.unflatten(0, frames.shape[:2])
