"""A fixed camera's episodes, from a LeRobot data set or the built-in table, and tracking the objects through them."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from ...lit_models.core.errors import UserError, warn
from ...lit_models.core.resampling import resized_frames
from ...lit_models.objects import ObjectData, Recording, Scene
from ..clips import Span, spread_evenly
from ..reward.labels import Labels, read_labels
from ..sources import Source
from ..sources.choosing import available_views, require_views
from ..state.episodes import StateEpisode, columns_of, downloaded_episodes, open_robot, read_episodes
from . import table

PIXELS = 96 * 128
"""A larger camera is shrunk to about this many pixels."""
EPISODES_FOR_SCENE = 200
ROWS_FOR_SCENE = 6000
"""The scene is fitted to the first pictures of that many episodes, and to the motion in about this many rows."""
ROWS_AT_ONCE = 12_000


@dataclass(frozen=True)
class Episodes:
    """The rows of all episodes, and a way to read their pictures.

    Attributes:
        description: What the numbers mean.
        rows: Each episode's states and actions.
        labels: Each episode's reward and success.
        frames: Yields an episode's pictures from one row up to another, at the camera's size.
    """

    description: ObjectData
    rows: Mapping[int, StateEpisode]
    labels: Mapping[int, Labels]
    frames: Callable[[int, int, int], Iterator[np.ndarray]]

    @classmethod
    def built_in(cls, chosen: Sequence[int] | None) -> Self:
        recorded = {episode: table.table_episode(episode) for episode in chosen or range(table.EPISODES)}
        return cls(
            ObjectData(["observation.state"], ["action"], table.FPS, table.VIEW, [table.SIDE, table.SIDE]),
            {episode: StateEpisode(own["state"], own["action"]) for episode, own in recorded.items()},
            {episode: {name: own[name] for name in ("reward", "success")} for episode, own in recorded.items()},
            _table_frames,
        )

    @classmethod
    def read(
        cls,
        path: Path,
        view: str | None,
        state_keys: Sequence[str],
        action_keys: Sequence[str],
        chosen: Sequence[int] | None,
    ) -> Self:
        source = open_robot(path, action_keys)
        columns = columns_of(source, state_keys)
        require_views(source, [view] if view else [])
        if view is None:
            view, *others = available_views(source)
            if others:
                raise UserError(f"{path} has several cameras. Choose with --data.view: {view}, {', '.join(others)}.")
        numbers = downloaded_episodes(source, chosen)
        if chosen is None:
            numbers = [episode for episode in numbers if source.has(episode, view)]
        assert columns.state_keys is not None
        rows = read_episodes(source, columns.state_keys, numbers)
        size = list(source.frame_size(min(rows), view))
        description = ObjectData(columns.state_keys, columns.action_keys, columns.fps, view, size)
        try:
            labels = read_labels(source, list(rows))
        except UserError as error:
            warn(f"No reward or success is learnt. {error}")
            labels = {episode: {} for episode in rows}
        return cls(description, rows, labels, partial(_camera_frames, source, view))

    def recording(self, span: Span, size: Sequence[int]) -> Recording:
        frames = self.frames(span.episode, span.start, span.stop)
        video = []
        while some := list(islice(frames, 16)):
            video.append(resized_frames(np.stack(some), size))
        return Recording(torch.cat(video), torch.from_numpy(self.rows[span.episode].state[span.start : span.stop]))

    def find_scene(self, spans: Sequence[Span]) -> Scene:
        """Fit the scene to a few whole training episodes, and to the first two pictures of many more."""
        assert self.description.camera_size is not None
        height, width = self.description.camera_size
        scale = min(1, math.sqrt(PIXELS / (height * width)))
        size = round(scale * height), round(scale * width)
        chosen = spread_evenly(spans, EPISODES_FOR_SCENE)
        step = math.ceil(sum(span.length for span in chosen) / ROWS_FOR_SCENE)
        recordings = []
        for number, span in enumerate(chosen):
            length = ROWS_FOR_SCENE if number % step == 0 else 2
            recordings.append(self.recording(span._replace(stop=min(span.stop, span.start + length)), size))
        return Scene.fit(recordings)

    def tracked(self, spans: Sequence[Span], scene: Scene, picture_step: int) -> list["TrackedEpisode"]:
        """Track the objects through these spans, and keep every `picture_step`-th picture."""
        tracked = []
        for group in _groups(spans):
            recordings = [self.recording(span, scene.size) for span in group]
            for span, recording, poses in zip(group, recordings, scene.track(recordings), strict=True):
                steps = slice(span.start, span.stop - 1)
                action = torch.from_numpy(self.rows[span.episode].action[steps])
                labels = {name: torch.from_numpy(values[steps]) for name, values in self.labels[span.episode].items()}
                pictures = recording.video[::picture_step].clone()
                tracked.append(TrackedEpisode(recording.state, action, poses, labels, pictures))
        return tracked


class TrackedEpisode(NamedTuple):
    """States [T+1,S], actions [T,A], poses [T+1,K,3], labels [T] by name, and evenly spaced pictures."""

    state: Tensor
    action: Tensor
    poses: Tensor
    labels: dict[str, Tensor]
    pictures: Tensor


def _camera_frames(source: Source, view: str, episode: int, start: int, stop: int) -> Iterator[np.ndarray]:
    return source.frames(episode, view, start, stop)


def _table_frames(episode: int, start: int, stop: int) -> Iterator[np.ndarray]:
    return iter(table.table_episode(episode)["video"][start:stop])


def _groups(spans: Sequence[Span]) -> Iterator[list[Span]]:
    """Yield runs of spans whose pictures fit in memory together."""
    group: list[Span] = []
    for span in spans:
        if group and span.length + sum(other.length for other in group) > ROWS_AT_ONCE:
            yield group
            group = []
        group.append(span)
    if group:
        yield group
