"""The work that each rank does to fill a cache with latents or text embeddings."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from ..datamodules.encoding.cache import SINGLE_FRAME_FOLDER, Cache, denormalize_intrinsics, time_stride
from ..datamodules.encoding.cache_plan import plan_latents, plan_text
from ..datamodules.encoding.finished import is_current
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
    """What the ranks need to fill one cache together."""

    def __init__(self, cache: Cache, trainer: Any) -> None:
        self.cache = cache
        self.trainer = trainer
        self.data: EpisodeDataModule = trainer.datamodule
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
        own_episodes = data.share(trainer.global_rank, trainer.world_size)
        self.total = sum(map(data.used_frames, own_episodes))
        self.encoder = encoder
        self._lone_only = False
        self._append: dict[str, Callable[[np.ndarray], int]] = {}
        self._faults: dict[int, str] = {}
        self._surplus: dict[int, int] = {}

    def prepare(self, batch: dict[str, Any]) -> None:
        """Mark the batch `lone_only` if its episode is already cached and lacks only the single-frame latents."""
        if batch.get("start") == 0:
            episode = batch["episode"]
            self._lone_only = is_current(self.records, self.data, episode, self.data.views)
            if self._lone_only:
                self.records.cut_as_cached(self.data.source, episode, self.data.views)
        batch["lone_only"] = self._lone_only

    def add(self, outputs: Tensor, batch: dict[str, Any]) -> None:
        episode = batch["episode"]
        if episode in self._faults:
            return
        try:
            self._store(episode, outputs, batch)
        except UserError as error:
            self._append = {}
            self._faults[episode] = str(error)
            self.abandon(error)

    def _store(self, episode: int, outputs: Tensor, batch: dict[str, Any]) -> None:
        if "fault" in batch:
            raise UserError(batch["fault"])
        lone_only = self._lone_only
        checksums = {}
        if not lone_only:
            checksums["crc32"] = self._write_latents("latents", outputs, batch)
        if self.data.time_stride > 1:
            lone_latents = self.encoder.lone_latents(batch)
            checksums["lone_crc32"] = self._write_latents(SINGLE_FRAME_FOLDER, lone_latents, batch)
        is_last_batch = "controls" in batch
        if not is_last_batch:
            return

        self._append = {}
        self.open_files.close()
        if lone_only:
            record = self.cache.record(episode)
        else:
            record = dict(batch["source"], shape=self._episode_shape(episode, outputs))
        record.update(checksums)
        controls = denormalize_intrinsics(batch["controls"], self.data.height, self.data.width)
        self.cache.write_controls(episode, controls, record)
        self._surplus[episode] = batch["surplus"]

    def _episode_shape(self, episode: int, latents: Tensor) -> tuple[int, ...]:
        return (self.data.latent_count(episode), *latents.shape[1:])

    def _write_latents(self, folder: str, latents: Tensor, batch: dict[str, Any]) -> int:
        """Append a batch's latents to its episode's file in `folder`. Return the CRC-32 of the values so far."""
        episode = batch["episode"]
        values = latents.to(torch.float16).cpu().numpy()
        if not np.isfinite(values).all():
            raise UserError(f"non-finite latents (in float16) from frame {batch['start']} on. Check the VAE's weights.")
        if folder not in self._append:
            file = self.cache.writing_latents(episode, self._episode_shape(episode, latents), folder)
            self._append[folder] = self.open_files.enter_context(file)
        return self._append[folder](values)

    def finish(self) -> list[int]:
        """Return the episodes that all ranks wrote. On rank 0, report what was left out or failed."""
        faults: dict[int, str] = {}
        surplus: dict[int, int] = {}
        for rank_faults, rank_surplus in self.from_all_ranks((self._faults, self._surplus)):
            faults.update(rank_faults)
            surplus.update(rank_surplus)
        written = sorted(surplus)
        if self.trainer.is_global_zero:
            self._warn_of_unused_frames(written, surplus_frames=sum(surplus.values()))
            if faults:
                raise UserError(self._describe_faults(faults, written))
        return written

    def _warn_of_unused_frames(self, written: list[int], surplus_frames: int) -> None:
        data = self.data
        if surplus_frames:
            warn(f"The videos have {surplus_frames} frame(s) more than their episodes have rows. Those were left out.")
        shortened = [episode for episode in written if data.source.rows_cut(episode)]
        if shortened:
            rows = sum(map(data.source.rows_cut, shortened))
            warn(
                f"Cut {len(shortened)} episode(s) to their shortest camera ({format_episodes(shortened)[:80]}), "
                f"which left out {rows} row(s)."
            )
        trailing = sum(data.source.lengths[episode] - data.used_frames(episode) for episode in written)
        if trailing:
            warn(f"Left out {trailing} frame(s) at the episodes' ends: a clip is 1 + a multiple of {data.time_stride}.")

    def _describe_faults(self, faults: dict[int, str], written: list[int]) -> str:
        sound = format_episodes(set(self.data.requested) - set(faults))
        if 0 < len(sound) < 80:
            choice = f"leave them out with --episodes {sound}"
        else:
            choice = "choose with --episodes"
        heading = f"Cached {len(written)} episode(s). Mend these others, or {choice}"
        return fault_list(heading, [f"episode {episode}: {faults[episode]}" for episode in sorted(faults)])


class _TextReport(NamedTuple):
    """A rank's file of embeddings, their masks, and how many of its texts were cut or gave non-finite values."""

    spool: Path
    masks: list[np.ndarray]
    cut: int
    non_finite: int


class TextJob(Job):
    """Each rank writes a contiguous part of the embeddings to a temporary file, and rank 0 concatenates the files."""

    unit = "texts"

    def __init__(self, cache: Cache, trainer: Any, encoder: TextEncoder) -> None:
        super().__init__(cache, trainer)
        needed = self.decide(lambda: plan_text(cache, self.data, encoder.settings()))
        self.tasks: dict[int, str] = {}
        texts: list[str] = []
        if needed:
            self.tasks = self.data.source.tasks()
            texts = ["", *self.tasks.values()]
        self.limit = encoder.padded_length(list(self.tasks.values()))
        per_rank = math.ceil(len(texts) / trainer.world_size)
        start = trainer.global_rank * per_rank
        self.data.texts = texts[start : start + per_rank]
        self.total = len(self.data.texts)
        self._spool = self.open_files.enter_context(scratch_file(cache.root))
        self._masks: list[np.ndarray] = []
        self._width = 0
        self._cut = 0
        self._non_finite = 0

    def add(self, outputs: Embedded, batch: dict[str, Any]) -> None:
        missing = self.limit - outputs.mask.shape[1]  # Each batch is only as long as its own longest text.
        tokens = F.pad(outputs.tokens, (0, 0, 0, missing)).to(torch.float16).cpu().numpy()
        self._spool.write(tokens.astype("<f2", copy=False).tobytes())
        masks = F.pad(outputs.mask, (0, missing)).cpu().numpy()
        self._masks.extend(masks)
        self._cut += outputs.cut
        self._width = tokens.shape[2]
        is_finite = np.isfinite(tokens).all(axis=(1, 2))
        self._non_finite += int(np.count_nonzero(~is_finite))

    def finish(self) -> list[int]:
        with self.open_files:
            self._spool.flush()
            own = _TextReport(Path(self._spool.name), self._masks, self._cut, self._non_finite)
            reports = self.from_all_ranks(own)
            if self.tasks:
                self.decide(lambda: self._join(reports))
        return list(self.tasks)

    def _join(self, reports: list[_TextReport]) -> None:
        non_finite = sum(report.non_finite for report in reports)
        if non_finite:
            raise UserError(f"{non_finite} text(s) have non-finite embeddings in float16. Check the weights.")
        masks = []
        for report in reports:
            masks += report.masks
        spools = [report.spool for report in reports]
        TextCache(self.cache).write(self.tasks, spools, np.array(masks), self._width)
        cut = sum(report.cut for report in reports)
        if cut:
            warn(f"Cut {cut} of {len(self.tasks)} task text(s) at --max-text-tokens {self.limit}.")
