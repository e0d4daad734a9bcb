"""Stores what an encoder predicts in a cache folder."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from ..datamodules.cache import Cache, in_pixels, time_stride
from ..datamodules.cache_plan import plan_latents
from ..datamodules.episodes import EpisodeDataModule
from ..lit_models.core.errors import UserError, fault_list, warn
from .progress import Meter


class CacheWriter(Callback):
    """Writes each episode of a `Trainer.predict(LatentEncoder, EpisodeDataModule)` whole or not at all.

    Episodes that the cache already holds are skipped. A bad episode does not stop the others: they are finished, and
    then one `UserError` lists every fault.

    Args:
        out: The cache folder.
    """

    def __init__(self, out: str | Path) -> None:
        self.cache = Cache(out)
        self.written: list[int] = []
        """The episodes that the last run encoded, on all ranks."""
        self._file = ExitStack()
        self._append: Callable[[np.ndarray], int] | None = None
        self._meter: Meter | None = None

    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        self.data: EpisodeDataModule = trainer.datamodule  # type: ignore[attr-defined]
        if stage != "predict" or not isinstance(self.data, EpisodeDataModule):
            raise UserError("CacheWriter needs Trainer.predict(encoder, datamodule=EpisodeDataModule(...)).")
        encoder = pl_module.settings()
        self.data.time_stride = time_stride(self.data.settings() | encoder)
        # One rank decides for all, because the folder changes as soon as any of them starts.
        pending = plan_latents(self.cache, self.data, encoder) if trainer.is_global_zero else None
        self.data.pending = trainer.strategy.broadcast(pending)
        self._faults: dict[int, str] = {}
        self._surplus: dict[int, int] = {}

    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        own = self.data.share(trainer.global_rank, trainer.world_size)
        if trainer.is_global_zero and own:
            label = "cache" if trainer.world_size == 1 else f"cache (1 of {trainer.world_size} devices)"
            self._meter = Meter(label, "frames", sum(map(self.data.used_frames, own)))

    def on_predict_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Tensor, batch: Any, *_: int
    ) -> None:
        episode = batch["episode"]
        if episode not in self._faults:
            try:
                self._store(episode, outputs, batch)
            except UserError as error:
                self._abandon(error)
                self._faults[episode] = str(error)
                # Files made from what the source held earlier would pass for current ones.
                self.cache.controls_path(episode).unlink(missing_ok=True)
                self.cache.latents_path(episode).unlink(missing_ok=True)
        if self._meter is not None:
            self._meter.advance(len(batch["frames"]))

    def _store(self, episode: int, outputs: Tensor, batch: dict[str, Any]) -> None:
        if "fault" in batch:
            raise UserError(batch["fault"])
        latents = outputs.to(torch.float16).cpu().numpy()
        if not np.isfinite(latents).all():
            raise UserError(f"non-finite latents (in float16) from frame {batch['start']} on. Check the VAE's weights.")
        shape = (1 + (self.data.used_frames(episode) - 1) // self.data.time_stride, *latents.shape[1:])
        if self._append is None:
            self._append = self._file.enter_context(self.cache.writing_latents(episode, shape))
        checksum = self._append(latents)
        if "controls" in batch:
            self._append = None
            self._file.close()
            controls = in_pixels(batch["controls"], self.data.height, self.data.width)
            self.cache.write_controls(episode, controls, batch["source"] | {"shape": shape, "crc32": checksum})
            self._surplus[episode] = batch["surplus"]

    def _abandon(self, error: BaseException) -> None:
        self._append = None
        self._file.__exit__(type(error), error, error.__traceback__)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._abandon(exception)
        self._close_meter()

    def _close_meter(self) -> None:
        if self._meter is not None:
            self._meter.close()
        self._meter = None

    def on_predict_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._close_meter()
        reports: list[Any] = [(self._faults, self._surplus)] * trainer.world_size
        if trainer.world_size > 1:
            dist.all_gather_object(reports, reports[0])
        faults = {episode: text for own, _ in reports for episode, text in own.items()}
        surplus = {episode: count for _, own in reports for episode, count in own.items()}
        self.written = sorted(surplus)
        if not trainer.is_global_zero:
            return
        if extra := sum(surplus.values()):
            warn(
                f"The videos have {extra} frame(s) more than their episodes have rows. Those at the end were left out."
            )
        if cut := sum(self.data.source.lengths[episode] - self.data.used_frames(episode) for episode in self.written):
            warn(f"Left out {cut} frame(s) at the episodes' ends: a clip is 1 + a multiple of {self.data.time_stride}.")
        if faults:
            heading = f"Cached {len(self.written)} episode(s). Mend these others, or choose with --episodes"
            raise UserError(fault_list(heading, [f"episode {n}: {faults[n]}" for n in sorted(faults)]))
