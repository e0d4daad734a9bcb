"""Videos of a model's outputs, written to the run's `media/` folder and to W&B."""

from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from ..datamodules.formats.video_files import write_video
from ..lit_models.core.errors import UserError, warn
from ..lit_models.core.io.atomic import warn_if_read_only
from ..lit_models.world.data.datasets import place_of
from ..lit_models.world.inference.pictures import to_uint8
from .media_files import frame_rate, log_video, write_picture
from .media_outputs import ChunkedVideoWriter, kind_of, plot_horizons, record_episode


class MediaLogger(Callback):
    """Visualises a step's outputs: `video` [B,3,T,H,W] or `latents` [B,T,C,h,w], and `truth` in the same form.

    The first validation or test batch is written to `media/`: as `val_<update>.mp4` during `fit`, and otherwise as
    `<stage>.mp4`. Pixel outputs are shown as original, reconstruction and error, and also saved as a PNG. A world
    model's latents are decoded beside the ground truth, and outside `fit` PSNR is plotted against the horizon.
    Prediction writes each clip or chunked video to `predictions/`. Testing a `PPO` agent records one episode, if its
    environment renders.
    """

    def __init__(self) -> None:
        self._undecodable = False
        self._chunked_video = ChunkedVideoWriter()

    def on_validation_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int, *_: int
    ) -> None:
        if not trainer.sanity_checking:
            self._preview(trainer, pl_module, outputs, batch, batch_idx, "val")

    def on_test_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int, *_: int
    ) -> None:
        self._preview(trainer, pl_module, outputs, batch, batch_idx, "test")

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.is_global_zero and trainer.state.fn != "fit":
            plot_horizons(trainer, pl_module, "val")

    def on_test_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.is_global_zero:
            plot_horizons(trainer, pl_module, "test")
            record_episode(trainer, pl_module)

    def on_predict_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int, *_: int
    ) -> None:
        kind = kind_of(outputs)
        if kind is None:
            return
        clips = outputs[kind.key]
        folder = Path(trainer.default_root_dir, "predictions")
        if "start" in batch:
            self._chunked_video.add(folder, clips[0], batch)
            return

        dataset, batch_number = place_of(batch, batch_idx)
        if dataset:
            folder = folder / dataset
        first_clip = (batch_number * trainer.world_size + trainer.global_rank) * len(clips)
        for row, clip in enumerate(clips):
            if "filler" in batch and batch["filler"][row]:
                continue
            if "frame_mask" in batch:
                clip = clip[batch["frame_mask"][row]]
            frames = to_uint8(kind.frames(pl_module, clip))
            write_video(folder / f"{first_clip + row:06d}.mp4", frames, frame_rate(trainer, pl_module, dataset))

    def on_predict_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._chunked_video.close()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._chunked_video.abort(exception)

    def _preview(
        self, trainer: Trainer, module: LightningModule, outputs: Any, batch: Any, batch_idx: int, stage: str
    ) -> None:
        """Write the outputs beside the ground truth, if this is the first batch of its data set."""
        dataset, batch_number = place_of(batch, batch_idx)
        if batch_number != 0 or not trainer.is_global_zero or self._undecodable:
            return
        kind = kind_of(outputs)
        if kind is None or "truth" not in outputs:
            return
        try:
            grid = kind.preview(module, outputs, batch)
        except UserError as error:
            self._undecodable = True
            warn(f"No videos will be written to media/. {error}")
            return
        frames = grid.frames()

        name = stage
        prefix = stage
        if trainer.state.fn == "fit":
            name = f"val_{trainer.global_step:07d}"
        if dataset:
            name = f"{name}_{dataset}"
            prefix = f"{stage}/{dataset}"
        path = Path(trainer.default_root_dir, "media", f"{name}.mp4")
        with warn_if_read_only(path):
            write_video(path, frames, frame_rate(trainer, module, dataset))
            if kind.saves_picture:
                write_picture(path.with_suffix(".png"), frames[len(frames) // 2])
            log_video(trainer, prefix, path)
