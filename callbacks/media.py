"""Videos of a model's outputs, written to the run's `media/` folder and to W&B."""

from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import WandbLogger
from PIL import Image
from torch import Tensor

from ..datamodules.formats.video_files import write_video, writing_video
from ..datamodules.video_vae.module import VideoDataModule
from ..lit_models import PPO, WorldModel
from ..lit_models.core.errors import UserError, warn
from ..lit_models.core.io.atomic import atomic_write, warn_if_read_only
from ..lit_models.world.batch import given_frames
from ..lit_models.world.data.datasets import place_of
from ..lit_models.world.data.origin import DEFAULT_FPS
from ..lit_models.world.inference.pictures import to_uint8
from .comparison import comparison
from .curves import draw_horizon

SAMPLES = 4
ERROR_GAIN = 4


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
        self._open_video = ExitStack()

    def on_validation_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int, *_: int
    ) -> None:
        if place_of(batch, batch_idx)[1] == 0 and not trainer.sanity_checking:
            self._preview(trainer, pl_module, outputs, batch, "val")

    def on_test_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int, *_: int
    ) -> None:
        if place_of(batch, batch_idx)[1] == 0:
            self._preview(trainer, pl_module, outputs, batch, "test")

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._plot(trainer, pl_module, "val")

    def on_test_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._plot(trainer, pl_module, "test")
        if isinstance(pl_module, PPO) and trainer.is_global_zero:
            self._film_episode(trainer, pl_module)

    def _film_episode(self, trainer: Trainer, agent: PPO) -> None:
        path = Path(trainer.default_root_dir, "media", "test.mp4")
        try:
            with warn_if_read_only(path):
                video = agent.episode_video()
                if video is not None:
                    write_video(path, *video)
                    _log_video(trainer, "test", path)
        except UserError as error:
            warn(f"No video is written to media/. {error}")

    def _plot(self, trainer: Trainer, module: Any, stage: str) -> None:
        if not trainer.is_global_zero or not isinstance(module, WorldModel) or trainer.state.fn == "fit":
            return
        evaluations: dict[Any, Any] = module.evaluation.datasets or {None: module.evaluation}
        for dataset in (name for name, evaluation in evaluations.items() if evaluation.psnr_by_frame):
            key = f"{stage}/{dataset}" if dataset else stage
            from_source = trainer.callback_metrics[f"{key}/truth_is_source_video"]
            truth = "the source video" if from_source else "the decoded latents"
            path = Path(trainer.default_root_dir, "media", f"{key.replace('/', '_')}_horizon.png")
            with warn_if_read_only(path):
                draw_horizon(evaluations[dataset].psnr_by_frame, _fps(trainer, module, dataset), truth, path)
                for logger in trainer.loggers:
                    if isinstance(logger, WandbLogger):
                        logger.log_image(f"{key}/horizon", [str(path)])

    def on_predict_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int, *_: int
    ) -> None:
        key = _kind(outputs)
        if key is None:
            return
        if "start" in batch:
            self._add_piece(Path(trainer.default_root_dir, "predictions", batch["name"]), outputs[key][0], batch)
            return
        dataset, batch_idx = place_of(batch, batch_idx)
        first = (batch_idx * trainer.world_size + trainer.global_rank) * len(outputs[key])
        for row, clip in enumerate(outputs[key]):
            if "filler" not in batch or not batch["filler"][row]:
                if "frame_mask" in batch:
                    clip = clip[batch["frame_mask"][row]]
                path = Path(trainer.default_root_dir, "predictions", dataset or "", f"{first + row:06d}.mp4")
                write_video(path, to_uint8(_frames(pl_module, key, clip)), _fps(trainer, pl_module, dataset))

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

    def _preview(self, trainer: Trainer, module: LightningModule, outputs: Any, batch: Any, stage: str) -> None:
        key = _kind(outputs)
        if key is None or "truth" not in outputs or not trainer.is_global_zero or self._undecodable:
            return
        try:
            if key == "video":
                titles, rows = _reconstructions(outputs)
            else:
                titles, rows = _rollouts(module, outputs, batch)
        except UserError as error:
            self._undecodable = True
            warn(f"No videos will be written to media/. {error}")
            return
        grid = [comparison([[video[time] for video in row] for row in rows], titles) for time in range(len(rows[0][0]))]
        if trainer.state.fn == "fit":
            name = f"val_{trainer.global_step:07d}"
        else:
            name = stage
        if dataset := place_of(batch, 0)[0]:
            name = f"{name}_{dataset}"
            stage = f"{stage}/{dataset}"
        path = Path(trainer.default_root_dir, "media", f"{name}.mp4")
        with warn_if_read_only(path):
            write_video(path, grid, _fps(trainer, module, dataset))
            if key == "video":
                _write_picture(path.with_suffix(".png"), grid[len(grid) // 2])
            _log_video(trainer, stage, path)


def _log_video(trainer: Trainer, stage: str, path: Path) -> None:
    for logger in trainer.loggers:
        if isinstance(logger, WandbLogger):
            logger.log_video(f"{stage}/video", [str(path)], step=trainer.global_step, format=["mp4"])


def _frames(module: Any, key: str, clip: Tensor) -> Tensor:
    """One clip as frames [T,3,H,W]."""
    if key == "video":
        return clip.transpose(0, 1).float()
    return module.decoding().clip(clip, 1, None)


def _reconstructions(outputs: Mapping[str, Tensor]) -> tuple[list[str], list[list[np.ndarray]]]:
    """The columns' titles, and for each sample a uint8 video in each column."""
    truth, video = (outputs[name][:SAMPLES].transpose(1, 2).float() for name in ("truth", "video"))
    error = ERROR_GAIN * (video.clamp(-1, 1) - truth).abs() - 1
    rows = [list(map(to_uint8, row)) for row in zip(truth, video, error, strict=True)]
    return ["original", "reconstruction", "error, amplified"], rows


def _rollouts(module: Any, outputs: Mapping[str, Tensor], batch: Any) -> tuple[list[str], list[list[np.ndarray]]]:
    decoding = module.decoding()
    given = given_frames(batch)
    rows = []
    count = min(SAMPLES, len(outputs["latents"]))
    from_source = "pixels" in batch and ("pixel_mask" not in batch or bool(batch["pixel_mask"][:count].all()))
    for row in range(count):
        pixels = batch["pixels"][row] if from_source else None
        if pixels is None:
            truth = decoding.clip(outputs["truth"][row], given, None)
        else:
            truth = pixels
        rows.append([to_uint8(decoding.clip(outputs["latents"][row], given, pixels)), to_uint8(truth)])
    return ["generated", "truth" if from_source else "truth, via the VAE"], rows


def _write_picture(path: Path, pixels: np.ndarray) -> None:
    with atomic_write(path) as file:
        Image.fromarray(pixels).save(file, "PNG")


def _kind(outputs: Any) -> str | None:
    return next((key for key in ("video", "latents") if isinstance(outputs, Mapping) and key in outputs), None)


def _fps(trainer: Any, module: LightningModule, dataset: str | None) -> float:
    if isinstance(module, WorldModel):
        return (module.origin.of_dataset(dataset) if dataset else module.origin).picture_fps
    return (trainer.datamodule.fps if isinstance(trainer.datamodule, VideoDataModule) else None) or DEFAULT_FPS
