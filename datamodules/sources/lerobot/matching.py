"""Matching the rows of one LeRobot episode with the frames of one camera. docs/formats.md states the rule."""

from typing import NamedTuple

import numpy as np

from ..frame_rates import gaps, nearest, typical_step

RATE_TOLERANCE = 0.005
"""A camera has the rows' rate if it is within this fraction of it, as 29.97 is of 30."""
CLOCK_DRIFT = 0.1
"""The fraction by which wall-clock timestamps may drift from a video that has one frame for each row."""
OTHER_CLOCK_SECONDS = 10
"""Timestamps that start this long after the video's end are on another clock."""


class FrameMismatch(Exception):
    """Rows and frames cannot be matched. The message gives the cause and the remedy."""


class Rows(NamedTuple):
    """An episode's number of rows, their declared rate, and their columns of these names, if they have them."""

    length: int
    fps: float
    frame_index: np.ndarray | None = None
    timestamp: np.ndarray | None = None

    def frame_numbers(self) -> np.ndarray | None:
        """Return `frame_index` if it does more than count the rows from 0 or 1."""
        if self.frame_index is None:
            return None
        if self.frame_index[0] in (0, 1) and (np.diff(self.frame_index) == 1).all():
            return None
        return self.frame_index

    def seconds(self, video_end: float) -> np.ndarray:
        """Return each row's time in the episode, from `timestamp`, or else from `frame_index` and the rate."""
        if self.timestamp is None:
            numbers = self.frame_numbers()
            if numbers is None:
                numbers = np.arange(self.length)
            return numbers / self.fps
        seconds = self.timestamp.astype(np.float64)
        step = typical_step(seconds, 1 / self.fps)
        if step * self.fps > 8 and np.ptp(seconds) > 4 * video_end:  # They are in a smaller unit than seconds.
            seconds = seconds / (step * self.fps)
        if not self.is_timed_from_start(video_end):
            numbers = self.frame_numbers()
            seconds = seconds - seconds[0]
            if numbers is not None and numbers[0] / self.fps < video_end:  # The first rows were dropped.
                seconds += numbers[0] / self.fps
        return seconds

    def is_timed_from_start(self, video_end: float) -> bool:
        """Return whether the timestamps count from the episode's start, and not from elsewhere, such as 1970."""
        if self.timestamp is None:
            return False
        return self.timestamp[0] < video_end + OTHER_CLOCK_SECONDS or self.timestamp[0] < np.ptp(self.timestamp)


def frames_of_rows(times: np.ndarray, rows: Rows) -> np.ndarray:
    """Return the index of each row's frame, or of the first rows' frames if the video seems to end early.

    Args:
        times: The frames' times in seconds, from the episode's start.
        rows: The episode's rows.

    Raises:
        FrameMismatch: If some row may not get its own frame.
    """
    if not len(times):
        raise FrameMismatch("Download or record the video again.")
    seconds = rows.seconds(times[-1])
    if len(times) == rows.length:
        return _one_frame_a_row(times, seconds, rows)
    may_count_from_1 = rows.frame_index is not None and rows.frame_index[0] == 1 and rows.frame_numbers() is None
    if may_count_from_1 and not rows.is_timed_from_start(times[-1]):
        raise FrameMismatch(
            "Its frame_index starts at 1, which may mean the first frame or the second. "
            "Add a timestamp column with the time of each row's frame in the episode."
        )
    step = typical_step(times, 1 / rows.fps)
    if not _has_rate(step, rows):
        frames = _by_time(times, seconds, rows)
        if frames is not None:
            return frames
    if abs(times[0]) < step / 2:
        times = times - times[0]
    if len(times) > rows.length:
        frames = _among_more_frames(times, seconds, rows)
    elif len(times) > 1 and rows.frame_numbers() is None and _in_step(times, seconds[: len(times)], rows):
        frames = np.arange(len(times))
    else:
        frames = None
    if frames is None:
        raise FrameMismatch(_cause_and_remedy(times, rows))
    return frames


def _has_rate(step: float, rows: Rows) -> bool:
    return abs(step * rows.fps - 1) < RATE_TOLERANCE


def is_plainly_in_order(times: np.ndarray, rows: Rows) -> bool:
    """Return whether a video has one frame for each row, at the rows' rate, so that their columns need no reading."""
    if len(times) != rows.length:
        return False
    step = typical_step(times, 1 / rows.fps)
    return _has_rate(step, rows) and len(gaps(times)) == 0


def _one_frame_a_row(times: np.ndarray, seconds: np.ndarray, rows: Rows) -> np.ndarray:
    """Match in order, unless the video has a gap that the rows lack: it then lost frames and gained others."""
    has_dropped_rows = rows.frame_numbers() is not None
    if has_dropped_rows and not _has_rate(typical_step(times, 1 / rows.fps), rows):
        frames = _by_time(times, seconds, rows)
        if frames is not None:
            return frames  # A slower camera has as many frames as the rows that are left.
    row_steps = np.diff(seconds) / typical_step(seconds, 1 / rows.fps)
    if (row_steps[gaps(times)] < 1.5).any():
        raise FrameMismatch(_cause_and_remedy(times, rows))
    return np.arange(rows.length)


def _by_time(times: np.ndarray, seconds: np.ndarray, rows: Rows) -> np.ndarray | None:
    """Match a camera of another rate, of at least half theirs, if it stops with the rows and is near each."""
    step = typical_step(times, 1 / rows.fps)
    if step * rows.fps > 2 + 2 * RATE_TOLERANCE:
        return None
    # A row that is halfway between two frames of a slower camera has seen only the earlier one.
    if step * rows.fps > 1:
        frames = nearest(times, seconds - step / 100)
    else:
        frames = nearest(times, seconds)
    ends_alike = abs(times[-1] - seconds[-1]) < 1.01 * max(step, 1 / rows.fps)
    is_near = np.abs(times[frames] - seconds).max() <= min(1.05 / rows.fps, 0.75 * step)
    if ends_alike and is_near and (np.diff(frames) >= 0).all():
        return frames
    return None


def _is_steady(times: np.ndarray, step: float) -> bool:
    """Return whether the frames start with the episode, and have no gap or repeat in their times."""
    starts_with_episode = abs(times[0]) < step / 2
    is_one_step = np.abs(np.diff(times) / step - 1) < 0.5
    return starts_with_episode and bool(is_one_step.all())


def _in_step(times: np.ndarray, seconds: np.ndarray, rows: Rows) -> bool:
    """Return whether equally many frames and rows run side by side, allowing for a wall clock's drift."""
    step = typical_step(times, 1 / rows.fps)
    if not _is_steady(times, step) or abs(seconds[0]) > 1.5 * step:
        return False
    drift = np.abs(seconds - seconds[0] - times)
    if not _has_rate(step, rows):
        return bool(drift.max() < step / 4)
    skips_a_frame = (np.abs(np.diff(seconds) - np.diff(times)) > 0.75 * step).any()
    return not skips_a_frame and bool((drift < CLOCK_DRIFT * times + 1.5 * step).all())


def _among_more_frames(times: np.ndarray, seconds: np.ndarray, rows: Rows) -> np.ndarray | None:
    """Find the rows' frames in a longer video: rows were dropped, or the camera ran faster or longer.

    Wall-clock timestamps drift, so they choose frames only if each is close to a frame's time, if `frame_index`
    agrees, or if they span a much longer video.
    """
    step = typical_step(times, 1 / rows.fps)
    frames = nearest(times, seconds)
    error = np.abs(times[frames] - seconds).max()
    is_much_longer = len(times) > 1.25 * rows.length + 2
    spans_video = is_much_longer and abs(seconds[-1] - times[-1]) < 2 * times[-1] / rows.length
    confirmed = rows.frame_index is not None and np.array_equal(frames, rows.frame_index)
    tolerance = step / 4
    if spans_video or confirmed:
        tolerance = 0.75 * step
    is_timed = error < tolerance and (np.diff(frames) > 0).all()

    numbers = rows.frame_numbers()
    if numbers is None:
        if is_timed:
            return frames
        if not _in_step(times[: rows.length], seconds, rows):
            return None
        return np.arange(rows.length)
    if (np.diff(numbers) <= 0).any():
        return None
    if is_timed:
        counts_rows = rows.timestamp is not None and np.abs(numbers - seconds * rows.fps).max() < 0.25
        counts_whole_set = numbers[0] >= len(times) and (np.diff(numbers) == 1).all()
        if confirmed or counts_rows or counts_whole_set:
            return frames
        return None
    fits = numbers[0] >= 0 and numbers[-1] < len(times)
    if fits and _has_rate(step, rows) and _is_steady(times[: int(numbers[-1]) + 1], step):
        return numbers.astype(np.int64)
    return None


def _cause_and_remedy(times: np.ndarray, rows: Rows) -> str:
    step = typical_step(times, 1 / rows.fps)
    lost = gaps(times)
    if len(lost):
        return f"It has lost frames after {times[lost[0]]:.2f} s of the episode. Download or record the video again."
    if len(times) < rows.length and times[0] >= step / 2:
        return "Its clock starts late, so it may have lost its first frames. Download or record the video again."
    if not _has_rate(step, rows):
        return (
            f"It has {1 / step:.4g} frames a second for {times[-1] + step:.2f} s, and the rows have {rows.fps:.4g} for "
            f"{rows.length / rows.fps:.2f} s, so some row has no frame near it. Choose another camera with --views, or "
            "make a video with one frame for each row."
        )
    return (
        "Its times and the rows' frame_index and timestamp do not agree on which frames are meant. "
        "Make a video with one frame for each row."
    )


def is_proportional(frames: np.ndarray, rows: np.ndarray) -> bool:
    """Return whether these episodes' frame counts are one multiple of their row counts, and not 1.

    That shows a camera whose videos state the rows' rate and have another. A camera that merely stops early or late
    is off by about the same number of frames in long and short episodes.
    """
    ratio = frames.sum() / rows.sum()
    residuals = frames - ratio * rows
    if len(rows) < 2 or abs(ratio - 1) < 0.1 or (np.abs(residuals) > 1 + 0.02 * rows).any():
        return False
    if not 0.55 < ratio < 1.9:
        return True
    return np.ptp(frames - rows) >= 2 + np.ptp(residuals)
