"""Attention, its masks and its position encodings: Wan's 3D RoPE, and PRoPE (Li et al., 2025, arXiv 2507.10496)."""

import math
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from ....core.precision import at_least_float32, no_autocast
from ...geometry.cameras import rigid_inverse


def rope_angles(grid: tuple[int, int, int], head_dim: int, like: Tensor) -> Tensor:
    """Each token's rotation of each channel pair, [tokens,1,head_dim/2], for tokens ordered by frame, row, column.

    The angles are computed on demand, with time counted from the window's start, so a rollout has no length limit.
    """
    side = 2 * (head_dim // 6)
    parts = []
    for axis, (count, channels) in enumerate(zip(grid, (head_dim - 2 * side, side, side), strict=True)):
        steps = torch.arange(max(count, channels), device=like.device, dtype=like.dtype)
        angles = steps[:count, None] * 10_000 ** (-steps[0:channels:2] / max(channels, 1))
        shape = [1, 1, 1, channels // 2]
        shape[axis] = count
        parts.append(angles.view(shape).expand(*grid, -1))
    return torch.cat(parts, dim=-1).flatten(0, 2)[:, None]


def rotate(x: Tensor, rotations: Tensor) -> Tensor:
    """Turn adjacent channel pairs of [B,tokens,heads,d] by the unit complex numbers [tokens,1,d/2]."""
    pairs = torch.view_as_complex(at_least_float32(x).unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * rotations).flatten(-2).to(x.dtype)


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
    """Scaled attention on [B,tokens,heads,d]."""
    return F.scaled_dot_product_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), mask).transpose(1, 2)


def token_mask(mask: Tensor | None, cached: int, per_frame: int) -> Tensor | None:
    """Expand a frame mask [B,T,T] to a token mask [B,1,queries,keys]. All tokens attend to the `cached` frames."""
    if mask is None:
        return None
    mask = mask[:, :, None, :, None].expand(-1, -1, per_frame, -1, per_frame).flatten(3).flatten(1, 2)
    return F.pad(mask, (cached * per_frame, 0), value=True)[:, None]


def without_padding(real: Tensor | None) -> Tensor | None:
    """Return a mask that hides padding frames from real ones. Padding attends to everything, to avoid NaN.

    Padding comes last in a clip, so the KV cache of a real frame never holds any.
    """
    if real is None:
        return None
    return real[:, None, :] | ~real[:, :, None]


class Projections(NamedTuple):
    """Each frame's P = blockdiag(K̂, 1)·w2c and its inverse, [B,T,4,4]."""

    matrix: Tensor
    inverse: Tensor

    @classmethod
    def of(cls, w2c: Tensor, intrinsic: Tensor, centre: int) -> Self:
        """Use frame `centre`'s camera as the origin. Attention depends only on PᵢPⱼ⁻¹, but bf16 needs small values."""
        with no_autocast(w2c.device):
            w2c = at_least_float32(w2c)
            w2c = w2c @ rigid_inverse(w2c[:, centre, None])
            focal = intrinsic.diagonal(dim1=-2, dim2=-1)[..., :2, None].to(w2c.dtype)
            offset = intrinsic[..., :2, 2:].to(w2c.dtype) - 0.5
            matrix = torch.cat([focal * w2c[..., :2, :] + offset * w2c[..., 2:3, :], w2c[..., 2:, :]], dim=-2)
            c2w = rigid_inverse(w2c)
            first = c2w[..., :2] / focal.mT
            inverse = torch.cat([first, c2w[..., 2:3] - first @ offset, c2w[..., 3:]], dim=-1)
        return cls(at_least_float32(matrix), at_least_float32(inverse))


def transform(x: Tensor, matrices: Tensor) -> Tensor:
    """Multiply each group of 4 channels of [B,tokens,heads,d], as a column, by its frame's matrix [B,T,4,4]."""
    return apply_blocks(x, block_diagonal(matrices, x.shape[2:].numel()))


def block_diagonal(matrices: Tensor, width: int) -> Tensor:
    """Repeat 4×4 matrices along a block diagonal, because products of width 4 waste most of a vector unit."""
    eye = torch.eye(math.gcd(4, width // 4), device=matrices.device, dtype=matrices.dtype)
    return (eye[:, None, :, None] * matrices.mT[..., None, :, None, :]).flatten(-2).flatten(-3, -2)


def apply_blocks(x: Tensor, blocks: Tensor) -> Tensor:
    with no_autocast(x.device):
        groups = at_least_float32(x).reshape(*blocks.shape[:2], -1, blocks.shape[-1])
        return (groups @ blocks.to(groups.dtype)).view(x.shape).to(x.dtype)
