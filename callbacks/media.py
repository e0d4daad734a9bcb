"""Videos of what a model makes, in the run's `media/` and in W&B."""

from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import WandbLogger
from PIL import Image
from torch import Tensor

from ..datamodules.video_files import to_uint8, write_video, writing_video
from ..lit_models.core.atomic import atomic_write
from ..lit_models.core.errors import UserError, warn
from .curves import draw_horizon

SAMPLES = 4
ERROR_GAIN = 4
SMALLEST_SIDE = 128
"""Smaller previews are enlarged, so that the video codec does not blur what the model made."""


class Media(Callback):
    """Shows what a step returns: `video` [B,3,T,H,W] or `latents` [B,T,C,h,w], and the `truth` in the same form.

    Validation and test write the first batch as `media/<stage>_<update>.mp4`. Pixels show as original, reconstruction
    and error side by side, also as a still; latents have the truth below. A module's `horizon` is plotted beside it.
    Prediction writes each clip, or each video that comes in pieces, to `predictions/`.
    """

    def __init__(self) -> None:
        self._undecodable = False
        self._open_video = ExitStack()

    def on_validation_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int, *_: int
    ) -> None:
        if batch_idx == 0 and not trainer.sanity_checking:
            self._preview(trainer, pl_module, outputs, "val")

    def on_test_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int, *_: int
    ) -> None:
        if batch_idx == 0:
            self._preview(trainer, pl_module, outputs, "test")

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._plot(trainer, pl_module, "val")

    def on_test_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._plot(trainer, pl_module, "test")

    def _plot(self, trainer: Trainer, module: Any, stage: str) -> None:
        if trainer.is_global_zero and getattr(module, "horizon", None):
            truth = (
                "the source video"
                if trainer.callback_metrics[f"{stage}/truth_is_source_video"]
                else "the decoded latents"
            )
            path = Path(trainer.default_root_dir, "media", f"{stage}_horizon.png")
            draw_horizon(module.horizon, truth, path)
            for logger in trainer.loggers:
                if isinstance(logger, WandbLogger):
                    logger.log_image(f"{stage}/horizon", [str(path)])

    def on_predict_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int, *_: int
    ) -> None:
        if (key := _kind(outputs)) is None:
            return
        if "start" in batch:
            self._add_piece(Path(trainer.default_root_dir, "predictions", batch["name"]), outputs[key][0], batch)
            return
        first = (batch_idx * trainer.world_size + trainer.global_rank) * len(outputs[key])
        for row, clip in enumerate(outputs[key]):
            if "filler" not in batch or not batch["filler"][row]:
                clip = clip[batch["frame_mask"][row]] if "frame_mask" in batch else clip
                path = Path(trainer.default_root_dir, "predictions", f"{first + row:06d}.mp4")
                write_video(path, to_uint8(self._frames(pl_module, key, clip)), _fps(trainer, pl_module))

    def _add_piece(self, stem: Path, video: Tensor, batch: Any) -> None:
        frames = to_uint8(video.transpose(0, 1))
        if batch["identifier"] == "image":
            _write_picture(Path(f"{stem}.png"), frames[0])
            return
        if batch["start"] == 0:
            self._open_video.close()
            self._add_frame = self._open_video.enter_context(writing_video(Path(f"{stem}.mp4"), batch["fps"]))
        for frame in frames:
            self._add_frame(frame)
        if batch["last"]:
            self._open_video.close()

    def on_predict_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._open_video.close()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._open_video.__exit__(type(exception), exception, exception.__traceback__)

    def _preview(self, trainer: Trainer, module: LightningModule, outputs: Any, stage: str) -> None:
        key = _kind(outputs)
        if key is None or "truth" not in outputs or not trainer.is_global_zero or self._undecodable:
            return
        try:
            rows = [[self._frames(module, key, clip) for clip in outputs[name][:SAMPLES]] for name in (key, "truth")]
        except UserError as error:
            self._undecodable = True
            warn(f"No videos will be written to media/. {error}")
            return
        if key == "latents":
            module.codec().cpu()  # type: ignore[operator]  # Training needs the device's memory more.
        zoom = -(-SMALLEST_SIDE // min(rows[0][0].shape[-2:]))
        if key == "video":
            grid = to_uint8(torch.cat([_side_by_side(*pair) for pair in zip(*rows, strict=True)], dim=2))
        else:
            grid = to_uint8(torch.cat([torch.cat(row, dim=3) for row in rows], dim=2))
        grid = grid.repeat(zoom, 1).repeat(zoom, 2)
        name = f"val_{trainer.global_step:07d}" if trainer.state.fn == "fit" else stage
        path = Path(trainer.default_root_dir, "media", f"{name}.mp4")
        write_video(path, grid, _fps(trainer, module))
        if key == "video":
            _write_picture(path.with_suffix(".png"), grid[len(grid) // 2])
        for logger in trainer.loggers:
            if isinstance(logger, WandbLogger):
                logger.log_video(f"{stage}/video", [str(path)], step=trainer.global_step, format=["mp4"])

    def _frames(self, module: Any, key: str, clip: Tensor) -> Tensor:
        """One clip as frames [T,3,H,W]."""
        if key == "video":
            return clip.transpose(0, 1).float()
        return torch.cat(list(module.codec().decode_episode([clip.float()], module.origin.get("mode", "frames"))))


def _side_by_side(frames: Tensor, truth: Tensor) -> Tensor:
    error = ERROR_GAIN * (frames.clamp(-1, 1) - truth).abs() - 1
    return torch.cat([truth, frames, error], dim=3)


def _write_picture(path: Path, pixels: np.ndarray) -> None:
    with atomic_write(path) as file:
        Image.fromarray(pixels).save(file, "PNG")


def _kind(outputs: Any) -> str | None:
    return next((key for key in ("video", "latents") if isinstance(outputs, Mapping) and key in outputs), None)


def _fps(trainer: Any, module: LightningModule) -> float:
    origin = getattr(module, "origin", {})
    return (origin.get("fps") or getattr(trainer.datamodule, "fps", None) or 16.0) / origin.get("frame_stride", 1)
