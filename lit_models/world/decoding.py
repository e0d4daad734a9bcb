"""From a rollout's latents to pictures, a chunk at a time."""

import copy
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from lightning_utilities import apply_to_collection
from torch import Tensor

from ..encoding import Codec
from ..video_vae import Stream
from .origin import DataOrigin

DETAIL_WINDOW, DETAIL_TOLERANCE = 5, 0.02
"""Detail fades by exp(−d / tolerance), where d is the mean squared change within a window of this many pixels."""
PIXELS_AT_ONCE, CPU_PIXELS_AT_ONCE = 2**18, 2**15
"""Latents that stand alone are decoded in batches of about this many pixels. A CPU is fastest within its cache."""


def with_detail(frames: Tensor, picture: Tensor, reconstruction: Tensor) -> Tensor:
    """Add what the VAE lost of a picture [B,3,H,W] to later frames [B,T,3,H,W], wherever they still look like it."""
    change = (frames - reconstruction[:, None]).square().mean(dim=2)
    # On a CPU, pooling is vectorised only over channels that come last.
    as_channels = change.flatten(0, 1)[None].contiguous(memory_format=torch.channels_last)
    pooled = F.avg_pool2d(as_channels, DETAIL_WINDOW, 1, DETAIL_WINDOW // 2, count_include_pad=False)
    change = pooled.contiguous().view(change.shape)
    return torch.addcmul(frames, (picture - reconstruction)[:, None], torch.exp(-change / DETAIL_TOLERANCE)[:, :, None])


class FrameDecoder:
    """Decodes consecutive latents of a batch of clips. Make a new one for each batch.

    Args:
        codec: The VAE.
        causal: Whether the latents were encoded as one clip, and not each alone.
    """

    def __init__(self, codec: Codec, causal: bool) -> None:
        self.codec, self.causal = codec, causal
        self._state: dict[str, Any] = {}
        self._detail: tuple[Tensor, Tensor] | None = None

    def start(self, latents: Tensor, last_picture: Tensor | None = None) -> Tensor:
        """Decode the given latents. With the true picture [B,3,H,W] of the last, still parts then keep its detail."""
        frames = self(latents)
        if last_picture is None:
            return frames
        self._detail = last_picture, frames[:, -1]
        return with_detail(frames, *self._detail)

    @torch.no_grad()
    def __call__(self, latents: Tensor) -> Tensor:
        """The next latents [B,t,C,h,w] to frames [B,T,3,H,W], about in [-1,1]."""
        latents = latents.float()
        if self.causal:
            frames = self.codec.decode_piece(latents.transpose(1, 2), self._state).transpose(1, 2)
        else:
            pixels = CPU_PIXELS_AT_ONCE if latents.is_cpu else PIXELS_AT_ONCE
            count = max(1, pixels // (latents.shape[3:].numel() * self.codec.space_stride**2))
            parts = [self.codec.decode_piece(some[:, :, None], {}) for some in latents.flatten(0, 1).split(count)]
            frames = torch.cat(parts)[:, :, 0].unflatten(0, latents.shape[:2])
        return frames.float() if self._detail is None else with_detail(frames.float(), *self._detail)

    def repeated(self, count: int) -> "FrameDecoder":
        """An independent copy with each clip `count` times."""

        def repeat(value: Tensor | Stream) -> Tensor | Stream:
            return value.repeated(count) if isinstance(value, Stream) else value.repeat_interleave(count, dim=0)

        other = copy.copy(self)
        other._state, other._detail = apply_to_collection((self._state, self._detail), (Tensor, Stream), repeat)
        return other


@dataclass(frozen=True)
class Decoding:
    """How a model's latents become pictures: by its VAE, in its cache's mode, with or without the given detail."""

    codec: Codec
    origin: DataOrigin
    keep_detail: bool

    def start(self, given: Tensor, last_picture: Tensor | None) -> tuple[Tensor, FrameDecoder]:
        """The frames of the given latents [B,G,C,h,w], and the decoder of those that follow."""
        decoder = FrameDecoder(self.codec, self.origin.causal)
        return decoder.start(given, last_picture if self.keep_detail else None), decoder

    def clip(self, latents: Tensor, given: int, pixels: Tensor | None) -> Tensor:
        """One clip's latents [T,C,h,w] to frames. Of the true `pixels`, only the last given frame is read."""
        picture = None if pixels is None else pixels[None, self.origin.pictures(given) - 1]
        first, decoder = self.start(latents[None, :given], picture)
        return torch.cat([first, *([decoder(latents[None, given:])] if len(latents) > given else [])], dim=1)[0]
