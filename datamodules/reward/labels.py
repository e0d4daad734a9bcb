"""Reading reward and success from a LeRobot data set, and leaving out what cannot teach a judge."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from ...lit_models.core.errors import UserError
from ...lit_models.reward.batch import UNKNOWN
from ..sources import LeRobotSet

REWARD_COLUMNS = ("next.reward", "reward")
SUCCESS_COLUMNS = ("next.success", "success", "is_success")
ENDING = 0.1
"""An episode that is labelled a success as a whole is taken to show it in this last share of its rows, and not in as
many first ones."""

Labels = dict[str, np.ndarray]


def read_labels(source: LeRobotSet, episodes: Sequence[int]) -> dict[int, Labels]:
    """Return each episode's "reward" and "success" [N], one for each row's action, as far as the data set has them."""
    rewards = _column(source, episodes, REWARD_COLUMNS)
    successes = _column(source, episodes, SUCCESS_COLUMNS)
    if not _varies(successes):
        successes = _listed_successes(source, episodes)
    if _varies(rewards) and len(np.unique(np.concatenate(list(rewards.values())))) == 2:
        best = max(values.max() for values in rewards.values())
        if not _varies(successes):  # A sparse reward marks success.
            successes = {episode: values == best for episode, values in rewards.items()}
        rewards = {}

    is_by_episode = all(np.ptp(values.astype(float)) == 0 for values in successes.values())
    has_failures = not all((values > 0.5).any() for values in successes.values())
    labels: dict[int, Labels] = {episode: {} for episode in episodes}
    for episode, values in rewards.items():
        labels[episode]["reward"] = values.astype(np.float32)
    for episode, values in successes.items():
        is_success = values > 0.5
        if is_by_episode and is_success[0]:
            labels[episode]["success"] = _of_successful_episode(len(values), has_failures)
        else:
            labels[episode]["success"] = _by_row(is_success)
    return labels


def teachable(training: Sequence[Labels]) -> list[str]:
    """Return the labels that the training episodes show more than one value of."""
    if not training:
        return []
    names = []
    if "reward" in training[0] and np.ptp(np.concatenate([labels["reward"] for labels in training])) > 0:
        names.append("reward")
    if "success" in training[0]:
        successes = np.concatenate([labels["success"] for labels in training])
        if (successes == 0).any() and (successes == 1).any():
            names.append("success")
    return names


def teachable_from_pictures(training: Sequence[Labels]) -> list[str]:
    """Pictures also show the robot. Without a failed episode, its last pose would be taken for success."""
    names = teachable(training)
    if "success" in names and all((labels["success"] == 1).any() for labels in training):
        names.remove("success")
    return names


def _varies(columns: Mapping[int, np.ndarray]) -> bool:
    return bool(columns) and np.ptp(np.concatenate(list(columns.values())).astype(float)) > 0


def _column(source: LeRobotSet, episodes: Sequence[int], names: Sequence[str]) -> dict[int, np.ndarray]:
    present = [name for name in names if name in source.numeric_columns]
    if not present:
        return {}
    columns = {episode: source.numbers(episode, present[:1]) for episode in episodes}
    if any(values.shape[1] != 1 for values in columns.values()):
        raise UserError(f"The column {present[0]} of {source.root} must hold one number in each row.")
    return {episode: values[:, 0] for episode, values in columns.items()}


def _listed_successes(source: LeRobotSet, episodes: Sequence[int]) -> dict[int, np.ndarray]:
    """Repeat the `success` of the table of episodes for each row. It counts only if every episode has one."""
    listed = {episode: source.layout.rows[episode].get("success") for episode in episodes}
    if all(value is None for value in listed.values()):
        return {}
    for episode, value in listed.items():
        if value is None:
            raise UserError(f"Episode {episode} of {source.root} has no success, and others do. Give true or false.")
        if value not in (True, False):
            raise UserError(f"The success of episode {episode} of {source.root} is {value!r}. Give true or false.")
    return {episode: np.full(source.lengths[episode], bool(value)) for episode, value in listed.items()}


def _of_successful_episode(rows: int, has_failures: bool) -> np.ndarray:
    """Return 1, 0 or `UNKNOWN` for each row.

    Its beginning counts as a failure, or a judge could tell the two kinds by the day on which they were recorded.
    Without failed episodes it does not, since a judge would then only tell a beginning from an end.
    """
    count = math.ceil(ENDING * rows)
    labels = np.full(rows, UNKNOWN, np.int8)
    if has_failures:
        labels[:count] = 0
    labels[-1 - count :] = 1
    return labels


def _by_row(is_success: np.ndarray) -> np.ndarray:
    """No picture follows the last row, so a success that only that row has also goes to the one before."""
    labels = is_success.astype(np.int8)
    if is_success[-1] and not is_success[:-1].any():
        labels[-2:] = 1
    return labels


def mixed_by_outcome(labels: Mapping[int, Labels]) -> list[int]:
    """Return the episodes in an order in which every stretch has its share of the successful and of the failed ones."""
    by_outcome: dict[bool, list[int]] = {False: [], True: []}
    for episode in sorted(labels):
        succeeds = "success" in labels[episode] and bool((labels[episode]["success"] == 1).any())
        by_outcome[succeeds].append(episode)
    places = {}
    for episodes in by_outcome.values():
        places.update({episode: (rank + 0.5) / len(episodes) for rank, episode in enumerate(episodes)})
    return sorted(places, key=places.__getitem__)
