"""The parts of `MediaLogger`: one for each kind of output that it shows."""

from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from ..datamodules.formats.video_files import write_video, writing_video
from ..lit_models import PPO, WorldModel
from ..lit_models.core.errors import UserError, warn
from ..lit_models.core.io.atomic import warn_if_read_only
from ..lit_models.world.batch import given_frames
from ..lit_models.world.inference.pictures import to_uint8
from .comparison import comparison
from .curves import draw_horizon
from .media_files import frame_rate, log_image, log_video, write_picture

SAMPLES = 4
ERROR_GAIN = 4


class VideoGrid(NamedTuple):
    """The columns' titles, and for each sample a row with a uint8 video in each column."""

    titles: list[str]
    rows: list[list[np.ndarray]]

    def frames(self) -> list[np.ndarray]:
        length = len(self.rows[0][0])
        frames = []
        for time in range(length):
            pictures = []
            for row in self.rows:
                pictures.append([video[time] for video in row])
            frames.append(comparison(pictures, self.titles))
        return frames


class OutputKind(Protocol):
    """How to show the clips that a step returns under `key`.

    Attributes:
        key: The name of the clips in a step's outputs.
        saves_picture: Whether the middle frame of a preview is also saved as a PNG.
    """

    key: str
    saves_picture: bool

    def frames(self, module: Any, clip: Tensor) -> Tensor:
        """Return one clip as frames [T,3,H,W]."""

    def preview(self, module: Any, outputs: Mapping[str, Tensor], batch: Any) -> VideoGrid:
        """Put the first clips beside their ground truth."""


class PixelOutputs:
    """Reconstructed video [B,3,T,H,W], shown between the original and the error."""

    key = "video"
    saves_picture = True

    def frames(self, module: Any, clip: Tensor) -> Tensor:
        return clip.transpose(0, 1).float()

    def preview(self, module: Any, outputs: Mapping[str, Tensor], batch: Any) -> VideoGrid:
        rows = []
        for truth, video in zip(outputs["truth"][:SAMPLES], outputs["video"][:SAMPLES], strict=True):
            original = self.frames(module, truth)
            reconstruction = self.frames(module, video)
            error = (reconstruction.clamp(-1, 1) - original).abs()
            amplified = ERROR_GAIN * error - 1
            rows.append([to_uint8(original), to_uint8(reconstruction), to_uint8(amplified)])
        return VideoGrid(["original", "reconstruction", "error, amplified"], rows)


class LatentOutputs:
    """A world model's latents [B,T,C,h,w], decoded and shown beside the ground truth."""

    key = "latents"
    saves_picture = False

    def frames(self, module: Any, clip: Tensor) -> Tensor:
        return module.decoding().clip(clip, 1, None)

    def preview(self, module: Any, outputs: Mapping[str, Tensor], batch: Any) -> VideoGrid:
        decoding = module.decoding()
        given = given_frames(batch)
        count = min(SAMPLES, len(outputs["latents"]))
        from_source = "pixels" in batch
        if from_source and "pixel_mask" in batch:
            from_source = bool(batch["pixel_mask"][:count].all())

        rows = []
        for row in range(count):
            if from_source:
                pixels = batch["pixels"][row]
                truth = pixels
            else:
                pixels = None
                truth = decoding.clip(outputs["truth"][row], given, None)
            generated = decoding.clip(outputs["latents"][row], given, pixels)
            rows.append([to_uint8(generated), to_uint8(truth)])
        truth_title = "truth" if from_source else "truth, via the VAE"
        return VideoGrid(["generated", truth_title], rows)


def kind_of(outputs: Any) -> OutputKind | None:
    """Return the part that shows a step's outputs, or None if they hold no clips."""
    if not isinstance(outputs, Mapping):
        return None
    kinds: list[OutputKind] = [PixelOutputs(), LatentOutputs()]
    for kind in kinds:
        if kind.key in outputs:
            return kind
    return None


class ChunkedVideoWriter:
    """Joins the consecutive chunks that `predict` makes of a video into one file. An image is a single chunk."""

    def __init__(self) -> None:
        self._open_video = ExitStack()

    def add(self, folder: Path, chunk: Tensor, batch: Any) -> None:
        """Write a chunk [3,T,H,W] to the file in `folder` that the batch names."""
        frames = to_uint8(chunk.transpose(0, 1))
        stem = folder / batch["name"]
        if batch["identifier"] == "image":
            write_picture(Path(f"{stem}.png"), frames[0])
            return
        if batch["start"] == 0:
            self.close()
            video = writing_video(Path(f"{stem}.mp4"), batch["fps"])
            self._add_frame = self._open_video.enter_context(video)
        for frame in frames:
            self._add_frame(frame)
        if batch["last"]:
            self.close()

    def close(self) -> None:
        self._open_video.close()

    def abort(self, exception: BaseException) -> None:
        """Discard a video that is only partly written."""
        self._open_video.__exit__(type(exception), exception, exception.__traceback__)


def plot_horizons(trainer: Trainer, module: LightningModule, stage: str) -> None:
    """Plot a world model's PSNR against the horizon, for each data set. Other modules have no such scores."""
    if not isinstance(module, WorldModel):
        return
    evaluations: dict[Any, Any] = module.evaluation.datasets
    if not evaluations:
        evaluations = {None: module.evaluation}
    for dataset, evaluation in evaluations.items():
        if not evaluation.psnr_by_frame:
            continue
        prefix = f"{stage}/{dataset}" if dataset else stage
        if trainer.callback_metrics[f"{prefix}/truth_is_source_video"]:
            truth = "the source video"
        else:
            truth = "the decoded latents"
        name = prefix.replace("/", "_")
        path = Path(trainer.default_root_dir, "media", f"{name}_horizon.png")
        with warn_if_read_only(path):
            draw_horizon(evaluation.psnr_by_frame, frame_rate(trainer, module, dataset), truth, path)
            log_image(trainer, f"{prefix}/horizon", path)


def record_episode(trainer: Trainer, module: LightningModule) -> None:
    """Write a video of one episode of an agent whose environment renders. Other modules play no episodes."""
    if not isinstance(module, PPO):
        return
    path = Path(trainer.default_root_dir, "media", "test.mp4")
    try:
        with warn_if_read_only(path):
            video = module.episode_video()
            if video is not None:
                frames, fps = video
                write_video(path, frames, fps)
                log_video(trainer, "test", path)
    except UserError as error:
        warn(f"No video is written to media/. {error}")
