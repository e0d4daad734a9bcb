"""The work that each rank does to fill a cache with latents or text embeddings."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from ..datamodules.encoding.cache import SINGLE_FRAME_FOLDER, Cache, denormalize_intrinsics, time_stride
from ..datamodules.encoding.cache_plan import is_current, plan_latents, plan_text
from ..datamodules.encoding.module import EpisodeDataModule
from ..datamodules.encoding.records import EpisodeRecords
from ..datamodules.encoding.text_cache import TextCache
from ..datamodules.episode_lists import format_episodes
from ..lit_models import LatentEncoder, TextEncoder
from ..lit_models.core.errors import UserError, fault_list, warn
from ..lit_models.core.io.atomic import scratch_file
from ..lit_models.encoding.text_encoder import Embedded

Plan = TypeVar("Plan")


class Job:
    def __init__(self, cache: Cache, trainer: Any) -> None:
        self.cache = cache
        self.trainer = trainer
        self.data: EpisodeDataModule = trainer.datamodule
        self.ranks = trainer.global_rank, trainer.world_size
        self.open_files = ExitStack()

    def decide(self, plan: Callable[[], Plan]) -> Plan:
        """Run `plan` on rank 0 and broadcast its result or error, since the folder changes once any rank writes."""
        outcome: Any = None
        if self.trainer.is_global_zero:
            try:
                outcome = plan()
            except UserError as error:
                outcome = error
        outcome = self.trainer.strategy.broadcast(outcome)
        if isinstance(outcome, UserError):
            raise outcome
        return outcome

    def from_all_ranks(self, own: Any) -> list[Any]:
        reports = [own] * self.trainer.world_size
        if self.trainer.world_size > 1:
            dist.all_gather_object(reports, own)
        return reports

    def abandon(self, error: BaseException) -> None:
        self.open_files.__exit__(type(error), error, error.__traceback__)


class LatentJob(Job):
    unit = "frames"

    def __init__(self, cache: Cache, trainer: Any, encoder: LatentEncoder) -> None:
        super().__init__(cache, trainer)
        data = self.data
        settings = encoder.settings()
        data.texts = None
        data.time_stride = time_stride(data.settings() | settings)

        def plan() -> list[int]:
            pending = plan_latents(cache, data, settings, encoder.codec.encode_frames)
            cache.write_vae_split(encoder.codec.episode_split)
            return pending

        data.pending = self.decide(plan)
        self.records = EpisodeRecords(cache)
        self.total = sum(map(data.used_frames, data.share(*self.ranks)))
        self.encoder = encoder
        self._lone_only = False
        self._append: dict[str, Callable[[np.ndarray], int]] = {}
        self._faults: dict[int, str] = {}
        self._surplus: dict[int, int] = {}

    def prepare(self, batch: dict[str, Any]) -> None:
        """Mark the batch `lone_only` if its episode is already cached and lacks only the single-frame latents."""
        if batch.get("start") == 0:
            self._lone_only = is_current(self.records, self.data, batch["episode"], self.data.views)
        batch["lone_only"] = self._lone_only

    def add(self, outputs: Tensor, batch: dict[str, Any]) -> None:
        if batch["episode"] not in self._faults:
            try:
                self._store(batch["episode"], outputs, batch)
            except UserError as error:
                self._append = {}
                self._faults[batch["episode"]] = str(error)
                self.abandon(error)

    def _store(self, episode: int, outputs: Tensor, batch: dict[str, Any]) -> None:
        if "fault" in batch:
            raise UserError(batch["fault"])
        encoded = {} if self._lone_only else {"latents": outputs}
        checksums = {}
        encoded |= {SINGLE_FRAME_FOLDER: self.encoder.lone_latents(batch)} if self.data.time_stride > 1 else {}
        for folder, values in encoded.items():
            latents = values.to(torch.float16).cpu().numpy()
            if not np.isfinite(latents).all():
                raise UserError(
                    f"non-finite latents (in float16) from frame {batch['start']} on. Check the VAE's weights."
                )
            shape = (self.data.latent_count(episode), *latents.shape[1:])
            if folder not in self._append:
                self._append[folder] = self.open_files.enter_context(self.cache.writing_latents(episode, shape, folder))
            checksums["lone_crc32" if folder == SINGLE_FRAME_FOLDER else "crc32"] = self._append[folder](latents)
        if "controls" in batch:
            self._append = {}
            self.open_files.close()
            controls = denormalize_intrinsics(batch["controls"], self.data.height, self.data.width)
            if self._lone_only:
                record = self.cache.record(episode)
            else:
                record = batch["source"] | {"shape": shape}
            self.cache.write_controls(episode, controls, record | checksums)
            self._surplus[episode] = batch["surplus"]

    def finish(self) -> list[int]:
        data = self.data
        reports = self.from_all_ranks((self._faults, self._surplus))
        faults = {episode: text for own, _ in reports for episode, text in own.items()}
        surplus = {episode: count for _, own in reports for episode, count in own.items()}
        if self.trainer.is_global_zero:
            if extra := sum(surplus.values()):
                warn(f"The videos have {extra} frame(s) more than their episodes have rows. Those were left out.")
            if short := {episode: rows for episode in surplus if (rows := data.source.rows_cut(episode))}:
                warn(
                    f"Cut {len(short)} episode(s) to their shortest camera ({format_episodes(short)[:80]}), "
                    f"which left out {sum(short.values())} row(s)."
                )
            if cut := sum(data.source.lengths[episode] - data.used_frames(episode) for episode in surplus):
                warn(f"Left out {cut} frame(s) at the episodes' ends: a clip is 1 + a multiple of {data.time_stride}.")
            if faults:
                sound = format_episodes(set(data.requested) - set(faults))
                if 0 < len(sound) < 80:
                    choice = f"leave them out with --episodes {sound}"
                else:
                    choice = "choose with --episodes"
                heading = f"Cached {len(surplus)} episode(s). Mend these others, or {choice}"
                raise UserError(fault_list(heading, [f"episode {n}: {faults[n]}" for n in sorted(faults)]))
        return sorted(surplus)


class TextJob(Job):
    """Each rank writes a contiguous part of the embeddings to a temporary file, and rank 0 concatenates the files."""

    unit = "texts"

    def __init__(self, cache: Cache, trainer: Any, encoder: TextEncoder) -> None:
        super().__init__(cache, trainer)
        needed = self.decide(lambda: plan_text(cache, self.data, encoder.settings()))
        self.tasks = self.data.source.tasks() if needed else {}
        self.limit = encoder.padded_length(list(self.tasks.values()))
        texts = ["", *self.tasks.values()] if needed else []
        part = -(-len(texts) // trainer.world_size)
        self.data.texts = texts[trainer.global_rank * part :][:part]
        self.total = len(self.data.texts)
        self._spool = self.open_files.enter_context(scratch_file(cache.root))
        self._masks: list[np.ndarray] = []
        self._cut = self._width = self._non_finite = 0

    def add(self, outputs: Embedded, batch: dict[str, Any]) -> None:
        missing = self.limit - outputs.mask.shape[1]  # Each batch is only as long as its own longest text.
        tokens = F.pad(outputs.tokens, (0, 0, 0, missing)).to(torch.float16).cpu().numpy()
        self._spool.write(tokens.astype("<f2", copy=False).tobytes())
        self._masks += list(F.pad(outputs.mask, (0, missing)).cpu().numpy())
        self._cut = self._cut + outputs.cut
        self._width = tokens.shape[2]
        self._non_finite += int((~np.isfinite(tokens).all(axis=(1, 2))).sum())

    def finish(self) -> list[int]:
        with self.open_files:
            self._spool.flush()
            own = Path(self._spool.name), self._masks, self._cut, self._non_finite
            spools, masks, cut, non_finite = zip(*self.from_all_ranks(own), strict=True)

            def join() -> None:
                if sum(non_finite):
                    raise UserError(
                        f"{sum(non_finite)} text(s) have non-finite embeddings in float16. Check the weights."
                    )
                mask = np.array([row for rows in masks for row in rows])
                TextCache(self.cache).write(self.tasks, spools, mask, self._width)
                if sum(cut):
                    warn(f"Cut {sum(cut)} of {len(self.tasks)} task text(s) at --max-text-tokens {self.limit}.")

            if self.tasks:
                self.decide(join)
        return list(self.tasks)
