"""A common interface for the VAEs that encode a latent cache and decode rollouts."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..core.io.checkpoint import fingerprint, read_checkpoint
from ..core.io.hub_names import is_hub_name
from ..core.io.pretrained import locate
from ..video_vae import ChunkedAutoencoder, Stream, VideoVAE


class Codec(nn.Module):
    """A frozen VAE. Video is [B,3,T,H,W] in [-1,1], and latents are [B,C,t,h,w] as a cache holds them."""

    name: str
    time_stride: int
    space_stride: int
    views = 1
    """The number of cameras that lie side by side in a frame, and are each encoded alone."""
    dtype = torch.float32
    """The dtype that the encoder computes in."""
    validation_psnr: float | None = None
    """The VAE's PSNR on its own validation data, if that is recorded."""
    episode_split: dict[str, Any] | None = None
    """The record of the episodes that the VAE trained on, if litloom trained it."""

    def fingerprint(self) -> str:
        """Return a hash of everything that determines the latents."""
        raise NotImplementedError

    def fingerprint_with_decoder(self) -> str:
        """Return a hash that also changes when only the decoder is tuned, which changes pictures and no latents."""
        return self.fingerprint()

    def encode_piece(self, video: Tensor, state: dict[str, Any]) -> Tensor:
        """Encode a clip's next frames. Give 1+k·f frames with an empty `state`, and then k·f with the same `state`."""
        raise NotImplementedError

    def decode_piece(self, latents: Tensor, state: dict[str, Any]) -> Tensor:
        """Decode the next latents of a clip. `state` is empty at the clip's start, and is updated."""
        raise NotImplementedError

    def export(self, folder: Path) -> bool:
        """Write a copy that `load_codec` can open, and return True. Return False if the name works on any machine."""
        return False

    def for_views(self, views: int) -> "Codec":
        """Return this VAE as the codec of frames in which this many cameras lie side by side."""
        if views == 1:
            return self
        return PerCameraCodec(self, views)

    def decode_pieces(self, pieces: Iterable[Tensor]) -> Iterator[Tensor]:
        """Decode consecutive pieces of one clip."""
        state: dict[str, Any] = {}
        return (self.decode_piece(piece, state) for piece in pieces)

    def encode_frames(self, frames: Tensor) -> Tensor:
        """Encode each of [N,3,H,W] alone, to [N,C,h,w]."""
        return self.encode_piece(frames[:, :, None], {})[:, :, 0]

    def channels(self) -> int:
        return self.encode_frames(torch.zeros(1, 3, self.space_stride, self.space_stride)).shape[1]

    def decode_episode(self, pieces: Iterable[Tensor], mode: str) -> Iterator[Tensor]:
        """Decode consecutive latents [t,C,h,w] of a cache in this `mode` to frames [T,3,H,W]."""
        if mode == "clip":
            clips = (piece.transpose(0, 1)[None] for piece in pieces)
            for video in self.decode_pieces(clips):
                yield video[0].transpose(0, 1)
            return
        for piece in pieces:
            for latents in piece.split(16):
                yield self.decode_piece(latents[:, :, None], {})[:, :, 0]


class PerCameraCodec(Codec):
    """Encodes each of V cameras alone. Video is [B,3,T,H,V·W], and latents are [B,V·C,t,h,w], camera by camera.

    The VAE gets a batch of V·B clips, also camera by camera. Repeating each row of its state, as a fork does, thus
    gives the state of a batch in which each clip is repeated.
    """

    def __init__(self, codec: Codec, views: int) -> None:
        super().__init__()
        self.codec = codec
        self.views = views
        self.name = codec.name
        self.time_stride = codec.time_stride
        self.space_stride = codec.space_stride
        self.validation_psnr = codec.validation_psnr
        self.episode_split = codec.episode_split

    def for_views(self, views: int) -> Codec:
        return self.codec.for_views(views)

    def fingerprint(self) -> str:
        return self.codec.fingerprint()

    def fingerprint_with_decoder(self) -> str:
        return self.codec.fingerprint_with_decoder()

    def channels(self) -> int:
        return self.views * self.codec.channels()

    def encode_frames(self, frames: Tensor) -> Tensor:
        latents = self.codec.encode_frames(self._into_batch(frames, dim=-1))
        return self._out_of_batch(latents, dim=1)

    def encode_piece(self, video: Tensor, state: dict[str, Any]) -> Tensor:
        latents = self.codec.encode_piece(self._into_batch(video, dim=-1), state)
        return self._out_of_batch(latents, dim=1)

    def decode_piece(self, latents: Tensor, state: dict[str, Any]) -> Tensor:
        video = self.codec.decode_piece(self._into_batch(latents, dim=1), state)
        return self._out_of_batch(video, dim=-1)

    def export(self, folder: Path) -> bool:
        return self.codec.export(folder)

    def _into_batch(self, values: Tensor, dim: int) -> Tensor:
        return torch.cat(values.chunk(self.views, dim=dim))

    def _out_of_batch(self, values: Tensor, dim: int) -> Tensor:
        return torch.cat(values.chunk(self.views), dim=dim)


class TrainedCodec(Codec):
    """A `VideoVAE` as a `Codec`."""

    def __init__(self, vae: VideoVAE, name: str = "") -> None:
        super().__init__()
        self.vae = vae
        self.name = name
        self.time_stride = vae.time_stride
        self.space_stride = vae.space_stride
        self.validation_psnr = vae.validation_psnr
        self.episode_split = vae.episode_history.record()

    def fingerprint(self) -> str:
        return self.vae.fingerprint()

    def fingerprint_with_decoder(self) -> str:
        return fingerprint(self.vae.autoencoder.state_dict())

    def encode_piece(self, video: Tensor, state: dict[str, Any]) -> Tensor:
        stream = state.setdefault("stream", Stream())
        with torch.autocast(video.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16):
            return ChunkedAutoencoder(self.vae.autoencoder).encode(video, stream)

    def decode_piece(self, latents: Tensor, state: dict[str, Any]) -> Tensor:
        stream = state.setdefault("stream", Stream())
        pieces = ChunkedAutoencoder(self.vae.autoencoder).decode(latents, stream)
        return torch.cat(list(pieces), dim=2)

    def export(self, folder: Path) -> bool:
        if is_hub_name(self.name):
            return False
        VideoVAE.export(read_checkpoint(locate(self.name, "vae")), folder)
        return True


class PoolingCodec(Codec):
    """The mean colour of 4×4×4 patches: the built-in data's latents, which need no trained VAE."""

    name = "pooling"
    time_stride = 4
    space_stride = 4

    def fingerprint(self) -> str:
        return self.name

    def encode_piece(self, video: Tensor, state: dict[str, Any]) -> Tensor:
        repeats = self._padding_frames(state)
        return F.avg_pool3d(F.pad(video, (0, 0, 0, 0, repeats, 0), mode="replicate"), 4)

    def decode_piece(self, latents: Tensor, state: dict[str, Any]) -> Tensor:
        surplus = self._padding_frames(state)
        frames = F.interpolate(latents, scale_factor=(1, 4, 4), mode="trilinear")
        return torch.repeat_interleave(frames, 4, dim=2)[:, :, surplus:]

    def _padding_frames(self, state: dict[str, Any]) -> int:
        """Return how many copies of a clip's first frame go before this piece, and note that the clip has begun."""
        if state:
            return 0
        state["started"] = True
        return self.time_stride - 1
