"""The convolutional parts that the U-Net and the warping network share. Tensors are [B,h,w,C]."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def fold(x: Tensor, side: int) -> Tensor:
    """Move each patch of side×side pixels into the channels."""
    b, h, w, _ = x.shape
    patches = x.reshape(b, h // side, side, w // side, side, -1).transpose(2, 3)
    return patches.reshape(b, h // side, w // side, -1)


def unfold(x: Tensor, side: int) -> Tensor:
    """Undo `fold`."""
    b, h, w, _ = x.shape
    patches = x.reshape(b, h, w, side, side, -1).transpose(2, 3)
    return patches.reshape(b, h * side, w * side, -1)


def resized(x: Tensor, size: Sequence[int]) -> Tensor:
    if x.shape[1:3] == tuple(size):
        return x
    return F.interpolate(x.movedim(3, 1), tuple(size), mode="bilinear").movedim(1, 3)


class ConvBlock(nn.Module):
    """A residual 3×3 convolution whose input is scaled and shifted by the condition."""

    def __init__(self, width: int, condition_dim: int) -> None:
        super().__init__()
        self.modulation = nn.Linear(condition_dim, 2 * width)
        self.conv = nn.Conv2d(width, width, 3, padding=1)
        self.out = nn.Linear(width, width)

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        scale, shift = self.modulation(condition)[:, None, None].chunk(2, dim=-1)
        hidden = torch.addcmul(shift, F.layer_norm(x, x.shape[-1:]), 1 + scale)
        hidden = self.conv(hidden.movedim(3, 1)).movedim(1, 3)
        return x + self.out(F.silu(hidden))
