"""Check a cache or a data set without training. List every problem by episode, and exit with status 2 if any."""

import math
import statistics
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ..callbacks.progress import ProgressMeter
from ..datamodules.encoding.cache import SINGLE_FRAME_FOLDER, Cache, time_stride
from ..datamodules.encoding.finished import is_current
from ..datamodules.encoding.module import ConsistentActions, EpisodeDataModule
from ..datamodules.encoding.records import EpisodeRecords
from ..datamodules.encoding.staleness import lacking_lone_latents, require_same_columns
from ..datamodules.encoding.text_cache import TextCache
from ..datamodules.encoding.versions import has_latent_settings, has_lone_latents, has_text_settings, takes_all_episodes
from ..datamodules.episode_lists import as_names
from ..datamodules.sources.choosing import available_views, require_views
from ..lit_models.core.errors import UserError, fault_list, warn
from .calling import command
from .flag_values import episodes_flag, optional_path

BLACK_MAX_VALUE = 20
"""The highest uint8 value that counts as black. Black encoded with the wrong colour range decodes as 16."""
FROZEN_MAX_DELTA = 12
"""The largest change in a uint8 value that counts as frozen. Compression alters a still image between keyframes."""
_AGAIN = "Run `litloom cache` again."
_DELETE = "Delete it and run `litloom cache` again."
_CACHE_ENTRIES = ("cache.json", "latents", "text_cache.npz")


@command
def verify(
    path: str | Path | None = None,
    *,
    cache: str | Path | None = None,
    dataset_root: str | Path | None = None,
    episodes: str | Sequence[int] | None = None,
    views: str | Sequence[str] | None = None,
) -> list[int]:
    """Check a cache or a data set without training. If there is any problem, fail and list them all by episode.

    Args:
        path: The cache or data set to check.
        cache: The cache to check.
        dataset_root: The data set to check, or to compare a cache with. Default: the cache's source.
        episodes: The episodes to check, such as 0,3,10-19. Default: all expected episodes.
        views: The cameras to decode, comma-separated. Default: all that have files.

    Returns:
        The episodes that were checked, all of which are sound.

    Raises:
        UserError: With a line for each problem. The command line then exits with status 2.
    """
    chosen_episodes = episodes_flag(episodes)
    if path is not None:
        is_cache = any(Path(path, name).exists() for name in _CACHE_ENTRIES)
        if is_cache and cache is None:
            cache = path
        elif not is_cache and dataset_root is None:
            dataset_root = path
        else:
            raise UserError("Give one cache, one data set, or one of each.")

    check: DataSetCheck | CacheCheck
    if cache is not None:
        checked = Path(cache)
        check = CacheCheck(checked, optional_path(dataset_root), chosen_episodes)
    elif dataset_root is not None:
        checked = Path(dataset_root)
        check = DataSetCheck(checked, chosen_episodes, as_names(views))
    else:
        raise UserError("Give a cache or a data set, as in `litloom verify cache`.")

    faults = _faults("", check.whole)
    with ProgressMeter("verify", "episodes", len(check.episodes)) as meter:
        for episode in meter.over(check.episodes):
            for test in check.tests(episode):
                for fault in _faults(f"episode {episode}: ", test):
                    if fault not in faults[-4:]:  # An episode's controls and cameras may share one bad file.
                        faults.append(fault)
    if faults:
        raise UserError(fault_list(f"{checked} has {len(faults)} fault(s)", faults))
    print(f"{checked} is sound: {len(check.episodes)} episode(s).")
    return list(check.episodes)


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
        self.views = views or available_views(self.source)
        require_views(self.source, self.views)
        absent = [camera for camera in self.source.cameras if camera not in self.views]
        if absent and not views:
            warn(f"These cameras are declared but have no files: {', '.join(absent)}.")

    def whole(self) -> None:
        self.source.tasks()

    def tests(self, episode: int) -> Iterator[Callable[[], object]]:
        yield partial(self.controls, episode)
        for view in self.views:
            yield partial(self._decode, episode, view)

    def _decode(self, episode: int, view: str) -> None:
        length = self.source.lengths[episode]
        surplus = self.source.check(episode, view)
        if surplus:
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
        cache = Cache(root)
        self.cache = cache
        self.header = cache.header()
        self.settings = cache.settings()
        self.text = TextCache(cache)
        present = cache.episodes()
        self.records = EpisodeRecords(cache)
        self.without_lone_latents = set(lacking_lone_latents(cache, present))
        if not present and not self.header and not self.text.path.exists():
            raise UserError(f"{root} is not a cache: it has no latents, text_cache.npz or cache.json.")
        self.data = self._open_source(root, dataset_root)
        if episodes:
            self.episodes = episodes
        else:
            self.episodes = sorted({*self._expected_episodes(present), *present})
        self.controls = ConsistentActions(cache.controls, self.episodes)
        self.tasks: set[int] | None = None
        self.shape = self._usual_shape(present[:15])

    def _open_source(self, root: Path, dataset_root: Path | None) -> EpisodeDataModule | None:
        """Open the given data set, or else the one that the cache records, if that is still there."""
        if dataset_root is None:
            recorded = self.header.get("dataset_root")
            if not recorded:
                return None
            if has_latent_settings(self.header):
                require_same_columns(self.cache)
            if not Path(recorded).exists():
                warn(
                    f"Its data set, {recorded}, is not there, so changes to it go unseen. Name it with --dataset-root."
                )
                return None
            dataset_root = recorded
        data = EpisodeDataModule(dataset_root, action_keys=self.settings.get("action_keys") or None)
        data.time_stride = time_stride(self.settings)
        absent = set(self.settings.get("views", [])) - set(data.source.cameras)
        if absent:
            raise UserError(f"{root} was made from the camera {min(absent)}, which {data.path} does not have.")
        return data

    def _expected_episodes(self, present: list[int]) -> list[int]:
        if has_latent_settings(self.header):
            expected = self.cache.requested_episodes()
            if self.data is not None and takes_all_episodes(self.header):
                source = self.data.source
                expected += [n for n in source.lengths if source.is_downloaded(n, self.settings["views"])]
            return expected
        if not present:
            return []
        # A third-party cache does not list its expected episodes.
        if self.data is not None:
            return list(self.data.source.lengths)
        return list(range(present[0], present[-1]))

    def _usual_shape(self, episodes: list[int]) -> tuple[int, ...] | None:
        """Return the most common shape of one latent frame."""
        shapes = []
        for episode in episodes:
            with suppress(UserError):  # It is reported when this episode is checked.
                shapes.append(self.cache.latents(episode).shape[1:])
        if not shapes:
            return None
        return statistics.mode(shapes)

    def whole(self) -> None:
        fps = self.settings.get("fps")
        if self.data is not None and fps and not math.isclose(fps, self.data.source.fps, rel_tol=0.01):
            raise UserError(
                f"It has {fps:.4g} frames a second, and its data set has {self.data.source.fps:.4g}. "
                "Run `litloom cache` again."
            )
        if not self.text.path.exists():
            if has_text_settings(self.header):
                raise UserError(f"{self.text.path} is missing. Run `litloom cache --what text` again.")
            return
        self.text.read(())
        self.tasks = set(self.text.describe()["tasks"])
        if self.data is None:
            return
        fault = self.text.staleness(self.data.source.tasks())
        if fault:
            raise UserError(f"{fault} Run `litloom cache --what text`.")

    def tests(self, episode: int) -> Iterator[Callable[[], object]]:
        yield partial(self._episode, episode)

    def _episode(self, episode: int) -> None:
        cache = self.cache
        path = cache.latents_path(episode)
        if not path.exists():
            raise UserError(f"{path} is missing. {_AGAIN}")
        latents = cache.latents(episode)
        controls = self.controls(episode)
        record = cache.record(episode)
        self._check_latents(path, latents, record)
        self._check_single_frames(episode, record)
        if has_latent_settings(self.header) and not record:
            controls_path = cache.controls_path(episode)
            raise UserError(f"{controls_path} is missing, or was not written with these latents. {_AGAIN}")
        if self.tasks is not None:
            tasks = np.unique(controls.get("task_index", [])).tolist()
            unknown = set(tasks) - self.tasks
            if unknown:
                raise UserError(f"its task {min(unknown)} is not in {self.text.path}. Run `litloom cache --what text`.")

        if self.data is None:
            return
        if episode not in self.data.source.lengths:
            raise UserError(f"{self.data.path} does not list it. {_AGAIN}")
        if record:
            views = self.settings["views"]
            if not is_current(self.records, self.data, episode, views):
                raise UserError(
                    f"its source has changed, cannot be read, or was read wrongly by an earlier version. {_AGAIN}"
                )
            self.records.cut_as_cached(self.data.source, episode, views)
        if len(latents) != self.data.latent_count(episode):
            raise UserError(f"{path} has {len(latents)} latents, not {self.data.latent_count(episode)}. {_DELETE}")

    def _check_latents(self, path: Path, latents: np.ndarray, record: Mapping[str, Any]) -> None:
        checksum = 0
        for start in range(0, len(latents), 256):
            part = np.ascontiguousarray(latents[start : start + 256])
            checksum = zlib.crc32(part.data, checksum)
            if not np.isfinite(part).all():
                raise UserError(f"{path} has non-finite values. {_DELETE}")
        if record.get("shape"):
            shape = tuple(record["shape"])
        elif self.shape:
            shape = (len(latents), *self.shape)
        else:
            shape = latents.shape
        if latents.shape != shape:
            raise UserError(f"{path} has shape {list(latents.shape)}, not {list(shape)}. {_DELETE}")
        if checksum != record.get("crc32", checksum):
            raise UserError(f"{path} fails its checksum. {_DELETE}")

    def _check_single_frames(self, episode: int, record: Mapping[str, Any]) -> None:
        if episode in self.without_lone_latents:
            raise UserError(f"it has no single-frame latents, which a clip must begin with. {_AGAIN}")
        if not has_lone_latents(record):
            return
        path = self.cache.latents_path(episode, SINGLE_FRAME_FOLDER)
        if not path.exists():
            raise UserError(f"{path} is missing. {_AGAIN}")
        latents = self.cache.latents(episode, SINGLE_FRAME_FOLDER)
        if zlib.crc32(latents.data) != record["lone_crc32"]:
            raise UserError(f"{path} fails its checksum. {_DELETE}")
