"""Check a cache or a data set without training. List every problem by episode, and exit with status 2 if any."""

import math
import zlib
from argparse import Namespace
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from ..callbacks.progress import ProgressMeter
from ..datamodules.encoding.cache import SINGLE_FRAME_FOLDER, Cache, time_stride
from ..datamodules.encoding.cache_plan import is_current
from ..datamodules.encoding.module import ConsistentActions, EpisodeDataModule
from ..datamodules.encoding.records import EpisodeRecords
from ..datamodules.encoding.staleness import lacking_lone_latents, require_same_columns
from ..datamodules.encoding.text_cache import TextCache
from ..datamodules.episode_lists import as_names
from ..lit_models.core.errors import UserError, fault_list, warn
from .flag_values import episodes_flag

BLACK_MAX_VALUE = 20
"""The highest uint8 value that counts as black. Black encoded with the wrong colour range decodes as 16."""
FROZEN_MAX_DELTA = 12
"""The largest change in a uint8 value that counts as frozen. Compression alters a still image between keyframes."""


def run(flags: Namespace) -> None:
    flags.episodes = episodes_flag(flags.episodes)
    path = flags.path
    cache = flags.cache
    root = flags.dataset_root
    if path is not None:
        is_cache = any((path / name).exists() for name in ("cache.json", "latents", "text_cache.npz"))
        if cache if is_cache else root:
            raise UserError("Give one cache, one data set, or one of each.")
        cache, root = (path, root) if is_cache else (cache, path)
    if cache is None and root is None:
        raise UserError("Give a cache or a data set, as in `litloom verify cache`.")
    check: DataSetCheck | CacheCheck
    if cache is None:
        check = DataSetCheck(root, flags.episodes, as_names(flags.views))
    else:
        check = CacheCheck(cache, root, flags.episodes)
    faults = _faults("", check.whole)
    with ProgressMeter("verify", "episodes", len(check.episodes)) as meter:
        for episode in meter.over(check.episodes):
            for test in check.tests(episode):
                faults += [fault for fault in _faults(f"episode {episode}: ", test) if fault not in faults[-4:]]
    if faults:
        raise UserError(fault_list(f"{cache or root} has {len(faults)} fault(s)", faults))
    print(f"{cache or root} is sound: {len(check.episodes)} episode(s).")


def _faults(prefix: str, test: Callable[[], object]) -> list[str]:
    try:
        test()
    except UserError as error:
        return [f"{prefix}{error}"]
    return []


class DataSetCheck:
    """Reads every row and decodes every frame."""

    def __init__(self, root: Path, episodes: list[int] | None, views: Sequence[str] | None) -> None:
        data = EpisodeDataModule(root, episodes=episodes)
        self.source = data.source
        self.episodes = data.episodes
        self.controls = data.controls
        self.views = views or self.source.available_views()
        self.source.require_views(self.views)
        if not views and (absent := [camera for camera in self.source.cameras if camera not in self.views]):
            warn(f"These cameras are declared but have no files: {', '.join(absent)}.")

    def whole(self) -> None:
        self.source.tasks()

    def tests(self, episode: int) -> Iterator[Callable[[], object]]:
        yield lambda: self.controls(episode)
        for view in self.views:
            yield lambda view=view: self._decode(episode, view)  # type: ignore[misc]

    def _decode(self, episode: int, view: str) -> None:
        length = self.source.lengths[episode]
        if surplus := self.source.check(episode, view):
            warn(f"episode {episode}: {view} has {length + surplus} frames for {length} rows.")
        frames = self.source.frames(episode, view, 0, length)
        first = next(frames, np.zeros(1, np.uint8))
        darkest = first.copy()
        brightest = first.copy()
        for frame in frames:
            if frame.shape == first.shape:
                np.minimum(darkest, frame, out=darkest)
                np.maximum(brightest, frame, out=brightest)
        if brightest.max() <= BLACK_MAX_VALUE:
            warn(f"episode {episode}: {view} is black throughout.")
        elif length > 1 and np.quantile(brightest - darkest, 0.9999) <= FROZEN_MAX_DELTA:
            warn(f"episode {episode}: {view} is frozen: all its {length} frames show one picture.")


class CacheCheck:
    """Verifies a cache's checksums, and compares each episode with its source if that is available."""

    def __init__(self, root: Path, dataset_root: Path | None, episodes: list[int] | None) -> None:
        self.cache = cache = Cache(root)
        self.header = cache.header()
        self.settings = cache.settings()
        self.text = TextCache(cache)
        present = cache.episodes()
        self.records = EpisodeRecords(cache)
        self.without_lone_latents = set(lacking_lone_latents(cache, present))
        if not present and not self.header and not self.text.path.exists():
            raise UserError(f"{root} is not a cache: it has no latents, text_cache.npz or cache.json.")
        self.data: EpisodeDataModule | None = None
        recorded = self.header.get("dataset_root")
        if dataset_root is None and recorded and "latents" in self.header:
            require_same_columns(cache)
        if dataset_root is not None or (recorded and Path(recorded).exists()):
            self.data = EpisodeDataModule(
                dataset_root or recorded, action_keys=self.settings.get("action_keys") or None
            )
            self.data.time_stride = time_stride(self.settings)
            if absent := set(self.settings.get("views", [])) - set(self.data.source.cameras):
                raise UserError(f"{root} was made from the camera {min(absent)}, which {self.data.path} does not have.")
        elif recorded:
            warn(f"Its data set, {recorded}, is not there, so changes to it go unseen. Name it with --dataset-root.")
        if "latents" in self.header:
            expected = cache.requested_episodes()
            if self.data is not None and self.header.get("all_episodes"):
                source = self.data.source
                expected += [n for n in source.lengths if source.is_downloaded(n, self.settings["views"])]
        elif present:  # A third-party cache does not list its expected episodes.
            if self.data:
                expected = list(self.data.source.lengths)
            else:
                expected = list(range(present[0], present[-1]))
        else:
            expected = []
        self.episodes = episodes or sorted({*expected, *present})
        self.controls = ConsistentActions(cache.controls, self.episodes)
        self.tasks: set[int] | None = None
        shapes: Counter[tuple[int, ...]] = Counter()
        for episode in present[:15]:
            _faults("", lambda episode=episode: shapes.update([cache.latents(episode).shape[1:]]))  # type: ignore[misc]
        self.shape = shapes.most_common(1)[0][0] if shapes else None

    def whole(self) -> None:
        fps = self.settings.get("fps")
        if self.data is not None and fps and not math.isclose(fps, self.data.source.fps, rel_tol=0.01):
            raise UserError(
                f"It has {fps:.4g} frames a second, and its data set has {self.data.source.fps:.4g}. "
                "Run `litloom cache` again."
            )
        if not self.text.path.exists():
            if "text" in self.header:
                raise UserError(f"{self.text.path} is missing. Run `litloom cache --what text` again.")
            return
        self.text.read(())
        self.tasks = set(self.text.describe()["tasks"])
        if self.data is not None and (fault := self.text.staleness(self.data.source.tasks())):
            raise UserError(f"{fault} Run `litloom cache --what text`.")

    def tests(self, episode: int) -> Iterator[Callable[[], object]]:
        yield lambda: self._episode(episode)

    def _episode(self, episode: int) -> None:
        cache = self.cache
        again = "Run `litloom cache` again."
        path = cache.latents_path(episode)
        delete = "Delete it and run `litloom cache` again."
        if not path.exists():
            raise UserError(f"{path} is missing. {again}")
        latents = cache.latents(episode)
        controls = self.controls(episode)
        record = cache.record(episode)
        checksum = 0
        for start in range(0, len(latents), 256):
            part = np.ascontiguousarray(latents[start : start + 256])
            checksum = zlib.crc32(part.data, checksum)
            if not np.isfinite(part).all():
                raise UserError(f"{path} has non-finite values. {delete}")
        shape = tuple(record.get("shape") or (len(latents), *(self.shape or latents.shape[1:])))
        if latents.shape != shape:
            raise UserError(f"{path} has shape {list(latents.shape)}, not {list(shape)}. {delete}")
        if checksum != record.get("crc32", checksum):
            raise UserError(f"{path} fails its checksum. {delete}")
        if episode in self.without_lone_latents:
            raise UserError(f"it has no single-frame latents, which a clip must begin with. {again}")
        if "lone_crc32" in record:
            lone = cache.latents_path(episode, SINGLE_FRAME_FOLDER)
            if not lone.exists():
                raise UserError(f"{lone} is missing. {again}")
            if zlib.crc32(cache.latents(episode, SINGLE_FRAME_FOLDER).data) != record["lone_crc32"]:
                raise UserError(f"{lone} fails its checksum. {delete}")
        if "latents" in self.header and not record:
            raise UserError(
                f"{cache.controls_path(episode)} is missing, or was not written with these latents. {again}"
            )
        if self.tasks is not None and (unknown := set(np.unique(controls.get("task_index", [])).tolist()) - self.tasks):
            raise UserError(f"its task {min(unknown)} is not in {self.text.path}. Run `litloom cache --what text`.")
        if self.data is None:
            return
        if episode not in self.data.source.lengths:
            raise UserError(f"{self.data.path} does not list it. {again}")
        if record and not is_current(self.records, self.data, episode, self.settings["views"]):
            raise UserError(
                f"its source has changed, cannot be read, or was read wrongly by an earlier version. {again}"
            )
        if len(latents) != self.data.latent_count(episode):
            raise UserError(f"{path} has {len(latents)} latents, not {self.data.latent_count(episode)}. {delete}")
