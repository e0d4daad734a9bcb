"""Decoding a rollout's latents into video frames, a chunk at a time."""

import copy
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from lightning_utilities import apply_to_collection
from torch import Tensor

from ...encoding import Codec
from ...video_vae import Stream
from ..data.origin import DataMetadata

DETAIL_WINDOW = 5
DETAIL_TOLERANCE = 0.02
"""Detail fades by exp(−d / tolerance), where d is the mean squared change within a window of this many pixels."""
PIXELS_AT_ONCE = 2**18
CPU_PIXELS_AT_ONCE = 2**15
"""Independent latents are decoded in batches of about this many pixels. A CPU is fastest when they fit its cache."""


def with_detail(frames: Tensor, picture: Tensor, reconstruction: Tensor, views: int = 1) -> Tensor:
    """Add the detail that the VAE lost from `picture` [B,3,H,W] to the static regions of later frames [B,T,3,H,W].

    With several `views` side by side, what moves in one takes no detail from its neighbour.
    """
    change = (frames - reconstruction[:, None]).square().mean(dim=2)
    change = torch.cat([_local_mean(own) for own in change.chunk(views, dim=-1)], dim=-1)
    return torch.addcmul(frames, (picture - reconstruction)[:, None], torch.exp(-change / DETAIL_TOLERANCE)[:, :, None])


def _local_mean(values: Tensor) -> Tensor:
    """Average [B,T,H,W] over the `DETAIL_WINDOW` around each pixel."""
    # On a CPU, pooling is vectorised only in the channels-last memory format.
    as_channels = values.flatten(0, 1)[None].contiguous(memory_format=torch.channels_last)
    pooled = F.avg_pool2d(as_channels, DETAIL_WINDOW, 1, DETAIL_WINDOW // 2, count_include_pad=False)
    return pooled.contiguous().view(values.shape)


class FrameDecoder:
    """Decodes consecutive latents of a batch of clips. Make a new one for each batch.

    Args:
        codec: The VAE.
        causal: Whether the latents were encoded as one clip, and not each alone.
    """

    def __init__(self, codec: Codec, causal: bool) -> None:
        self.codec = codec
        self.causal = causal
        self._state: dict[str, Any] = {}
        self._detail: tuple[Tensor, Tensor] | None = None

    def start(self, latents: Tensor, last_picture: Tensor | None = None) -> Tensor:
        """Decode the conditioning latents. Static regions keep the detail of `last_picture` [B,3,H,W], if given."""
        frames = self(latents)
        if last_picture is None:
            return frames
        self._detail = last_picture, frames[:, -1]
        return with_detail(frames, *self._detail, self.codec.views)

    @torch.no_grad()
    def __call__(self, latents: Tensor) -> Tensor:
        """Decode the next latents [B,t,C,h,w] to frames [B,T,3,H,W], roughly in [-1,1]."""
        latents = latents.float()
        if self.causal:
            frames = self.codec.decode_piece(latents.transpose(1, 2), self._state).transpose(1, 2)
        else:
            pixels = CPU_PIXELS_AT_ONCE if latents.is_cpu else PIXELS_AT_ONCE
            frame_pixels = self.codec.views * latents.shape[3:].numel() * self.codec.space_stride**2
            count = max(1, pixels // frame_pixels)
            parts = [self.codec.decode_piece(some[:, :, None], {}) for some in latents.flatten(0, 1).split(count)]
            frames = torch.cat(parts)[:, :, 0].unflatten(0, latents.shape[:2])
        if self._detail is None:
            return frames.float()
        return with_detail(frames.float(), *self._detail, self.codec.views)

    def repeated(self, count: int) -> "FrameDecoder":
        """Return an independent copy in which each clip is repeated `count` times."""

        def repeat(value: Tensor | Stream) -> Tensor | Stream:
            if isinstance(value, Stream):
                return value.repeated(count)
            return value.repeat_interleave(count, dim=0)

        other = copy.copy(self)
        other._state = apply_to_collection(self._state, (Tensor, Stream), repeat)
        other._detail = apply_to_collection(self._detail, Tensor, repeat)
        return other


@dataclass(frozen=True)
class Decoding:
    """How a model's latents are decoded: the VAE, the mode of the latent cache, and whether `keep_detail` is on."""

    codec: Codec
    origin: DataMetadata
    keep_detail: bool

    def start(self, given: Tensor, last_picture: Tensor | None) -> tuple[Tensor, FrameDecoder]:
        """Decode the conditioning latents [B,G,C,h,w], and return their frames and a decoder for the later latents."""
        decoder = FrameDecoder(self.codec, self.origin.causal)
        if not self.keep_detail:
            last_picture = None
        return decoder.start(given, last_picture), decoder

    def clip(self, latents: Tensor, given: int, pixels: Tensor | None) -> Tensor:
        """Decode one clip's latents [T,C,h,w]. Of the true `pixels`, only the last conditioning frame is read."""
        picture = None
        if pixels is not None:
            picture = pixels[None, self.origin.pictures(given) - 1]
        frames, decoder = self.start(latents[None, :given], picture)
        if len(latents) > given:
            frames = torch.cat([frames, decoder(latents[None, given:])], dim=1)
        return frames[0]
