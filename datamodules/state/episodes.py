"""Whole episodes of states and actions, from a LeRobot data set or from a built-in arm."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...lit_models.core.errors import UserError, warn
from ...lit_models.state import StateColumns
from ..episode_lists import format_episodes
from ..fingerprints import control_fingerprints, short_hash
from ..sources import LeRobotSet, is_lerobot
from ..sources.choosing import choose_episodes

MOST_NUMBERS = 256
"""The limit on the numbers in a state, and on those in an action."""
ARM_COLUMNS = StateColumns(["observation.state"], ["action"], fps=10.0)
ARM_EPISODES = 20
ARM_ROWS = 84
ARM_FOLLOWING = 0.3
"""The share of the way to its target that a joint of the built-in arm goes in one row."""
ARM_SPEED_LIMIT = 0.12
OBJECT_WIDTH = 0.5


class StateEpisode(NamedTuple):
    """States [N,S] and actions [N,A], in float32. Row t's action is taken in row t's state."""

    state: np.ndarray
    action: np.ndarray

    def fingerprints(self) -> list[str]:
        whole = short_hash(self.state.tobytes() + self.action.tobytes())
        return [whole, *control_fingerprints({"action": self.action})]


def arm_episode(episode: int) -> StateEpisode:
    """Two joints and a gripper follow their targets. Where the first joint is above 0, the gripper meets an object."""
    rng = np.random.default_rng(episode)
    phases = rng.uniform(0.08, 0.25, 3) * np.arange(ARM_ROWS)[:, None] + rng.uniform(0, 7, 3)
    action = np.sin(phases)
    action[:, 2] = action[:, 2] > 0
    state = np.empty_like(action)
    state[0] = action[0, 0], action[0, 1], 1
    for row in range(ARM_ROWS - 1):
        change = ARM_FOLLOWING * (action[row] - state[row])
        state[row + 1] = state[row] + change.clip(-ARM_SPEED_LIMIT, ARM_SPEED_LIMIT)
        if state[row, 0] > 0 and state[row, 2] >= OBJECT_WIDTH:
            state[row + 1, 2] = max(state[row + 1, 2], OBJECT_WIDTH)
    return StateEpisode(state.astype(np.float32), action.astype(np.float32))


def open_robot(path: Path, action_keys: Sequence[str]) -> LeRobotSet:
    if not is_lerobot(path):
        raise UserError(f"{path} is no LeRobot data set, since it has no meta/info.json. Only one of those has states.")
    return LeRobotSet(path, action_keys)


def columns_of(source: LeRobotSet, state_keys: Sequence[str]) -> StateColumns:
    """Return the named or the default columns, and refuse a data set that has no state or no actions."""
    columns = StateColumns(source.state_keys(state_keys), source.action_keys, source.fps)
    for kind, keys in (("state", columns.state_keys), ("action", columns.action_keys)):
        if not keys:
            raise UserError(
                f"{source.root} has no column that is named like the {kind}. "
                f"Choose with --data.{kind}_keys from: {', '.join(source.numeric_columns)}."
            )
    return columns


def downloaded_episodes(source: LeRobotSet, chosen: Sequence[int] | None) -> list[int]:
    """Return the chosen episodes, or else all whose rows are downloaded."""
    episodes = choose_episodes(source, chosen, "--data.episodes")
    if chosen is not None:
        return episodes
    present = [episode for episode in episodes if source.is_downloaded(episode, views=[])]
    missing = set(episodes) - set(present)
    if missing:
        warn(f"Left out {len(missing)} episode(s) whose rows are not downloaded ({format_episodes(missing)[:80]}).")
    return present


def read_episodes(source: LeRobotSet, state_keys: Sequence[str], episodes: Sequence[int]) -> dict[int, StateEpisode]:
    """Read the episodes that have a step to predict. All must have the same widths."""
    too_short = {episode for episode in episodes if source.lengths[episode] < 2}
    if too_short:
        warn(f"Left out {len(too_short)} episode(s) of less than two rows ({format_episodes(too_short)[:80]}).")
    read = {}
    first_with_widths: dict[tuple[int, int], int] = {}
    for episode in sorted(set(episodes) - too_short):
        state = source.numbers(episode, state_keys).astype(np.float32)
        action = source.numbers(episode, source.action_keys).astype(np.float32)
        for kind, values in (("state", state), ("action", action)):
            if not 0 < values.shape[1] <= MOST_NUMBERS:
                raise UserError(
                    f"The {kind} of {source.root} has {values.shape[1]} numbers, and a state model takes 1 to "
                    f"{MOST_NUMBERS}. Choose the columns of the robot's joints."
                )
        read[episode] = StateEpisode(state, action)
        first_with_widths.setdefault((state.shape[1], action.shape[1]), episode)
    if not read:
        raise UserError(f"{source.root} has no downloaded episode of two or more rows among those chosen.")
    if len(first_with_widths) > 1:
        found = "; ".join(f"{s} and {a} in episode {episode}" for (s, a), episode in first_with_widths.items())
        raise UserError(f"The states and actions of {source.root} differ in width: {found}. Use episodes of one kind.")
    return read
