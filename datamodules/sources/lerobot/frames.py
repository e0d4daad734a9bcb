"""Locating a LeRobot episode's frames in a video file. The metadata gives only timestamps, not frame indices."""

import zlib
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ....lit_models.core.errors import UserError
from ...formats.video_index import index_video, size_and_mtime
from ..frame_rates import gaps, is_same_rate, nearest, typical_step
from .layout import LeRobotLayout
from .matching import is_proportional

RATE_SAMPLE_SIZE = 5
"""How many episodes are compared to tell a camera of another rate from one that stops early or late."""


class Segment(NamedTuple):
    """The `frames` frames of a video file, from `first` on, of an episode that starts at `start` seconds in it."""

    path: Path
    first: int
    frames: int
    start: float

    def times(self) -> np.ndarray:
        """Return the frames' times in seconds, from the episode's start."""
        return index_video(self.path).seconds()[self.first : self.first + self.frames] - self.start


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


class Segments:
    """Finds one camera's segments. In v3.0 each camera's files and timestamps are independent of the data files."""

    def __init__(self, layout: LeRobotLayout, view: str) -> None:
        self.layout = layout
        self.view = view
        self._paths: dict[int, Path] = {}
        self._listings: dict[Path, dict[int, Listing]] = {}
        self._checksums: dict[Path, int] = {}
        self._found: dict[int, Segment | str] = {}
        for episode, row in layout.rows.items() if layout.shared_files else ():
            begin = layout.place(episode, f"videos/{view}/from_timestamp")
            end = layout.place(episode, f"videos/{view}/to_timestamp")
            if begin is None or (end == begin and row["length"] > 1):
                continue
            path = self._paths[episode] = layout.video_path(episode, view)
            self._listings.setdefault(path, {})[episode] = Listing(begin, end, row["length"])

    def __getitem__(self, episode: int) -> Segment:
        if not self.layout.shared_files:
            return _whole_file(self.layout.video_path(episode, self.view), self.layout.rows[episode]["length"])
        if episode in self._paths and episode not in self._found:
            self._found |= self._look_up(self._paths[episode])
        if episode in self._paths:
            found = self._found[episode]
        else:
            found = self._untimed[episode]
        if isinstance(found, str):
            raise UserError(found)
        return found

    def path(self, episode: int) -> Path:
        """Return the episode's video. Videos are opened only if the episode table has no times for it."""
        if episode in self._paths:
            return self._paths[episode]
        if self.layout.shared_files and isinstance(found := self._untimed[episode], Segment):
            return found.path
        return self.layout.video_path(episode, self.view)

    def checksum(self, episode: int) -> int:
        """Return a checksum of what places the episode in its video, which includes its neighbours' entries."""
        if not self.layout.shared_files:
            return 0
        if episode not in self._paths:
            found = self._untimed[episode]
            if isinstance(found, Segment):
                return found.first
            return -1
        path = self._paths[episode]
        listings = self._listings[path]
        if path not in self._checksums:
            self._checksums[path] = zlib.crc32(repr(list(listings.values())).encode())
        return zlib.crc32(repr(listings[episode]).encode(), self._checksums[path])

    def true_rate(self, episode: int) -> float | None:
        """Return the camera's rate, if this episode and the first few show that it is not the one its videos state."""
        counts = self._first_counts | {episode: self[episode].frames}
        frames = np.array(list(counts.values()))
        rows = np.array([self.layout.rows[number]["length"] for number in counts])
        if not is_proportional(frames, rows):
            return None
        return self.layout.fps * frames.sum() / rows.sum()

    @cached_property
    def _first_counts(self) -> dict[int, int]:
        counts = {}
        for episode in islice(self.layout.rows, RATE_SAMPLE_SIZE):
            with suppress(UserError):
                counts[episode] = self[episode].frames
        return counts

    @property
    def _columns(self) -> str:
        return f"videos/{self.view} columns in {self.layout.root / 'meta/episodes'}"

    def _look_up(self, path: Path) -> dict[int, Segment | str]:
        listings = self._listings[path]
        spans, starts, rivals, doubt = place_episodes(listings, index_video(path).seconds(), self.layout.fps)
        found: dict[int, Segment | str] = {}
        for episode, span in spans.items():
            found[episode] = Segment(path, span.start, len(span), starts[episode])
            if doubt:
                found[episode] = (
                    f"{path} {doubt}, so any of its episodes may be shifted. Download or record the video again. "
                    f"If you know which episode lost or gained the frames, correct the {self._columns}."
                )
        files = self.layout.numbered_files("video_path", self.view) if rivals else []
        unused = next((f" No episode is listed under {file}." for file in files if file not in self._listings), "")
        for episode, rival in rivals.items():
            found[episode] = (
                f"episodes {min(episode, rival)} and {max(episode, rival)} claim the same frames of {path}."
                f"{unused} Correct their {self._columns}."
            )
        return found

    @cached_property
    def _untimed(self) -> dict[int, Segment | str]:
        """Locate the episodes that have no times. Counting frames must put all others where their times do."""
        counted = self._locate_by_length()
        if all(self._is_at(episode, counted[episode]) for episode in self._paths):
            return counted
        return {
            episode: f"the {self._columns} name no frames for episode {episode}. "
            "Leave it out, or add its video and fill them in."
            for episode in self.layout.rows
            if episode not in self._paths
        }

    def _is_at(self, episode: int, counted: Segment | str) -> bool:
        if isinstance(counted, str) or counted.path != self._paths[episode]:
            return False
        try:
            return self[episode].first == counted.first
        except UserError:
            return False

    def _locate_by_length(self) -> dict[int, Segment | str]:
        """Place the episodes back to back in the camera's files, each of which must end where an episode does."""
        episodes = list(self.layout.rows)
        lengths = [row["length"] for row in self.layout.rows.values()]
        edges = np.cumsum([0, *lengths])
        paths = self.layout.numbered_files("video_path", self.view)
        remedy = f"Download the videos again, or give each episode's from_timestamp in the {self._columns}."
        fault = f"The videos of {self.view} end before this episode. {remedy}"
        found: dict[int, Segment | str] = {}
        try:
            size_and_mtime(self.layout.video_path(episodes[0], self.view))
            if len(episodes) == len(paths) == 1:
                return {episodes[0]: _whole_file(paths[0], lengths[0])}
            for path in paths:
                times = index_video(path).seconds()
                low = len(found)
                high = int(edges.searchsorted(edges[low] + len(times)))
                fits = high < len(edges) and edges[high] == edges[low] + len(times)
                if fits and path == paths[-1] and high < len(lengths):
                    # Either the later files are not downloaded, or this one lacks an episode or has another rate.
                    has_rate = is_same_rate(1 / typical_step(times, 1 / self.layout.fps), self.layout.fps)
                    fits = has_rate and lengths[high] not in lengths[low:high]
                if not fits or _has_gap_inside(times, edges[low : high + 1] - edges[low]):
                    fault = f"The {len(times)} frames of {path} do not add up to the episodes' lengths. {remedy}"
                    if low == len(episodes):  # A whole file is left over, so no episode's place is certain.
                        found = {}
                    break
                for position in range(low, high):
                    first = int(edges[position] - edges[low])
                    start = times[min(first, len(times) - 1)]
                    found[episodes[position]] = Segment(path, first, lengths[position], start)
        except UserError as error:
            fault = str(error)
        return dict.fromkeys(episodes, fault) | found


def _whole_file(path: Path, length: int) -> Segment:
    times = index_video(path).seconds()
    return Segment(path, 0, len(times), _start_alone(times, length, 0.0))


def _start_alone(times: np.ndarray, length: int, listed: float) -> float:
    """Many encoders start the clock late. Only in a video that is short can that mean lost frames."""
    if len(times) >= length:
        return float(times[0])
    return listed


def _has_gap_inside(times: np.ndarray, edges: np.ndarray) -> bool:
    """Return whether frames were lost inside one of several episodes with these edges, and not between two."""
    return len(edges) > 2 and not np.isin(gaps(times) + 1, edges).all()


def place_episodes(listings: Mapping[int, Listing], times: np.ndarray, fps: float) -> Placement:
    """Find each episode's frames in a video whose frames have these `times`."""
    episodes = sorted(listings, key=lambda episode: listings[episode].begin)
    entries = [listings[episode] for episode in episodes]
    begins = np.array([entry.begin for entry in entries])
    # If the table's times are row counts at the declared rate and cover every frame, ignore the video's timestamps.
    edges = np.cumsum([0, *(entry.length for entry in entries)])
    if edges[-1] == len(times) and (np.abs(begins * fps - edges[:-1]) < 0.1).all():
        spans = {episode: range(edges[n], edges[n + 1]) for n, episode in enumerate(episodes)}
        starts = dict(zip(episodes, times.take(edges[:-1], mode="clip").tolist(), strict=True))
        if _has_gap_inside(times, edges):
            doubt = "has a gap in its times, and yet a frame for each row"
        else:
            doubt = ""
        return Placement(spans, starts, {}, doubt)

    step = typical_step(times, 1 / fps)
    # A table that begins before the video does counts from the video's first frame.
    origin = times[0] if begins[0] < times[0] - step / 2 else 0.0
    clock = np.append(times, times[-1] + step) - origin

    def frame_at(time: float | np.ndarray) -> np.ndarray:
        """Map times to frames. A time in a gap refers to a lost frame, so it maps to the frame after the gap."""
        later = clock.searchsorted(time - min(step, 1 / fps) / 2).clip(max=len(times))
        return np.maximum(nearest(clock, np.asarray(time)), later)

    firsts = frame_at(begins)
    following = np.unique([*firsts, len(times)])
    limits = following.take(following.searchsorted(firsts, side="right"), mode="clip")
    has_end = np.array([entry.end is not None for entry in entries])
    stops = np.where(has_end, frame_at(np.array([entry.end or 0.0 for entry in entries])), limits)
    inclusive = _ends_are_inclusive(firsts[has_end], stops[has_end], limits[has_end], np.diff(edges)[has_end])
    stops += has_end & inclusive
    spans = {episode: range(firsts[n], min(stops[n], limits[n])) for n, episode in enumerate(episodes)}
    starts = dict(zip(episodes, (begins + origin).tolist(), strict=True))
    if len(episodes) == 1 and not firsts[0]:
        starts[episodes[0]] = _start_alone(times, entries[0].length, entries[0].begin)
        return Placement(spans, starts, {})
    rivals = _rivals(episodes, firsts, stops, limits, np.diff(edges))
    return Placement(spans, starts, rivals, _doubt_at_the_end(entries, clock, int(firsts[-1]), inclusive, fps))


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
        if first < min(reach, limit) and (share_a_start or not stop == limit == first + length):
            rivals |= {episode: holder, holder: episode}
        if min(stop, first + length) > reach:
            reach = min(stop, first + length)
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
        end = last.end + step * inclusive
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
    is_an_episode = round(surplus) >= min(entry.length for entry in entries) / 2 and round(surplus) != len(entries)
    if has_frame_a_row and is_an_episode:  # The table no longer lists the video's last episodes, or does not yet.
        return ""
    return f"ends {round(surplus)} frame(s) after the episode table says"
