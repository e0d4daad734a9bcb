"""Frame times: a video's usual step, its gaps, and reading videos of several rates at one rate."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from ..formats.video_index import VideoIndex

SAME_RATE_TOLERANCE = 0.02
"""Videos whose rates differ by less than this fraction, as 29.97 and 30 do, are read as they are."""


def typical_step(times: np.ndarray, default: float) -> float:
    """Return the mean step between ascending times, leaving out gaps and repeats."""
    steps = np.diff(times)
    steps = steps[steps > 0]
    if not len(steps):
        return default
    median = np.quantile(steps, 0.5, method="lower")
    is_usual = np.abs(steps / median - 1) < 0.28
    return float(steps[is_usual].mean())


def gaps(times: np.ndarray) -> np.ndarray:
    """Return the positions after which a constant-rate video lacks frames. A variable-rate video has none."""
    steps = np.diff(times) / typical_step(times, 1.0)
    is_constant = (np.abs(steps - steps.round()) < 0.1).all()
    return np.flatnonzero((steps > 1.5) & is_constant)


def nearest(times: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """For each wanted time, return the index of the nearest of the ascending `times`."""
    midpoints = (times[1:] + times[:-1]) / 2
    return midpoints.searchsorted(wanted)


def is_same_rate(one: float, other: float) -> bool:
    return abs(one - other) <= SAME_RATE_TOLERANCE * other


def rate_of(index: VideoIndex) -> float:
    """Return a video's stated rate, or its measured one where they differ, as they may in a short video."""
    span = float(np.ptp(index.seconds()))
    if not span:
        return index.fps
    measured = (index.frames - 1) / span
    if is_same_rate(index.fps, measured):
        return index.fps
    return measured


def common_rate(indexes: Sequence[VideoIndex]) -> float:
    """Return the median rate of the videos, as the first video that has about this rate states it."""
    rates = [rate_of(index) for index in indexes if index.frames > 1 and index.fps]
    if not indexes:
        return 0.0
    if not rates:
        return indexes[0].fps
    median = statistics.median_low(rates)
    return next(rate for rate in rates if is_same_rate(rate, median))


def frames_at_rate(index: VideoIndex, rate: float) -> np.ndarray | None:
    """Return the frame that a player shows at each multiple of 1/`rate` seconds, or None if the video has that rate.

    A variable-rate video has a rate if none of its frames is more than one step away from an even spacing.
    """
    if index.frames == 1 or not index.fps:
        return None
    times = index.seconds() - index.seconds()[0]
    own_rate = rate_of(index)
    even_times = np.linspace(0, times[-1], len(times))
    is_even = np.abs(times - even_times).max() <= 1 / own_rate
    if is_even and is_same_rate(own_rate, rate):
        return None
    duration = times[-1] + 1 / own_rate
    count = max(1, round(duration * rate))
    slack = 0.49 * min(typical_step(times, 1 / rate), 1 / rate)
    wanted_times = np.arange(count) / rate
    return times.searchsorted(wanted_times + slack, side="right") - 1


def read_numbered(
    read_video: Callable[..., Iterator[np.ndarray]], path: Path, numbers: np.ndarray, index: VideoIndex | None = None
) -> Iterator[np.ndarray]:
    """Yield the frames with these numbers, which ascend and may repeat, in one pass over the video."""
    if not len(numbers):
        return
    first = int(numbers[0])
    offsets = numbers - first
    stride = max(1, int(np.gcd.reduce(offsets)))
    repeats = np.bincount(offsets // stride)
    frames = read_video(path, first, int(numbers[-1]) + 1, stride, index)
    for count, frame in zip(repeats.tolist(), frames, strict=False):
        for _ in range(count):
            yield frame
