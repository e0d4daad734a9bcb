"""The LightningModule that turns an episode's frames into latents."""

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, Literal

import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from ..core.errors import UserError, require_choice
from ..video_vae import VideoVAE
from .codec import Codec, TrainedCodec
from .loading import load_codec

DTYPES = {"32": torch.float32, "bf16": torch.bfloat16}


class LatentEncoder(LightningModule):
    """Encodes the batches of an `EpisodeDataModule` with a frozen VAE, for `CacheWriter` to store.

    Args:
        vae: A `VideoVAE` or its checkpoint, or Wan's VAE as Wan2.2_VAE.pth, a diffusers folder or a Hub name.
        precision: `bf16` is faster where the hardware has it, and changes the latents by about 1%.
    """

    def __init__(self, vae: str | Path | VideoVAE | Codec, precision: Literal["32", "bf16"] = "32") -> None:
        super().__init__()
        require_choice("precision", precision, tuple(DTYPES))
        if isinstance(vae, VideoVAE):
            vae = TrainedCodec(vae)
        elif not isinstance(vae, Codec):
            vae = load_codec(vae)
        self.codec = vae
        self.codec.dtype = DTYPES[precision]
        self.precision = precision
        self._state: dict[str, Any] = {}

    def settings(self) -> dict[str, Any]:
        """What the cache records about this encoder."""
        codec = self.codec
        vae = {
            "name": codec.name,
            "fingerprint": codec.fingerprint(),
            "time_stride": codec.time_stride,
            "space_stride": codec.space_stride,
        }
        return {"vae": vae, "precision": self.precision}

    def setup(self, stage: str) -> None:
        if self.trainer.precision != "32-true":
            raise UserError("The cache would not record the trainer's precision. Use LatentEncoder(precision=...).")

    def predict_step(self, batch: dict[str, Any], batch_idx: int) -> Tensor:
        """Encode an episode's next frames [N,3,H,W] to [n,C,h,w]. A batch that only reports an error has no frames."""
        frames = batch["frames"]
        if not len(frames) or batch.get("lone_only"):
            return frames[:0]
        codec = self._codec_for(batch)
        with _without_tf32(frames):
            if batch["mode"] == "frames":
                return codec.encode_frames(frames)
            if batch["start"] == 0:
                self._state = {}
            video = frames.transpose(0, 1)[None]
            (latents,) = codec.encode_piece(video, self._state)
            return latents.transpose(0, 1)

    def lone_latents(self, batch: dict[str, Any]) -> Tensor:
        """Encode the last frame of each of the batch's causal latents as a single image."""
        stride = self.codec.time_stride
        first = -batch["start"] % stride
        frames = batch["frames"][first::stride]
        with _without_tf32(frames):
            return self._codec_for(batch).encode_frames(frames)

    def _codec_for(self, batch: dict[str, Any]) -> Codec:
        return self.codec.for_views(batch.get("separate_views", 1))


def _without_tf32(frames: Tensor) -> AbstractContextManager[Any]:
    """Disable TF32, with which cuDNN would compute float32 convolutions with a 10-bit mantissa."""
    if frames.is_cuda:
        return torch.backends.cudnn.flags(enabled=True, allow_tf32=False)
    return nullcontext()
