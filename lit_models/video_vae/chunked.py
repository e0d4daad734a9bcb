"""Encoding and decoding clips of any length and size in bounded memory, a few frames and a tile at a time."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..core.errors import UserError
from .batch import require_video
from .stream import Stream
from .tiling import tiled

PIECE_FRAMES = 16
"""About how many video frames are in the network at once."""

TileSize = int | tuple[int, int] | None


@dataclass(frozen=True)
class ChunkedAutoencoder:
    """Runs an autoencoder on consecutive pieces of a clip. f is its `time_stride`, and s its `space_stride`."""

    network: Any
    tile_size: TileSize = None

    @property
    def piece_frames(self) -> int:
        """The frames in a piece. A clip's first piece has one more."""
        return max(1, PIECE_FRAMES // self.network.time_stride) * self.network.time_stride

    def split(self, video: Tensor) -> tuple[Tensor, ...]:
        starts = range(1 + self.piece_frames, video.shape[2], self.piece_frames)
        return video.tensor_split(list(starts), dim=2)

    def encode(self, video: Tensor, stream: Stream) -> Tensor:
        """Encode a clip's next frames to the posterior mean. Give 1+k·f frames on a new `stream`, and then k·f."""
        moments = self._run(self.network.encoder, video, stream, (self.network.space_stride, 1))
        mean, _ = moments.chunk(2, dim=1)
        return mean

    def decode(self, latents: Tensor, stream: Stream) -> Iterator[Tensor]:
        """Decode a clip's next latents, yielding a few frames at a time."""
        for piece in latents.split(self.piece_frames // self.network.time_stride, dim=2):
            yield self._run(self.network.decoder, piece, stream, (1, self.network.space_stride))

    def reconstruct(self, video: Tensor, stream: Stream) -> tuple[Tensor, Tensor]:
        """The reconstruction and the latents of a clip's next frames. Only the last piece may have any length."""
        f = self.network.time_stride
        s = self.network.space_stride
        frames, height, width = video.shape[2:]
        if stream.begins(self.network):
            missing_frames = (1 - frames) % f
        else:
            missing_frames = -frames % f
        padding = (0, -width % s, 0, -height % s, 0, missing_frames)
        if any(padding):
            video = F.pad(video, padding, mode="replicate")
        latents = self.encode(video, stream)
        reconstruction = self._run(self.network.decoder, latents, stream, (1, s))
        return reconstruction[:, :, :frames, :height, :width], latents

    def _run(self, half: Any, x: Tensor, stream: Stream, strides: tuple[int, int]) -> Tensor:
        if not x.is_meta and not torch.is_autocast_enabled(x.device.type):
            x = x.to(next(half.parameters()).dtype)
        tile = self.latent_tile()
        if tile is None:
            return half(x, stream)
        return tiled(half, x, stream, tile, strides)

    def latent_tile(self) -> tuple[int, int] | None:
        """A tile's height and width in latent pixels."""
        size = self.tile_size
        if size is None:
            return None
        if isinstance(size, int):
            height = size
            width = size
        else:
            height, width = size
        s = self.network.space_stride
        if height % s or width % s or min(height, width) < 4 * s:
            raise UserError(f"tile_size is {size}; this VAE takes multiples of {s}, from {4 * s} up.")
        return height // s, width // s


def require_autoencoder(network: Any) -> None:
    """Raise a `UserError` that names any part of the autoencoder interface that the network lacks."""
    for key in ("encoder", "decoder", "time_stride", "space_stride"):
        if not hasattr(network, key):
            raise UserError(f"The network {type(network).__name__} has no {key}. See docs/video_vae.md.")
    if not hasattr(network.decoder, "last_layer"):
        raise UserError(f"The decoder of {type(network).__name__} has no last_layer. See docs/video_vae.md.")


def require_valid_shape(network: Any, video: Tensor) -> None:
    """Refuse a length or a size that the strides do not divide."""
    require_video(video)
    f = network.time_stride
    s = network.space_stride
    frames, height, width = video.shape[2:]
    if (frames - 1) % f:
        below = frames - (frames - 1) % f
        raise UserError(
            f"This VAE takes 1 + a multiple of {f} frames, not {frames}. "
            f"Use {below} or {below + f} (--data.clip_frames)."
        )
    if height % s or width % s:
        raise UserError(
            f"This VAE takes heights and widths that are multiples of {s}, not {height}×{width} "
            "(--data.height, width and crop_size)."
        )
