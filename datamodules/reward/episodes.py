"""Labelled episodes, from a LeRobot data set or the built-in table."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from ...lit_models.core.errors import UserError
from ..objects import table
from ..sources import is_lerobot
from ..sources.choosing import available_views, require_views
from ..state.episodes import StateEpisode, downloaded_episodes, open_robot
from .labels import Labels, read_labels

MOST_CAMERAS = 8


@dataclass(frozen=True)
class LabelledEpisodes:
    """The labels of all episodes, and a way to read their pictures.

    Attributes:
        views: The cameras.
        rows: Each episode's actions, by which a split knows it. They have no state.
        labels: Each episode's reward and success.
        frames: Yields the pictures of an episode and a camera, from one row up to another.
    """

    views: list[str]
    rows: Mapping[int, StateEpisode]
    labels: Mapping[int, Labels]
    frames: Callable[[int, str, int, int], Iterator[np.ndarray]]

    @classmethod
    def built_in(cls, chosen: Sequence[int] | None) -> Self:
        recorded = {episode: table.table_episode(episode) for episode in chosen or range(table.EPISODES)}
        return cls(
            [table.VIEW],
            {episode: _without_state(own["action"]) for episode, own in recorded.items()},
            {episode: {name: own[name] for name in ("reward", "success")} for episode, own in recorded.items()},
            _table_frames,
        )

    @classmethod
    def read(cls, path: Path, views: Sequence[str], action_keys: Sequence[str], chosen: Sequence[int] | None) -> Self:
        if not is_lerobot(path):
            raise UserError(f"{path} is no LeRobot data set, since it has no meta/info.json. Only those have labels.")
        source = open_robot(path, action_keys)
        if not source.action_keys:
            columns = ", ".join(source.numeric_columns)
            raise UserError(f"{path} has no column named like the action. Choose with --data.action_keys: {columns}.")
        require_views(source, views)
        views = list(views or available_views(source))
        if len(views) > MOST_CAMERAS:
            raise UserError(f"There are {len(views)} cameras. Choose at most {MOST_CAMERAS} with --data.views.")
        numbers = [episode for episode in downloaded_episodes(source, chosen) if source.lengths[episode] > 1]
        if chosen is None:
            numbers = [episode for episode in numbers if all(source.has(episode, view) for view in views)]
        if not numbers:
            raise UserError(f"{path} has no downloaded episode of two or more rows with {', '.join(views)}.")
        rows = {episode: _without_state(source.numbers(episode, source.action_keys)) for episode in numbers}
        return cls(views, rows, read_labels(source, numbers), source.frames)


def _without_state(actions: np.ndarray) -> StateEpisode:
    return StateEpisode(np.zeros((len(actions), 0), np.float32), actions.astype(np.float32))


def _table_frames(episode: int, view: str, start: int, stop: int) -> Iterator[np.ndarray]:
    return iter(table.table_episode(episode)["video"][start:stop])
