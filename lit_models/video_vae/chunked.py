"""Encoding and decoding clips of any length and size, in bounded memory."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..core.errors import UserError
from .batch import require_video
from .stream import Stream
from .tiling import tiled
from .weights import VAEAssembly

PIECE_FRAMES = 16
"""About how many video frames are in the network at once."""

TileSize = int | tuple[int, int] | None


class VAECoding(VAEAssembly):
    """What a trained `VideoVAE` is used for. f is its `time_stride`, and s its `space_stride`."""

    @property
    def time_stride(self) -> int:
        """1 + k·time_stride frames make 1 + k latents."""
        return self.autoencoder.time_stride

    @property
    def space_stride(self) -> int:
        """How many times smaller a latent's height and width are."""
        return self.autoencoder.space_stride

    def encode(self, video: Tensor, tile_size: TileSize = None) -> Tensor:
        """Video [B,3,1+k·f,H,W] in [-1,1] to the latents' mean [B,C,1+k,H/s,W/s], a few frames at a time.

        Args:
            video: A length or a size that does not fit the strides is refused.
            tile_size: A tile's side, or its height and width, in pixels. By default the module's `tile_size`.
        """
        self.require_fit(video)
        stream, tile_size = Stream(), tile_size or self.options.tile_size
        return torch.cat([self.encode_piece(piece, stream, tile_size) for piece in self._pieces(video)], dim=2)

    def decode(self, latents: Tensor, tile_size: TileSize = None) -> Tensor:
        """Latents [B,C,1+k,h,w] to video [B,3,1+k·f,h·s,w·s], about in [-1,1], a few frames at a time."""
        if latents.ndim != 5 or not latents.numel():
            raise UserError(f"The latents are {list(latents.shape)}; give [B,C,T,h,w], as `encode` returns them.")
        return torch.cat(list(self.decode_pieces([latents], tile_size or self.options.tile_size)), dim=2)

    def forward(self, video: Tensor) -> Tensor:
        """Reconstruct video [B,3,T,H,W] in [-1,1] of any length and size, which is padded and then cut back."""
        require_video(video)
        stream = Stream()
        return torch.cat([self.reconstruct_piece(piece, stream)[0] for piece in self._pieces(video)], dim=2)

    def encode_piece(self, video: Tensor, stream: Stream, tile_size: TileSize = None) -> Tensor:
        """Encode the next frames of a clip: 1+k·f of them on a new `stream`, k·f afterwards."""
        return self._run(self.autoencoder.encoder, video, stream, tile_size, (self.space_stride, 1)).chunk(2, dim=1)[0]

    def decode_pieces(self, pieces: Iterable[Tensor], tile_size: TileSize = None) -> Iterator[Tensor]:
        """Decode consecutive pieces [B,C,t,h,w] of one clip as they arrive."""
        stream = Stream()
        for piece in pieces:
            yield from self.decode_on(stream, piece, tile_size)

    def decode_on(self, stream: Stream, piece: Tensor, tile_size: TileSize = None) -> Iterator[Tensor]:
        """Decode a clip's next latents, a few at a time."""
        for latents in piece.split(max(1, PIECE_FRAMES // self.time_stride), dim=2):
            yield self._run(self.autoencoder.decoder, latents, stream, tile_size, (1, self.space_stride))

    def reconstruct_piece(self, video: Tensor, stream: Stream, network: Any = None) -> tuple[Tensor, Tensor]:
        """The reconstruction and the latents of a clip's next frames. Only the last piece may have any length."""
        network, s, tile_size = network or self.autoencoder, self.space_stride, self.options.tile_size
        frames, height, width = video.shape[2:]
        missing = (0, -width % s, 0, -height % s, 0, (stream.begins(self) - frames) % self.time_stride)
        padded = F.pad(video, missing, mode="replicate") if any(missing) else video
        latents = self._run(network.encoder, padded, stream, tile_size, (s, 1)).chunk(2, dim=1)[0]
        return self._run(network.decoder, latents, stream, tile_size, (1, s))[:, :, :frames, :height, :width], latents

    def piece_frames(self) -> int:
        """The frames in a piece. A clip's first has one more."""
        return max(1, PIECE_FRAMES // self.time_stride) * self.time_stride

    def _pieces(self, video: Tensor) -> tuple[Tensor, ...]:
        step = self.piece_frames()
        return video.tensor_split(list(range(1 + step, video.shape[2], step)), dim=2)

    def _run(self, half: Any, x: Tensor, stream: Stream, tile_size: TileSize, strides: tuple[int, int]) -> Tensor:
        x = x if x.is_meta or torch.is_autocast_enabled(x.device.type) else x.to(next(half.parameters()).dtype)
        return half(x, stream) if tile_size is None else tiled(half, x, stream, self.latent_tile(tile_size), strides)

    def latent_tile(self, tile_size: int | tuple[int, int]) -> tuple[int, int]:
        height, width = (tile_size, tile_size) if isinstance(tile_size, int) else tile_size
        s = self.space_stride
        if height % s or width % s or min(height, width) < 4 * s:
            raise UserError(f"tile_size is {tile_size}; this VAE takes multiples of {s}, from {4 * s} up.")
        return height // s, width // s

    def require_fit(self, video: Tensor) -> None:
        require_video(video)
        f, s = self.time_stride, self.space_stride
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
