"""A small causal autoencoder on patches, which learns in a minute on a CPU. Inside, tensors are [B,T,h,w,C]."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..core.errors import require_at_least
from ..core.networks import init_arguments
from .stream import Stream


class FactorisedBlock(nn.Module):
    """A 3×3 convolution within each frame, then a mix of that frame with the one before."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.space = nn.Conv2d(width, width, 3, padding=1)
        self.time = nn.Linear(2 * width, width)

    def forward(self, x: Tensor, stream: Stream) -> Tensor:
        hidden = self.space(self.norm(x).flatten(0, 1).permute(0, 3, 1, 2))
        hidden = F.silu(hidden, inplace=not torch.is_grad_enabled()).permute(0, 2, 3, 1).reshape(x.shape)
        is_inference = not torch.is_grad_enabled() and not self.training
        if x.shape[1] == 1 and is_inference and stream.start_with(self, hidden):
            # Only zeros precede the first frame, so the half of the weight that reads the previous frame is skipped.
            return F.linear(hidden, self.time.weight[:, x.shape[-1] :], self.time.bias) + x
        hidden = stream.with_past(self, hidden, dim=1, kernel=2)
        return x + self.time(torch.cat([hidden[:, :-1], hidden[:, 1:]], dim=-1))


def _small_linear(inputs: int, outputs: int) -> nn.Linear:
    """An output layer with small initial weights, so that the mean-colour shortcut dominates early in training."""
    layer = nn.Linear(inputs, outputs)
    with torch.no_grad():
        layer.weight.mul_(0.1)
        layer.bias.zero_()
    return layer


class LightEncoder(nn.Module):
    def __init__(self, latent_channels: int, width: int, blocks: int, time_stride: int, space_stride: int) -> None:
        super().__init__()
        self.time_stride = time_stride
        self.space_stride = space_stride
        self.project = nn.Linear(3 * time_stride * space_stride**2, width)
        self.blocks = nn.ModuleList(FactorisedBlock(width) for _ in range(blocks))
        self.moments = _small_linear(width, 2 * latent_channels)
        nn.init.constant_(self.moments.bias[latent_channels:], -8.0)

    def forward(self, video: Tensor, stream: Stream) -> Tensor:
        f = self.time_stride
        s = self.space_stride
        if stream.begins(self):
            first_frame_repeated = video[:, :, :1].expand(-1, -1, f - 1, -1, -1)
            video = torch.cat([first_frame_repeated, video], dim=2)
        b, _, t, h, w = video.shape
        patches = video.reshape(b, 3, t // f, f, h // s, s, w // s, s).permute(0, 2, 4, 6, 1, 3, 5, 7).flatten(5)
        x = self.project(patches.flatten(4))
        for block in self.blocks:
            x = block(x, stream)
        moments = self.moments(x)
        mean_colors = F.pad(patches.mean(-1), (0, moments.shape[-1] - 3))
        return (moments + mean_colors).permute(0, 4, 1, 2, 3).clone()


class LightDecoder(nn.Module):
    def __init__(self, latent_channels: int, width: int, blocks: int, time_stride: int, space_stride: int) -> None:
        super().__init__()
        self.time_stride = time_stride
        self.space_stride = space_stride
        self.project = nn.Linear(latent_channels, width)
        self.blocks = nn.ModuleList(FactorisedBlock(width) for _ in range(blocks))
        self.last_layer = _small_linear(width, 3 * time_stride * space_stride**2)

    def forward(self, latents: Tensor, stream: Stream) -> Tensor:
        f = self.time_stride
        s = self.space_stride
        b, _, t, h, w = latents.shape
        latents = latents.permute(0, 2, 3, 4, 1)
        x = self.project(latents)
        for block in self.blocks:
            x = block(x, stream)
        patches = self.last_layer(x).unflatten(-1, (3, -1)) + latents[..., :3, None]
        video = patches.unflatten(-1, (f, s, s)).permute(0, 4, 1, 5, 2, 6, 3, 7).reshape(b, 3, t * f, h * s, w * s)
        if stream.begins(self):
            video = video[:, :, f - 1 :]
        return video.clone()


class LightAutoencoder(nn.Module):
    """A small causal autoencoder on patches, which the small configs use.

    A skip connection carries each patch's mean colour through latent channels 0 to 2.

    Args:
        latent_channels: Channels of a latent, at least 3.
        width: Channels inside the network.
        encoder_blocks: Blocks in the encoder.
        decoder_blocks: Blocks in the decoder.
        time_stride: Frames in a patch.
        space_stride: A patch's height and width in pixels.
    """

    def __init__(
        self,
        latent_channels: int = 4,
        width: int = 64,
        encoder_blocks: int = 2,
        decoder_blocks: int = 3,
        time_stride: int = 4,
        space_stride: int = 4,
    ) -> None:
        super().__init__()
        self.init_args = init_arguments(locals())
        require_at_least(1, **self.init_args)
        require_at_least(3, latent_channels=latent_channels)
        self.time_stride = time_stride
        self.space_stride = space_stride
        self.encoder = LightEncoder(latent_channels, width, encoder_blocks, time_stride, space_stride)
        self.decoder = LightDecoder(latent_channels, width, decoder_blocks, time_stride, space_stride)
