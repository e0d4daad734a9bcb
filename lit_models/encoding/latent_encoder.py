"""The LightningModule that turns an episode's frames into latents."""

from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule
from torch import Tensor

from ..video_vae import VideoVAE
from .codecs import Codec, TrainedCodec, load_codec


class LatentEncoder(LightningModule):
    """Encodes the batches of an `EpisodeDataModule` with a frozen VAE, for `CacheWriter` to store.

    Args:
        vae: A `VideoVAE`, or the path of its checkpoint.
    """

    def __init__(self, vae: str | Path | VideoVAE | Codec) -> None:
        super().__init__()
        if isinstance(vae, VideoVAE):
            vae = TrainedCodec(vae)
        self.codec = vae if isinstance(vae, Codec) else load_codec(vae)
        self._state: dict[str, Any] = {}

    def settings(self) -> dict[str, Any]:
        """What the cache records about this encoder."""
        codec = self.codec
        strides = {"time_stride": codec.time_stride, "space_stride": codec.space_stride}
        return {"vae": {"name": codec.name, "fingerprint": codec.fingerprint(), **strides}, "precision": "32"}

    def predict_step(self, batch: dict[str, Any], batch_idx: int) -> Tensor:
        """Encode the next frames [N,3,H,W] of an episode to [n,C,h,w]. A batch that only reports a fault has none."""
        frames = batch["frames"]
        if not len(frames):
            return frames
        if batch["mode"] == "frames":
            return self.codec.encode_frames(frames)
        if batch["start"] == 0:
            self._state = {}
        return self.codec.encode_piece(frames.transpose(0, 1)[None], self._state)[0].transpose(0, 1)
