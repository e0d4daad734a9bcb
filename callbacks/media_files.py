"""What the parts of `MediaLogger` share: a frame rate, a picture's file, and the run's W&B loggers."""

from pathlib import Path
from typing import Any

import numpy as np
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.loggers import WandbLogger
from PIL import Image

from ..datamodules.video_vae.module import VideoDataModule
from ..lit_models import WorldModel
from ..lit_models.core.io.atomic import atomic_write
from ..lit_models.world.data.origin import DEFAULT_FPS


def frame_rate(trainer: Any, module: LightningModule, dataset: str | None) -> float:
    """Return the frame rate of the data that a module's outputs show."""
    if isinstance(module, WorldModel):
        origin = module.origin
        if dataset:
            origin = origin.of_dataset(dataset)
        return origin.picture_fps
    data = trainer.datamodule
    if isinstance(data, VideoDataModule) and data.fps:
        return data.fps
    return DEFAULT_FPS


def write_picture(path: Path, pixels: np.ndarray) -> None:
    with atomic_write(path) as file:
        Image.fromarray(pixels).save(file, "PNG")


def log_video(trainer: Trainer, prefix: str, path: Path) -> None:
    for logger in trainer.loggers:
        if isinstance(logger, WandbLogger):
            logger.log_video(f"{prefix}/video", [str(path)], step=trainer.global_step, format=["mp4"])


def log_image(trainer: Trainer, key: str, path: Path) -> None:
    for logger in trainer.loggers:
        if isinstance(logger, WandbLogger):
            logger.log_image(key, [str(path)])
