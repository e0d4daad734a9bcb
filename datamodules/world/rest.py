"""Finding out from the recordings which actions leave a robot at rest.

A position target is at rest while it stays the same, and a velocity while it is 0. A data set does not say which its
actions are, so each reading is compared with how much the pictures move.
"""

import statistics
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ..clips import Span
from .store import LatentStore

MOST_EPISODES = 64
MOST_VALUES = 2**24
"""The limits on the episodes that are read, and on their latents' numbers together."""
FEWEST_STEPS = 32
MOVING_SHARE = 0.05
"""A step's motion is the mean of this share of its largest changes, so that a small hand stands out from the noise."""
OFTEN_ZERO = 0.3
"""A dimension of both signs that is exactly 0 in this share of the steps is a velocity, whatever the others are."""
SOMETIMES_ZERO = 0.05
"""A dimension of one sign that is exactly 0 this often may be a throttle or a button, and not a gripper."""
LEAST_FLUCTUATION = 0.08
"""A velocity changes in a step by at least this share of its size, unless it is switched on and off."""
LEAST_CORRELATION = 0.1
LEAST_VELOCITY_CORRELATION = 0.3
"""A slow position may correlate with the motion by chance when it is read as a velocity, so that needs more."""
VELOCITY_PREFERENCE = 1.3
"""A velocity that is read as a position would freeze a moving robot, so that reading must be clearly the better one."""
SETTLING_STEPS = 4
QUIET = 0.1
"""The actions are at rest once their activity has been below this share of its mean for `SETTLING_STEPS`."""
MOST_MOVING_AT_REST = 0.15
"""A reading is rejected if the picture moves in more than this share of the steps that it takes to be at rest."""
IDLE_VARIANCE = 0.1
"""A position is idle if at most this share of its variance lies within episodes. A robot's unused arm has about 0.01,
and a working one 0.8."""


class _Episode(NamedTuple):
    """Each step's actions [T,A], and how much the picture moved in it [T]."""

    actions: np.ndarray
    motion: np.ndarray


def velocity_dimensions(store: LatentStore, spans: Sequence[Span]) -> np.ndarray | None:
    """Return which numbers [A] of a latent's action are velocities. The others are taken to be positions.

    Return None if the picture does not rest with the actions, as with a conveyor belt or torques, or if too little was
    recorded to tell.
    """
    episodes = list(_read(store, spans))
    if sum(len(episode.motion) for episode in episodes) < FEWEST_STEPS:
        return None
    actions = np.concatenate([episode.actions for episode in episodes])
    motion = np.concatenate([episode.motion[1:] for episode in episodes])
    deviations = actions.std(axis=0)
    deviations[deviations < 1e-6] = 1

    by_chance = 3 / np.sqrt(len(motion))
    best = None
    best_score = 0.0
    for is_velocity, preference in _readings(actions):
        activities = [_activity(episode.actions / deviations, is_velocity) for episode in episodes]
        correlation = _rank_correlation(np.concatenate(activities), motion)
        score = preference * correlation
        least_correlation = max(by_chance, LEAST_CORRELATION)
        if is_velocity.any():
            least_correlation = max(by_chance, LEAST_VELOCITY_CORRELATION)
        if correlation >= least_correlation and score > best_score and _rests_with(activities, motion):
            best = is_velocity
            best_score = score
    return best


def idle_dimensions(episodes: Iterable[np.ndarray], std: np.ndarray, is_velocity: np.ndarray) -> np.ndarray:
    """Return which numbers [A] are positions that hardly move in the episodes' actions [T,A], as an unused arm's.

    `std` [A] is the standard deviation over all the episodes together.
    """
    squares = np.zeros(len(std))
    steps = 0
    for actions in episodes:
        if len(actions):
            squares += len(actions) * actions.var(axis=0, dtype=np.float64)
            steps += len(actions)
    is_idle = ~is_velocity & (squares <= IDLE_VARIANCE * steps * np.square(std))
    if is_idle.all():  # The episodes are short, or lie far apart.
        return np.zeros_like(is_idle)
    return is_idle


def _readings(actions: np.ndarray) -> list[tuple[np.ndarray, float]]:
    """Return the sets of dimensions that may be the velocities among actions [T,A], each with its preference."""
    has_both_signs = (actions < 0).any(axis=0) & (actions > 0).any(axis=0)
    is_switch = np.ptp(np.abs(actions), axis=0) == 0  # A gripper may be commanded by -1 and 1.
    is_centred = np.abs(actions.mean(axis=0)) < actions.std(axis=0)
    zero_share = (actions == 0).mean(axis=0)
    fluctuates = np.abs(np.diff(actions, axis=0)).mean(axis=0) >= LEAST_FLUCTUATION * np.abs(actions).mean(axis=0)
    signed = has_both_signs & is_centred & ~is_switch & (fluctuates | (zero_share >= SOMETIMES_ZERO))
    surely = signed & (zero_share >= OFTEN_ZERO)
    like_a_throttle = ~has_both_signs & ~is_switch & (zero_share >= SOMETIMES_ZERO)
    return [(surely, 1.0), (signed, VELOCITY_PREFERENCE), (signed | like_a_throttle, VELOCITY_PREFERENCE)]


def _read(store: LatentStore, spans: Sequence[Span]) -> Iterator[_Episode]:
    values_left = MOST_VALUES
    for span in spans[:: 1 + len(spans) // MOST_EPISODES]:
        episode = store[span.episode]
        stop = min(span.stop, span.start + values_left // episode["video"][0].size)
        if stop - span.start < 3:
            continue
        latents = episode["video"][span.start : stop].astype(np.float32).reshape(stop - span.start, -1)
        values_left -= latents.size
        changes = np.abs(np.diff(latents, axis=0))
        rank = int((1 - MOVING_SHARE) * changes.shape[1])
        motion = np.partition(changes, rank, axis=1)[:, rank:].mean(axis=1)
        yield _Episode(episode["action"][span.start + 1 : stop].astype(np.float64), motion)


def _activity(actions: np.ndarray, is_velocity: np.ndarray) -> np.ndarray:
    """Return how far the actions [T,A] are from rest in each step but the first."""
    changes = np.diff(actions, axis=0)
    return np.abs(np.where(is_velocity, actions[1:], changes)).mean(axis=1)


def _rank_correlation(first: np.ndarray, second: np.ndarray) -> float:
    """Return Spearman's correlation, or 0 if either is constant."""
    if not np.ptp(first) > 0 or not np.ptp(second) > 0:
        return 0.0
    ranks = [np.searchsorted(np.sort(values), values) for values in (first, second)]
    return statistics.correlation(ranks[0].tolist(), ranks[1].tolist())


def _rests_with(activities: Sequence[np.ndarray], motion: np.ndarray) -> bool:
    """Return whether the picture is mostly still wherever the actions have been at rest for a while."""
    quiet_level = QUIET * np.concatenate(activities).mean()
    settled = []
    for activity in activities:
        quiet_steps = np.convolve(activity <= quiet_level, np.ones(SETTLING_STEPS))[: len(activity)]
        settled.append(quiet_steps == SETTLING_STEPS)
    at_rest = np.concatenate(settled)
    is_moving = motion > np.percentile(motion, [10, 90]).mean()
    return bool((is_moving & at_rest).sum() <= MOST_MOVING_AT_REST * at_rest.sum())
