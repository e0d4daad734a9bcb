"""The data module that streams whole episodes, a few frames at a time, to fill a cache."""

import statistics
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property
from itertools import chain, pairwise
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from lightning.pytorch import LightningDataModule

from ...lit_models.core.errors import UserError, require_at_least, require_choice
from ...lit_models.encoding.layouts import LAYOUTS, CameraLayout, LayoutName
from ..base import without_trainer
from ..episode_lists import as_names, parse_episodes
from ..formats.decord_files import decord_reader
from ..formats.video_files import thread_map
from ..loader import Batch
from ..sources import Source, built_in, open_source, source_path
from ..sources.choosing import choose_episodes, resolve_views
from .records import episode_record

ROOM_EPISODES = 64
MAX_SIDE = 8192
ACTION_FORMAT_SAMPLE_SIZE = 5
"""The expected action format is the most common among this many episodes, so an odd first one is itself reported."""


def _action_kind(controls: Mapping[str, np.ndarray]) -> str:
    if "action" not in controls:
        return "no actions"
    if controls["action"].ndim == 1:
        return "action labels"
    return f"actions of width {controls['action'].shape[1]}"


class ConsistentActions:
    """Reads an episode's controls, and raises `UserError` if its action format differs from the other episodes'."""

    def __init__(self, read: Callable[[int], dict[str, np.ndarray]], episodes: Iterable[int]) -> None:
        self.read = read
        self.kinds: dict[int, str] = {}
        for episode in episodes:
            with suppress(UserError):  # The error is reported when this episode is processed.
                controls = read(episode)
                if controls:
                    self.kinds[episode] = _action_kind(controls)
            if len(self.kinds) == ACTION_FORMAT_SAMPLE_SIZE:
                break

    def __call__(self, episode: int) -> dict[str, np.ndarray]:
        controls = self.read(episode)
        if not controls or not self.kinds:
            return controls
        kind = _action_kind(controls)
        usual = statistics.mode(self.kinds.values())
        if kind != usual:
            others = [number for number, other_kind in self.kinds.items() if other_kind == usual]
            raise UserError(f"it has {kind}, and episode {others[0]} has {usual}. Give all episodes one kind.")
        return controls


class EpisodeDataModule(LightningDataModule):
    """Streams episodes to `LatentEncoder` in bounded memory, decoding ahead while it encodes.

    A batch holds `frames` [N,3,H,W] in [-1,1], their `episode`, the index `start` of the first frame, and the `mode`.
    Its `separate_views` counts the pictures that lie side by side in a frame, each to be encoded alone. An episode's
    last batch also has its `controls` and a record of its `source`. An unreadable episode ends with an empty batch
    whose `fault` is the error message. For a `TextEncoder`, batches hold the task descriptions as `texts`.

    Args:
        path: A LeRobot data set, a video file, a folder of videos or of posed scenes, or a manifest. None uses the
            built-in synthetic room.
        views: One to four cameras. The default is the standard head and wrist cameras if the data has them, or else the
            only camera that has files.
        episodes: The episodes to encode, as a list or a string such as `0,3,10-19`. The default is all.
        height: The height that frames are resized to before encoding.
        width: The width that frames are resized to before encoding.
        mode: `frames` encodes each frame independently. `clip` encodes causally: with a time stride of f, 1+f·k frames
            give 1+k latents.
        batch_size: Frames encoded at once.
        action_keys: The columns to concatenate into the action. The default is `action`, or other columns of that name.
        shard: This job's index. It encodes `episodes[shard::num_shards]` of the sorted episodes.
        num_shards: How many jobs share the work.
        cut_to_shortest: Drop the last rows of an episode whose video ends early, instead of refusing it.
        decoder: The video decoding library. `decord` needs the extra of that name, and cannot read AV1.
        rooms: Without a `path`, render each episode in a different synthetic room.
        layout: With several cameras, `composite` tiles them into one picture of `height` × `width`. `separate` encodes
            each alone at that size, and concatenates their latents along the channels.
    """

    def __init__(
        self,
        path: str | Path | None = None,
        views: list[str] | str | None = None,
        episodes: list[int] | str | None = None,
        height: int = 160,
        width: int = 320,
        mode: Literal["frames", "clip"] = "frames",
        batch_size: int = 16,
        action_keys: list[str] | str | None = None,
        shard: int = 0,
        num_shards: int = 1,
        cut_to_shortest: bool = False,
        decoder: Literal["pyav", "decord"] = "pyav",
        rooms: bool = False,
        layout: LayoutName = "composite",
    ) -> None:
        super().__init__()
        if rooms and path is not None:
            raise UserError("--rooms is built-in data. Leave it out, or leave out --dataset-root.")
        require_at_least(1, height=height, width=width, batch_size=batch_size, num_shards=num_shards)
        require_choice("mode", mode, ("frames", "clip"))
        require_choice("layout", layout, LAYOUTS)
        require_choice("decoder", decoder, ("pyav", "decord"))
        if max(height, width) > MAX_SIDE:
            raise UserError(f"{height}×{width} is too large: height and width are limited to {MAX_SIDE}.")
        if not 0 <= shard < num_shards:
            raise UserError(
                f"--shard {shard} is out of range: with --num-shards {num_shards} use 0 to {num_shards - 1}."
            )
        self.path = None if path is None else source_path(path)
        self.height = height
        self.width = width
        self.mode = mode
        self.batch_size = batch_size
        self._views = as_names(views)
        self._action_keys = as_names(action_keys)
        self._episodes: list[int] | None
        if isinstance(episodes, str):
            self._episodes = parse_episodes(episodes)
        else:
            self._episodes = episodes
        self.shard = shard
        self.num_shards = num_shards
        self.cut_to_shortest = cut_to_shortest
        self.decoder = decoder
        self.rooms = rooms
        self.layout = layout
        self.time_stride = 1
        """Video frames per latent after the first. `CacheWriter` sets it from the encoder."""
        self.pending: list[int] | None = None
        """The episodes that still need encoding. `CacheWriter` sets it from the cache."""
        self.texts: list[str] | None = None
        """This rank's texts, to yield instead of episodes. `CacheWriter` sets it for a `TextEncoder`."""

    def __getstate__(self) -> dict[str, Any]:
        return without_trainer(self)

    @cached_property
    def source(self) -> Source:
        if self.path is None:
            episodes = ROOM_EPISODES
            if self._episodes:
                episodes = max(self._episodes) + 1
            return built_in(self.rooms, episodes, self.height, self.width)
        source = open_source(self.path, self._action_keys)
        if self.decoder == "decord":
            source.read_video = decord_reader()
        if self.cut_to_shortest:
            self._cut_episodes(source)
        return source

    def _cut_episodes(self, source: Source) -> None:
        views = resolve_views(source, self._views, "--views")
        requested = choose_episodes(source, self._episodes, "--episodes")

        def cut(episode: int) -> None:
            with suppress(UserError):  # The error is reported when this episode is processed.
                source.cut_to_shortest(episode, views)

        list(thread_map(cut, requested[self.shard :: self.num_shards]))

    @cached_property
    def views(self) -> list[str]:
        return resolve_views(self.source, self._views, "--views")

    @property
    def cameras(self) -> CameraLayout:
        return CameraLayout(len(self.views), self.layout)

    def camera_sizes(self, episodes: Iterable[int]) -> list[list[int]] | None:
        """Return each camera's own height and width in the first of these episodes that can be read, if any can."""
        for episode in episodes:
            if self.source.lengths[episode] and self.source.is_downloaded(episode, self.views):
                with suppress(UserError):  # The error is reported when this episode is processed.
                    return [list(self.source.frame_size(episode, view)) for view in self.views]
        return None

    @cached_property
    def requested(self) -> list[int]:
        """The episodes of all shards."""
        return choose_episodes(self.source, self._episodes, "--episodes")

    @property
    def takes_all(self) -> bool:
        """Whether all episodes were asked for, however many the data set has."""
        return self._episodes is None

    @property
    def episodes(self) -> list[int]:
        """This shard's episodes."""
        return self.requested[self.shard :: self.num_shards]

    def settings(self) -> dict[str, Any]:
        """Return the data settings that affect the cached values."""
        settings = {
            "mode": self.mode,
            "height": self.height,
            "width": self.width,
            "views": self.views,
            **self.source.settings(),
        }
        if self.cameras.separate_views > 1:
            settings["layout"] = self.layout
        return settings

    @cached_property
    def controls(self) -> ConsistentActions:
        return ConsistentActions(self.source.controls, self.requested)

    def used_frames(self, episode: int) -> int:
        """Return how many frames are encoded. `clip` mode drops trailing frames that do not fill a latent."""
        length = self.source.lengths[episode]
        if not length:
            return 0
        return length - (length - 1) % self.time_stride

    def latent_count(self, episode: int) -> int:
        return 1 + (self.source.lengths[episode] - 1) // self.time_stride

    def share(self, rank: int, world_size: int) -> list[int]:
        """Return a rank's episodes. They are assigned round-robin, longest first, so the ranks finish together."""
        pending = self.episodes if self.pending is None else self.pending
        longest_first = sorted(pending, key=lambda episode: self.source.lengths[episode], reverse=True)
        return sorted(longest_first[rank::world_size])

    def predict_dataloader(self) -> Iterator[Batch]:
        if self.texts is not None:
            return self._text_batches(self.texts)
        if self.trainer is None:
            episodes = self.share(rank=0, world_size=1)
        else:
            episodes = self.share(self.trainer.global_rank, self.trainer.world_size)
        batches = chain.from_iterable(self._batches(episode, self.views) for episode in episodes)
        return _prefetched(batches)

    def _text_batches(self, texts: list[str]) -> Iterator[Batch]:
        for start in range(0, len(texts), self.batch_size):
            yield {"texts": texts[start : start + self.batch_size]}

    def transfer_batch_to_device(self, batch: Batch, device: torch.device, dataloader_idx: int) -> Batch:
        if "frames" not in batch:
            return batch
        return batch | {"frames": batch["frames"].to(device)}

    def _batches(self, episode: int, views: Sequence[str]) -> Iterator[Batch]:
        source = self.source
        length = self.used_frames(episode)
        batch_frames = max(1, self.batch_size // self.time_stride) * self.time_stride
        first_batch_frames = batch_frames
        if self.mode == "clip":  # A causal VAE encodes the first frame alone.
            first_batch_frames += 1
        starts = [0, *range(first_batch_frames, length, batch_frames)]
        counts = [stop - start for start, stop in pairwise([*starts, length])]
        try:
            surplus = max(source.check(episode, view) for view in views)
            controls = self.controls(episode)
            record = episode_record(source, episode, views, controls)
            readers = [source.frames(episode, view, 0, length) for view in views]
            pieces = self.cameras.read_pieces(readers, counts, self.height, self.width)
            for start, frames in zip(starts, pieces, strict=True):
                batch = {"episode": episode, "mode": self.mode, "start": start, "frames": frames}
                batch["separate_views"] = self.cameras.separate_views
                if start == starts[-1]:
                    batch.update(controls=controls, source=record, surplus=surplus)
                yield batch
        except UserError as error:
            yield {"episode": episode, "mode": self.mode, "start": 0, "frames": torch.empty(0), "fault": str(error)}


def _prefetched(batches: Iterator[Batch], depth: int = 2) -> Iterator[Batch]:
    """Run the iterator in a thread, a few batches ahead. Decoding and encoding both release the GIL."""
    with ThreadPoolExecutor(1) as thread:
        queue = deque(thread.submit(next, batches, None) for _ in range(depth))
        while True:
            batch = queue.popleft().result()
            if batch is None:
                return
            queue.append(thread.submit(next, batches, None))
            yield batch
