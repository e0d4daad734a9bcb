"""Clips of a robot's states and actions, for `StateModel`."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch

from ...lit_models.core.errors import UserError
from ...lit_models.state import StateColumns
from ...lit_models.state.fitting import Trajectory
from ..clips import Span, Windows
from ..episode_lists import as_names, chosen_episodes
from ..held_out import share_for_test
from ..loader import Batch, SampleKey
from .episodes import (
    ARM_COLUMNS,
    ARM_EPISODES,
    StateEpisode,
    arm_episode,
    columns_of,
    downloaded_episodes,
    open_robot,
    read_episodes,
)
from .split import SHORTEST_SPAN, RowSplit, RowSplitDataModule

MOST_TRAINING_STEPS = 100
ROWS_FOR_FIT = 100_000
"""The linear model is fitted to evenly spaced training episodes with about this many rows."""


class StateClips:
    """A data set of `StateBatch`es of `steps` actions. A shorter span repeats its last row, under a mask."""

    def __init__(self, episodes: Mapping[int, StateEpisode], spans: Sequence[Span], steps: int) -> None:
        self.episodes = episodes
        longest = max((span.length for span in spans), default=SHORTEST_SPAN)
        self.windows = Windows(spans, min(1 + steps, longest))

    def __len__(self) -> int:
        return len(self.windows)

    def __getitem__(self, keys: Sequence[SampleKey]) -> Batch:
        states = []
        actions = []
        masks = []
        for key in keys:
            window = self.windows[key]
            episode = self.episodes[window.episode]
            rows = window.start + np.arange(self.windows.frames)
            recorded = rows.clip(max=window.stop - 1)
            states.append(episode.state[recorded])
            actions.append(episode.action[recorded[:-1]])
            masks.append(rows[1:] < window.stop)
        arrays = {"state": states, "action": actions, "mask": masks}
        return {key: torch.from_numpy(np.stack(clips)) for key, clips in arrays.items()}


class StateDataModule(RowSplitDataModule):
    """Clips of states and actions from a LeRobot data set. It reads no video, and keeps all the rows in memory.

    Args:
        path: A LeRobot data set. None uses a built-in arm with a gripper.
        state_keys: The columns to concatenate into the state. The default is `observation.state` or `state`, or else
            every `observation.state.*` or `state.*` column.
        action_keys: The columns to concatenate into the action. The default is `action`, or other columns of that name.
        episodes: The episodes to use, including the held-out ones, such as `0,3,10-19`. The default is all.
        horizon_seconds: The length of a clip. A training clip has at most 100 actions, which bounds an update's time.
        batch_size: Clips per batch on each device.
        val_fraction: The fraction of episodes to validate on, spread evenly over those that do not test.
        test_fraction: The fraction of episodes to hold out for `test`, from the end. The default is `val_fraction`.
        num_workers: Data loader worker processes per device.
    """

    pipeline = "state"

    def __init__(
        self,
        path: str | Path | None = None,
        state_keys: list[str] | str | None = None,
        action_keys: list[str] | str | None = None,
        episodes: list[int] | int | str | None = None,
        horizon_seconds: float = 2.0,
        batch_size: int = 32,
        val_fraction: float = 0.1,
        test_fraction: float | None = None,
        num_workers: int = 0,
    ) -> None:
        super().__init__(path, batch_size, val_fraction, num_workers)
        self.save_hyperparameters(logger=False)
        self.keep_plain_hyperparameters()
        share_for_test(val_fraction, test_fraction)
        if not 0 < horizon_seconds < math.inf:
            raise UserError(f"horizon_seconds is {horizon_seconds}; it must be above 0.")
        if path is None and (state_keys or action_keys):
            raise UserError("state_keys and action_keys choose a data set's columns. Give one as --data.path.")
        self.episodes = chosen_episodes(episodes)
        self.columns = StateColumns()
        self._episodes: dict[int, StateEpisode] = {}

    def load(self) -> list[StateClips]:
        if not self._episodes:
            self._read()
        self.split = RowSplit.of(self._episodes, self.fed_module(), self.val_fraction, self.options.test_fraction)

        assert self.columns.fps is not None
        steps = max(1, round(self.options.horizon_seconds * self.columns.fps))
        sets = [
            StateClips(self._episodes, self.split.spans.train, min(steps, MOST_TRAINING_STEPS)),
            StateClips(self._episodes, self.split.spans.val, steps),
        ]
        if self.split.has_test_part:
            sets.append(StateClips(self._episodes, self.split.spans.test, steps))
        return sets

    def _read(self) -> None:
        if self.path is None:
            self.columns = ARM_COLUMNS
            self._episodes = {episode: arm_episode(episode) for episode in self.episodes or range(ARM_EPISODES)}
            return
        source = open_robot(self.path, as_names(self.options.action_keys))
        self.columns = columns_of(source, as_names(self.options.state_keys))
        assert self.columns.state_keys is not None
        self._episodes = read_episodes(source, self.columns.state_keys, downloaded_episodes(source, self.episodes))

    def trajectories(self) -> list[Trajectory]:
        self.split_record()
        spans = self.split.spans.train
        step = math.ceil(sum(span.length for span in spans) / ROWS_FOR_FIT)
        trajectories = []
        for span in spans[::step]:
            episode = self._episodes[span.episode]
            state = torch.from_numpy(episode.state[span.start : span.stop])
            action = torch.from_numpy(episode.action[span.start : span.stop - 1])
            trajectories.append(Trajectory(state, action))
        return trajectories
