"""The causal 3D autoencoder of Pyramid Flow (Jin et al., 2024, arXiv 2410.05954). Tensors are [B,C,T,H,W]."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor, nn

from ..core.errors import UserError, require_at_least
from ..core.networks import init_arguments
from .stream import Stream


class CausalConv3d(nn.Conv3d):
    """A convolution that is padded in time only at the front."""

    def __init__(self, inputs: int, outputs: int, kernel: int = 3, stride: tuple[int, int, int] = (1, 1, 1)) -> None:
        super().__init__(inputs, outputs, kernel, stride, padding=(0, kernel // 2, kernel // 2))

    def forward(self, x: Tensor, stream: Stream | None = None) -> Tensor:
        if self.kernel_size[0] > 1:
            if stream is None:
                stream = Stream()
            x = stream.with_past(self, x, 2, self.kernel_size[0], self.stride[0])
        return super().forward(x)


class FrameNorm(nn.GroupNorm):
    """GroupNorm within each frame: statistics pooled over time would leak the future."""

    def __init__(self, groups: int, channels: int) -> None:
        super().__init__(groups, channels, eps=1e-6)

    def forward(self, x: Tensor) -> Tensor:
        frames = super().forward(x.transpose(1, 2).flatten(0, 1))
        return frames.unflatten(0, (len(x), -1)).transpose(1, 2)


class ResidualBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, groups: int) -> None:
        super().__init__()
        self.norm1 = FrameNorm(groups, inputs)
        self.conv1 = CausalConv3d(inputs, outputs)
        self.norm2 = FrameNorm(groups, outputs)
        self.conv2 = CausalConv3d(outputs, outputs)
        self.shortcut: nn.Module
        if inputs == outputs:
            self.shortcut = nn.Identity()
        else:
            self.shortcut = CausalConv3d(inputs, outputs, 1)

    def forward(self, x: Tensor, stream: Stream) -> Tensor:
        hidden = self.conv1(F.silu(self.norm1(x)), stream)
        return self.shortcut(x) + self.conv2(F.silu(self.norm2(hidden)), stream)


class FrameAttention(nn.Module):
    """One head of attention among the positions of each frame."""

    def __init__(self, channels: int, groups: int) -> None:
        super().__init__()
        self.norm = FrameNorm(groups, channels)
        self.to_qkv = nn.Linear(channels, 3 * channels)
        self.to_out = nn.Linear(channels, channels)

    def forward(self, x: Tensor, stream: Stream) -> Tensor:
        tokens = self.norm(x).flatten(3).permute(0, 2, 3, 1)  # [B,T,HW,C]: frames take the place of the head axis.
        query, key, value = self.to_qkv(tokens).chunk(3, dim=-1)
        attended = F.scaled_dot_product_attention(query, key, value)
        return x + self.to_out(attended).permute(0, 3, 1, 2).reshape(x.shape)


class Downsample(nn.Module):
    """Halves height and width, then time: 1+2k frames become 1+k."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.space = CausalConv3d(channels, channels, stride=(1, 2, 2))
        self.time = CausalConv3d(channels, channels, stride=(2, 1, 1))

    def forward(self, x: Tensor, stream: Stream) -> Tensor:
        return self.time(self.space(x, stream), stream)


class Upsample(nn.Module):
    """Doubles height and width, then time: 1+k frames become 1+2k."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.space = CausalConv3d(channels, 4 * channels)
        self.time = CausalConv3d(channels, 2 * channels)

    def forward(self, x: Tensor, stream: Stream) -> Tensor:
        x = F.pixel_shuffle(self.space(x, stream).transpose(1, 2), 2).transpose(1, 2)
        x = self.time(x, stream).unflatten(1, (-1, 2)).transpose(2, 3).flatten(2, 3)
        if stream.begins(self):
            return x[:, :, 1:]
        return x


def _middle(channels: int, groups: int) -> list[nn.Module]:
    # The order of construction decides which random weights each layer gets.
    first = ResidualBlock(channels, channels, groups)
    last = ResidualBlock(channels, channels, groups)
    return [first, FrameAttention(channels, groups), last]


def _stages(widths: Sequence[int], blocks: int, groups: int, resample: type[nn.Module]) -> list[nn.Module]:
    layers: list[nn.Module] = []
    for stage, width in enumerate(widths):
        layers.append(ResidualBlock(widths[max(0, stage - 1)], width, groups))
        layers += [ResidualBlock(width, width, groups) for _ in range(blocks - 1)]
        if stage < len(widths) - 1:
            layers.append(resample(width))
    return layers


class CausalEncoder(nn.Module):
    def __init__(self, latent_channels: int, widths: Sequence[int], blocks: int, groups: int) -> None:
        super().__init__()
        self.conv_in = CausalConv3d(3, widths[0])
        self.blocks = nn.ModuleList(_stages(widths, blocks, groups, Downsample) + _middle(widths[-1], groups))
        self.norm_out = FrameNorm(groups, widths[-1])
        self.conv_out = CausalConv3d(widths[-1], 2 * latent_channels)
        self.quant_conv = CausalConv3d(2 * latent_channels, 2 * latent_channels, 1)

    def forward(self, video: Tensor, stream: Stream) -> Tensor:
        x = self.conv_in(video, stream)
        for block in self.blocks:
            x = block(x, stream)
        return self.quant_conv(self.conv_out(F.silu(self.norm_out(x)), stream))


class CausalDecoder(nn.Module):
    def __init__(self, latent_channels: int, widths: Sequence[int], blocks: int, groups: int) -> None:
        super().__init__()
        self.post_quant_conv = CausalConv3d(latent_channels, latent_channels, 1)
        self.conv_in = CausalConv3d(latent_channels, widths[0])
        self.blocks = nn.ModuleList(_middle(widths[0], groups) + _stages(widths, blocks, groups, Upsample))
        self.norm_out = FrameNorm(groups, widths[-1])
        self.last_layer = CausalConv3d(widths[-1], 3)

    def forward(self, latents: Tensor, stream: Stream) -> Tensor:
        x = self.conv_in(self.post_quant_conv(latents), stream)
        for block in self.blocks:
            x = block(x, stream)
        return self.last_layer(F.silu(self.norm_out(x)), stream)


class CausalAutoencoder(nn.Module):
    """Pyramid Flow's causal 3D autoencoder. The defaults give the published 335M parameters and strides of 8.

    Args:
        latent_channels: Channels of a latent.
        widths: Channels of each encoder stage. Every stage but the last halves time, height and width.
        encoder_blocks: Residual blocks in an encoder stage.
        decoder_blocks: Residual blocks in a decoder stage.
        groups: Groups of each GroupNorm.
    """

    def __init__(
        self,
        latent_channels: int = 16,
        widths: Sequence[int] = (128, 256, 512, 512),
        encoder_blocks: int = 2,
        decoder_blocks: int = 3,
        groups: int = 32,
    ) -> None:
        super().__init__()
        self.init_args = init_arguments(locals())
        require_at_least(
            1,
            latent_channels=latent_channels,
            encoder_blocks=encoder_blocks,
            decoder_blocks=decoder_blocks,
            groups=groups,
        )
        if not widths or any(width < 1 or width % groups for width in widths):
            raise UserError(f"widths is {list(widths)}; give positive multiples of groups ({groups}).")
        self.time_stride = 2 ** (len(widths) - 1)
        self.space_stride = self.time_stride
        self.encoder = CausalEncoder(latent_channels, widths, encoder_blocks, groups)
        self.decoder = CausalDecoder(latent_channels, widths[::-1], decoder_blocks, groups)
        for layer in self.modules():
            if isinstance(layer, nn.Conv3d | nn.Linear) and layer.bias is not None:
                nn.init.trunc_normal_(layer.weight, std=0.02)
                nn.init.zeros_(layer.bias)
