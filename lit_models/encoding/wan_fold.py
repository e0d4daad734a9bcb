"""Wan's 3D encoder folded into a 2D network, for encoding single frames.

Before a clip's first frame a causal convolution sees only zeros, so just the last of its three temporal slices counts,
and the strided convolutions over time do not run at all. That is a third of the work for the same result. kohya's
sd-scripts folds another VAE in the same way.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def _conv(layer: Any, outputs: int | None = None) -> nn.Conv2d:
    if layer.weight.ndim == 5:
        weight = layer.weight[:outputs, :, -1]
    else:
        weight = layer.weight[:outputs]
    stride = layer.stride[-1]
    padding = weight.shape[-1] // 2 if stride == 1 else 0
    conv = nn.Conv2d(weight.shape[1], len(weight), weight.shape[-1], stride, padding, device="meta")
    conv.weight = nn.Parameter(weight.contiguous(memory_format=torch.channels_last), requires_grad=False)
    conv.bias = nn.Parameter(layer.bias[:outputs].clone(), requires_grad=False)
    return conv


class Norm(nn.Module):
    """Scales each position's channels to a fixed length, and applies the SiLU that usually follows."""

    def __init__(self, layer: Any, silu: bool = True) -> None:
        super().__init__()
        self.gain = nn.Parameter(layer.gamma.reshape(-1, 1, 1) * layer.scale, requires_grad=False)
        self.silu = silu

    def forward(self, x: Tensor) -> Tensor:
        length = torch.linalg.vector_norm(x.permute(0, 2, 3, 1), dim=-1)[:, None]
        x = (x / length.clamp_min_(1e-12)).mul_(self.gain)
        if not self.silu:
            return x
        return F.silu(x, inplace=True)


class Residual(nn.Module):
    def __init__(self, block: Any) -> None:
        super().__init__()
        self.layers = nn.Sequential(Norm(block.norm1), _conv(block.conv1), Norm(block.norm2), _conv(block.conv2))
        self.shortcut: nn.Module
        if isinstance(block.conv_shortcut, nn.Identity):
            self.shortcut = block.conv_shortcut
        else:
            self.shortcut = _conv(block.conv_shortcut)

    def forward(self, x: Tensor) -> Tensor:
        return self.layers(x).add_(self.shortcut(x))


class FoldedAttention(nn.Module):
    def __init__(self, block: Any) -> None:
        super().__init__()
        self.norm = Norm(block.norm, silu=False)
        self.to_qkv = _conv(block.to_qkv)
        self.project = _conv(block.proj)

    def forward(self, x: Tensor) -> Tensor:
        tokens = self.to_qkv(self.norm(x)).flatten(2).mT[:, None]
        query, key, value = tokens.chunk(3, dim=-1)
        attended = F.scaled_dot_product_attention(query, key, value)
        return self.project(attended[:, 0].mT.unflatten(2, x.shape[2:])).add_(x)


class Stage(nn.Module):
    """Wan2.2's block, whose shortcut averages groups of channels, positions and frames."""

    def __init__(self, block: Any) -> None:
        super().__init__()
        layers = list(block.resnets)
        if block.downsampler is not None:
            layers.append(block.downsampler)
        self.layers = nn.Sequential(*map(_fold, layers))
        shortcut = block.avg_shortcut
        self.frames = shortcut.factor_t
        self.side = shortcut.factor_s
        self.outputs = shortcut.out_channels

    def forward(self, x: Tensor) -> Tensor:
        group = x.shape[1] * self.frames * self.side**2 // self.outputs
        area = self.side**2
        # Where time is downsampled, a frame of zeros precedes the single frame and is included in the average.
        if group == area:
            out = self.layers(x)
            shortcut = x
            if self.side > 1:
                shortcut = F.avg_pool2d(x, self.side)
            out[:, self.frames - 1 :: self.frames] += shortcut
            return out
        patches = F.pixel_unshuffle(x, self.side).unflatten(1, (-1, area))
        with_zeros = F.pad(patches, (0, 0, 0, 0, (self.frames - 1) * area, 0))
        groups = with_zeros.flatten(1, 2).unflatten(1, (-1, group))
        return self.layers(x).add_(groups.mean(2))


def _fold(layer: Any) -> nn.Module:
    if hasattr(layer, "avg_shortcut"):
        return Stage(layer)
    if hasattr(layer, "resample"):
        return nn.Sequential(layer.resample[0], _conv(layer.resample[1]))
    if hasattr(layer, "to_qkv"):
        return FoldedAttention(layer)
    return Residual(layer)


def fold_encoder(vae: Any) -> nn.Sequential:
    """Fold an `AutoencoderKLWan`'s encoder into a map from channels-last patches [N,C,h,w] to the posterior mean."""
    encoder = vae.encoder
    middle = vae.encoder.mid_block
    blocks = (*encoder.down_blocks, middle.resnets[0], middle.attentions[0], middle.resnets[1])
    head = Norm(encoder.norm_out), _conv(encoder.conv_out), _conv(vae.quant_conv, vae.z_dim)
    return nn.Sequential(_conv(encoder.conv_in), *map(_fold, blocks), *head)
