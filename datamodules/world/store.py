"""Episodes of latents with one row of controls per latent, and reading them from a cache."""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from ...lit_models.core.errors import UserError, warn
from ...lit_models.encoding import clean_text
from ...lit_models.world.data.origin import DataMetadata
from ...lit_models.world.data.prompts import RECORDED_TASKS
from ...lit_models.world.geometry.cameras import ACTION_LABELS, labels_from_poses
from ...lit_models.world.inference.actions import align
from ..encoding.cache import SINGLE_FRAME_FOLDER, Cache
from ..encoding.records import EpisodeRecords
from ..encoding.staleness import reachable_source, require_current
from ..encoding.text_cache import TextCache
from ..episode_lists import format_episodes
from ..formats.video_files import thread_map
from ..sources import Source

Episode = dict[str, np.ndarray]
"""A `WorldBatch` of one whole episode without the batch axis, and with poses in float64."""

OPEN_EPISODES = 16_384
"""How many episodes stay mapped, each with up to two files. Linux allows a process about 65,000 maps."""
HEADERS_PER_TASK = 256
"""How many files' headers a thread reads at a time."""


class LatentStore:
    """Opens episodes on demand.

    Attributes:
        origin: Where the latents are and how they were made, as a checkpoint keeps it.
        episodes: Their numbers, ascending.
    """

    origin: DataMetadata
    episodes: list[int]

    def __init__(self, frame_stride: int = 1) -> None:
        self.frame_stride = frame_stride
        self._first_opened: tuple[int, dict[str, list[int]]] | None = None
        self.text: dict[int | None, np.ndarray] = {}
        """Each loaded task's unpadded embedding [n,D], and the empty prompt's under None."""
        self.text_shape = (0, 0)

    def load_text(self, episodes: Iterable[int], every_task: bool = False) -> None:
        """Read the embeddings of these episodes' tasks, or of every task, if there are any."""

    def task_texts(self, episodes: Iterable[int]) -> list[str] | None:
        """Return a few of these episodes' tasks for `DataMetadata.tasks`, or None if their texts are not known."""
        return None

    def tokens(self, task: int, episode: int) -> np.ndarray:
        if task not in self.text:
            raise UserError(
                f"Episode {episode} has task {task}, which {self.origin.cache}/text_cache.npz lacks. "
                "Run `litloom cache --what text` again."
            )
        return self.text[task]

    def __getstate__(self) -> dict[str, Any]:
        """Drop the memory maps, so that a spawned worker maps the files again instead of receiving copies."""
        state = dict(vars(self))
        state.pop("_open_episode", None)
        return state

    @cached_property
    def _open_episode(self) -> Callable[[int, int], Episode]:
        return lru_cache(OPEN_EPISODES)(self._load_episode)

    def read(self, episode: int) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """The latents, and the controls for each video frame."""
        raise NotImplementedError

    def lone_latent(self, episode: int, number: int) -> np.ndarray | None:
        """Return the single-frame encoding of this causal latent's last frame, or None if it is not cached."""
        return None

    def require_current(self, chosen: Collection[int] | None) -> None:
        """Refuse latents that differ from their source. If that is out of reach, warn of what they lack."""

    def fingerprints(self, episodes: Sequence[int]) -> dict[int, list[str]]:
        """Return the hashes that recognise each episode in a stored split."""
        raise NotImplementedError

    def scene(self, episode: int) -> str | None:
        """Return the episode's `Source.scene`."""
        return None

    def frames(self, episode: int) -> int:
        """Return the number of video frames that the episode's latents cover."""
        return self.origin.pictures(len(self.read(episode)[0]))

    def check(self, episode: int) -> None:
        """Open an episode, which raises `UserError` if it is damaged or unlike the others."""
        self.from_frame(episode, 0)

    def __getitem__(self, episode: int) -> Episode:
        return self.from_frame(episode, 0)

    def from_frame(self, episode: int, offset: int) -> Episode:
        """Return the episode as if it began at video frame `offset`.

        A causal VAE would encode the shifted video differently, so then only the latent count and the controls are
        valid.
        """
        return self._open_episode(episode, offset)

    def _load_episode(self, episode: int, offset: int) -> Episode:
        latents, controls = self.read(episode)
        first_latent = math.ceil(offset / self.origin.time_stride)
        latents = latents[first_latent :: self.frame_stride]
        controls = {key: values[offset:] for key, values in controls.items()}
        rows = align(controls, len(latents), self.origin.rows_per_latent)

        # A stored label describes the step to the next frame, so it is no use with a frame stride.
        has_usable_actions = "action" in rows and (rows["action"].ndim > 1 or self.frame_stride == 1)
        if "w2c" in rows and not has_usable_actions:
            rows["action"] = labels_from_poses(rows["w2c"])
            rows["action_mask"] = np.arange(len(latents)) > 0
        if "action" in rows and rows["action"].ndim == 1:
            self._require_labels(episode, rows["action"])
        if "intrinsic" in rows:
            if not (self.origin.width and self.origin.height):
                raise UserError(f"{self.origin.cache} has intrinsics, but no cache.json with the pictures' size.")
            rows["intrinsic"] = rows["intrinsic"] / [[self.origin.width], [self.origin.height], [1]]
        rows = {"video": latents, **rows}
        self.require_alike(episode, {key: list(values.shape[1:]) for key, values in rows.items()})
        return rows

    def _require_labels(self, episode: int, labels: np.ndarray) -> None:
        if not 0 <= labels.min() <= labels.max() < ACTION_LABELS:
            raise UserError(
                f"{self.origin.cache}: episode {episode} has an action label outside 0 to {ACTION_LABELS - 1}. "
                "A label is 9·move + turn. Store other actions as vectors."
            )

    def require_alike(self, episode: int, shapes: dict[str, list[int]]) -> None:
        """Refuse an episode whose rows differ in shape from those of the first that was opened."""
        if self._first_opened is None:
            self._first_opened = (episode, shapes)
        first_episode, first_shapes = self._first_opened
        for key in sorted(shapes.keys() | first_shapes.keys()):
            shape = shapes.get(key, "missing")
            first_shape = first_shapes.get(key, "missing")
            if shape == first_shape:
                continue
            name = "latents" if key == "video" else key
            raise UserError(
                f"{self.origin.cache}: the shape of {name} is {shape} in episode {episode} and "
                f"{first_shape} in episode {first_episode}. Cache episodes of one kind."
            )

    def lengths(self, episodes: Sequence[int]) -> dict[int, int]:
        """Return each episode's number of latents.

        Raise `UserError` for faults that show without reading the values.
        """
        return {episode: len(self[episode]["video"]) for episode in episodes}


class CachedLatents(LatentStore):
    """The latents in a folder of `litloom cache`."""

    def __init__(self, root: Path, frame_stride: int = 1) -> None:
        super().__init__(frame_stride)
        self.cache = Cache(root)
        self.text_cache = TextCache(self.cache)
        if not root.exists():
            raise UserError(f"{root} does not exist. Give a folder of `litloom cache` as --data.path or --cache.")
        self.episodes = self.cache.episodes()
        if not self.episodes:
            raise UserError(
                f"{root} is not a latent cache: it has no latents/episode_XXXXXX.npy. "
                "Make one with `litloom cache --what latents`."
            )
        self.origin = replace(self.cache.origin(), frame_stride=frame_stride)
        if frame_stride > 1 and self.origin.causal:
            raise UserError(f"frame_stride needs a cache in frames mode: the latents of {root} depend on one another.")
        if self.origin.time_stride > 1:
            self._with_lone = set(self.cache.episodes(SINGLE_FRAME_FOLDER))
        else:
            self._with_lone = set()
        self.records = EpisodeRecords(self.cache)

    def __getstate__(self) -> dict[str, Any]:
        """A worker reads only clips."""
        state = super().__getstate__()
        state["records"] = EpisodeRecords(self.cache)
        state.pop("_open_lone_latents", None)
        state.pop("source", None)
        return state

    @cached_property
    def source(self) -> Source | None:
        """The data set that the cache was made from, if it is in reach."""
        return reachable_source(self.cache.settings())

    def require_current(self, chosen: Collection[int] | None) -> None:
        require_current(self.records, self.source, chosen)
        root = self.cache.root
        cached = set(self.episodes)
        holes: set[int] = set()
        if chosen is None:
            holes = set(self.cache.requested_episodes()) - cached
        if holes:
            warn(
                f"{root} lacks {len(holes)} episode(s) that it was asked for ({format_episodes(holes)[:80]}), whose "
                "files are out of reach. Run `litloom cache` where they are."
            )
        used = cached.intersection(chosen) if chosen else cached
        missing = used - self._with_lone
        if self.origin.time_stride > 1 and missing:
            warn(
                f"{root} has no {SINGLE_FRAME_FOLDER} for {len(missing)} episode(s), so their clips begin with a "
                "latent of several frames, and rollouts with one of a single picture. To add them, run `litloom cache` "
                "where the data set and the VAE are."
            )

    def fingerprints(self, episodes: Sequence[int]) -> dict[int, list[str]]:
        return self.records.fingerprints(episodes)

    def scene(self, episode: int) -> str | None:
        return self.records[episode].get("scene")

    def lone_latent(self, episode: int, number: int) -> np.ndarray | None:
        if episode not in self._with_lone:
            return None
        return self._open_lone_latents(episode)[number]

    @cached_property
    def _open_lone_latents(self) -> Callable[[int], np.ndarray]:
        return lru_cache(OPEN_EPISODES)(self._load_lone_latents)

    def _load_lone_latents(self, episode: int) -> np.ndarray:
        latents = self.cache.latents(episode, SINGLE_FRAME_FOLDER)
        if latents.shape != self[episode]["video"].shape:
            path = self.cache.latents_path(episode, SINGLE_FRAME_FOLDER)
            raise UserError(f"{path} does not fit the episode's latents. Delete it and run `litloom cache` again.")
        return latents

    def lengths(self, episodes: Sequence[int]) -> dict[int, int]:
        """Read only the file headers, in threads, since on a network disk the time is mostly I/O latency."""
        latent_shape = self[episodes[0]]["video"].shape[1:]
        with_controls = set(self.cache.episodes_with_controls())
        first_has_controls = episodes[0] in with_controls
        groups = [episodes[start : start + HEADERS_PER_TASK] for start in range(0, len(episodes), HEADERS_PER_TASK)]
        shapes = chain.from_iterable(thread_map(self._read_shapes, groups))
        lengths = {}
        for episode, shape in zip(episodes, shapes, strict=True):
            has_controls = episode in with_controls
            if shape[1:] != latent_shape or has_controls != first_has_controls:
                self.check(episode)
            lengths[episode] = math.ceil(shape[0] / self.frame_stride)
        return lengths

    def _read_shapes(self, episodes: Sequence[int]) -> list[tuple[int, ...]]:
        return [self.cache.shape(episode) for episode in episodes]

    def _tasks_of(self, episode: int) -> list[int]:
        rows = self[episode]
        if "task_index" not in rows:
            return []
        return np.unique(rows["task_index"]).tolist()

    def load_text(self, episodes: Iterable[int], every_task: bool = False) -> None:
        text = self.text_cache
        if not text.path.exists():
            return
        episode_of_task = {}
        for episode in episodes:
            for task in self._tasks_of(episode):
                episode_of_task[task] = episode
        if not episode_of_task:
            warn(f"{text.path} is not used, since no controls say which task a frame has. `litloom cache` adds them.")
            return
        description = text.describe()
        tasks = description["tasks"] if every_task else episode_of_task
        self.text = text.read(set(tasks))
        for task, episode in sorted(episode_of_task.items()):
            self.tokens(task, episode)  # This raises for a task that the cache lacks.
        self.text_shape = (description["length"], description["width"])
        self.origin = replace(self.origin, text=self.cache.header().get("text", {}))

    def task_texts(self, episodes: Iterable[int]) -> list[str] | None:
        if not self.text:
            return None
        texts = self.text_cache.texts()
        if not texts:
            return None
        used: set[int] = set()
        for episode in episodes:
            used.update(self._tasks_of(episode))
        cleaned = {clean_text(texts[task]) for task in used if task in texts}
        return sorted(cleaned)[:RECORDED_TASKS]

    def read(self, episode: int) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        latents = self.cache.latents(episode)
        controls = self.cache.controls(episode)
        vae = self.origin.vae or {}
        if not controls and vae.get("fingerprint"):
            raise UserError(f"{self.cache.controls_path(episode)} is missing. Run `litloom cache` again.")
        for key, rows in controls.items():
            if 1 + (len(rows) - 1) // self.origin.time_stride != len(latents):
                raise UserError(
                    f"{self.cache.controls_path(episode)} has {len(rows)} rows of {key}, which do not fit the "
                    f"{len(latents)} latents of episode {episode}. Delete both files and run `litloom cache` again."
                )
        return latents, controls
