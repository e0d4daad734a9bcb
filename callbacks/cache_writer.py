"""The callback that writes an encoder's predictions to a cache folder."""

from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from ..datamodules.encoding.cache import Cache
from ..datamodules.encoding.module import EpisodeDataModule
from ..lit_models import TextEncoder
from ..lit_models.core.errors import UserError
from .cache_jobs import LatentJob, TextJob
from .progress import ProgressMeter
from .termination import exit_on_sigterm


class CacheWriter(Callback):
    """Writes the outputs of `Trainer.predict(encoder, datamodule=EpisodeDataModule(...))` to a cache folder.

    The encoder is a `LatentEncoder` or a `TextEncoder`. Each file is written atomically. Anything already cached is
    skipped, and the rest is divided among the devices. A bad episode does not stop the others: once they are finished,
    one `UserError` lists every failure.

    Args:
        out: The cache folder.
    """

    def __init__(self, out: str | Path) -> None:
        self.cache = Cache(out)
        self.written: list[int] = []
        """The episodes or the tasks that the last run encoded, on all ranks."""
        self._job: LatentJob | TextJob | None = None
        self._meter: ProgressMeter | None = None

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage != "predict" or not isinstance(trainer.datamodule, EpisodeDataModule):
            raise UserError("CacheWriter needs Trainer.predict(encoder, datamodule=EpisodeDataModule(...)).")
        if isinstance(pl_module, TextEncoder):
            self._job = TextJob(self.cache, trainer, pl_module)
        else:
            self._job = LatentJob(self.cache, trainer, pl_module)
        self.written = []

    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert self._job is not None
        exit_on_sigterm(trainer)
        if trainer.is_global_zero and self._job.total:
            label = "cache"
            if trainer.world_size > 1:
                label = f"cache (1 of {trainer.world_size} devices)"
            self._meter = ProgressMeter(label, self._job.unit, self._job.total)

    def on_predict_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, *_: int) -> None:
        if isinstance(self._job, LatentJob):
            self._job.prepare(batch)

    def on_predict_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, *_: int
    ) -> None:
        assert self._job is not None
        self._job.add(outputs, batch)
        if self._meter is not None:
            self._meter.advance(len(batch[self._job.unit]))

    def on_predict_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert self._job is not None
        self._close_meter()
        self.written = self._job.finish()
        self.cache.leave()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._close_meter()
        self.cache.leave()
        if self._job is not None:
            self._job.abandon(exception)

    def _close_meter(self) -> None:
        if self._meter is not None:
            self._meter.close()
        self._meter = None
