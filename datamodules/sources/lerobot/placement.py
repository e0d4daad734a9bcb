"""Finding the frames of each episode in a shared video, from the times that the episode table lists."""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ..frame_rates import gaps, nearest, typical_step


class Listing(NamedTuple):
    """The episode table's entry for an episode in a shared video: its start and end in seconds, and its row count."""

    begin: float
    end: float | None
    length: int


class Placement(NamedTuple):
    """Where a shared video's episodes are.

    Attributes:
        spans: Each episode's frames.
        starts: Each episode's start on the video's clock.
        rivals: For each episode whose frames another claims too, that other one.
        doubt: What shows that the video has lost or gained frames at an unknown place, if anything does.
    """

    spans: dict[int, range]
    starts: dict[int, float]
    rivals: dict[int, int]
    doubt: str = ""


def start_alone(times: np.ndarray, length: int, listed: float) -> float:
    """Many encoders start the clock late. Only in a video that is short can that mean lost frames."""
    if len(times) >= length:
        return float(times[0])
    return listed


def has_gap_inside(times: np.ndarray, edges: np.ndarray) -> bool:
    """Return whether frames were lost inside one of several episodes with these edges, and not between two."""
    if len(edges) <= 2:
        return False
    frames_after_gaps = gaps(times) + 1
    return not np.isin(frames_after_gaps, edges).all()


def place_episodes(listings: Mapping[int, Listing], times: np.ndarray, fps: float) -> Placement:
    """Find each episode's frames in a video whose frames have these `times`."""
    episodes = sorted(listings, key=lambda episode: listings[episode].begin)
    entries = [listings[episode] for episode in episodes]
    begins = np.array([entry.begin for entry in entries])
    # If the table's times are row counts at the declared rate and cover every frame, ignore the video's timestamps.
    edges = np.cumsum([0, *(entry.length for entry in entries)])
    begins_count_rows = (np.abs(begins * fps - edges[:-1]) < 0.1).all()
    if edges[-1] == len(times) and begins_count_rows:
        return _back_to_back(episodes, edges, times)

    step = typical_step(times, 1 / fps)
    # A table that begins before the video does counts from the video's first frame.
    origin = 0.0
    if begins[0] < times[0] - step / 2:
        origin = times[0]
    clock = np.append(times, times[-1] + step) - origin

    def frame_at(time: float | np.ndarray) -> np.ndarray:
        """Map times to frames. A time in a gap refers to a lost frame, so it maps to the frame after the gap."""
        later = clock.searchsorted(time - min(step, 1 / fps) / 2).clip(max=len(times))
        return np.maximum(nearest(clock, np.asarray(time)), later)

    firsts = frame_at(begins)
    following = np.unique([*firsts, len(times)])
    limits = following.take(following.searchsorted(firsts, side="right"), mode="clip")
    has_end = np.array([entry.end is not None for entry in entries])
    ends = np.array([entry.end or 0.0 for entry in entries])
    stops = np.where(has_end, frame_at(ends), limits)
    lengths = np.diff(edges)
    inclusive = _ends_are_inclusive(firsts[has_end], stops[has_end], limits[has_end], lengths[has_end])
    if inclusive:
        stops[has_end] += 1
    spans = {episode: range(firsts[n], min(stops[n], limits[n])) for n, episode in enumerate(episodes)}
    starts = dict(zip(episodes, (begins + origin).tolist(), strict=True))
    if len(episodes) == 1 and firsts[0] == 0:
        starts[episodes[0]] = start_alone(times, entries[0].length, entries[0].begin)
        return Placement(spans, starts, {})
    rivals = _rivals(episodes, firsts, stops, limits, lengths)
    doubt = _doubt_at_the_end(entries, clock, int(firsts[-1]), inclusive, fps)
    return Placement(spans, starts, rivals, doubt)


def _back_to_back(episodes: list[int], edges: np.ndarray, times: np.ndarray) -> Placement:
    """Give each episode as many frames as it has rows. `edges` are the episodes' first frames, and then the end."""
    spans = {episode: range(edges[n], edges[n + 1]) for n, episode in enumerate(episodes)}
    start_times = times.take(edges[:-1], mode="clip")
    starts = dict(zip(episodes, start_times.tolist(), strict=True))
    doubt = ""
    if has_gap_inside(times, edges):
        doubt = "has a gap in its times, and yet a frame for each row"
    return Placement(spans, starts, {}, doubt)


def _ends_are_inclusive(firsts: np.ndarray, stops: np.ndarray, limits: np.ndarray, lengths: np.ndarray) -> bool:
    """Return whether the table gives the last frame's time as an episode's end, as some writers do."""
    inclusive = (stops < limits) & ((stops + 1 == limits) | (stops + 1 == firsts + lengths))
    exclusive = ~inclusive
    if len(stops) > 1:  # The last episode would mislead in a video that has lost or gained a frame.
        return inclusive[:-1].sum() > exclusive[:-1].sum()
    return inclusive.any()


def _rivals(
    episodes: list[int], firsts: np.ndarray, stops: np.ndarray, limits: np.ndarray, lengths: np.ndarray
) -> dict[int, int]:
    """Map each episode that overlaps another to that one."""
    claims = Counter(firsts[firsts < limits].tolist())
    share_a_start = max(claims.values(), default=0) > 1
    rivals: dict[int, int] = {}
    reach = 0
    holder = -1
    for episode, first, stop, limit, length in zip(episodes, firsts, stops, limits, lengths, strict=True):
        # An episode that lost frames overlaps the next one, which is still valid if it exactly fills its own range.
        fills_its_range = stop == limit and stop == first + length
        if first < min(reach, limit) and (share_a_start or not fills_its_range):
            rivals[episode] = holder
            rivals[holder] = episode
        end = min(stop, first + length)
        if end > reach:
            reach = end
            holder = episode
    return rivals


def _doubt_at_the_end(entries: list[Listing], clock: np.ndarray, last_first: int, inclusive: bool, fps: float) -> str:
    """Compare the video's end with the table's, which is the only trace of a frame lost or doubled without a gap.

    Args:
        entries: The file's episodes, in order.
        clock: The frames' times on the table's clock, and then the video's end.
        last_first: The last episode's first frame.
        inclusive: Whether the table's ends are the times of last frames.
        fps: The rows' rate.
    """
    last = entries[-1]
    step = clock[-1] - clock[-2]
    if last.end is None:
        end = last.begin + last.length / fps
    else:
        end = last.end
        if inclusive:
            end += step
    end_counts_rows = last.end is None or abs((last.end - last.begin) / step - last.length) < 0.25
    if end_counts_rows and last_first + last.length == len(clock) - 1:
        return ""
    surplus = (clock[-1] - end) / step
    # A camera of another rate than the rows may run on for a part of a frame.
    if -0.5 < surplus < 0.9:
        return ""
    if surplus < 0:
        return f"ends {max(1, round(-surplus))} frame(s) before the episode table says"
    has_frame_a_row = abs((end - last.begin) / step - last.length) < 0.5
    shortest = min(entry.length for entry in entries)
    is_an_episode = round(surplus) >= shortest / 2 and round(surplus) != len(entries)
    if has_frame_a_row and is_an_episode:  # The table no longer lists the video's last episodes, or does not yet.
        return ""
    return f"ends {round(surplus)} frame(s) after the episode table says"
