"""Locating a LeRobot episode's frames in a video file. The metadata gives only timestamps, not frame indices."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...lit_models.core.checkpoint import require_real_file
from ...lit_models.core.errors import UserError
from ..formats.video_index import index_video
from .lerobot_layout import Layout


class Segment(NamedTuple):
    """The `frames` frames of a video file, from `first` on, that belong to an episode."""

    path: Path
    first: int
    frames: int


class Listing(NamedTuple):
    """The episode table's entry for an episode in a shared video: its start and end in seconds, and its row count."""

    begin: float
    end: float | None
    length: int


class Segments:
    """Finds one camera's segments. In v3.0 each camera's files and timestamps are independent of the data files."""

    def __init__(self, layout: Layout, view: str) -> None:
        self.layout, self.view = layout, view
        self._listings: dict[Path, dict[int, Listing]] = {}
        self._found: dict[int, Segment | str] = {}
        for episode, row in layout.rows.items() if layout.shared_files else ():
            begin, end = (layout.place(episode, f"videos/{view}/{key}_timestamp") for key in ("from", "to"))
            if begin is not None:
                listings = self._listings.setdefault(layout.video_path(episode, view), {})
                listings[episode] = Listing(begin, end, row["length"])

    def listing(self, episode: int) -> Listing | None:
        return self._listings.get(self.layout.video_path(episode, self.view), {}).get(episode)

    def __getitem__(self, episode: int) -> Segment:
        path = self.layout.video_path(episode, self.view)
        if not self.layout.shared_files:
            return Segment(path, 0, index_video(path).frames)
        if episode not in self._found:
            require_real_file(path)
            self._found |= self._look_up(path) if self.listing(episode) else self._locate_by_length()
        if isinstance(found := self._found[episode], str):
            raise UserError(found)
        return found

    def _look_up(self, path: Path) -> dict[int, Segment | str]:
        listings, times = self._listings[path], index_video(path).seconds()
        if lost := lost_at_the_start(listings, times):
            doubt = (
                f"{path} is {lost} frame(s) short, and its clock starts just as late. It lost its first frames or its "
                "last, so no episode in it can be placed. Download or record the video again."
            )
            return dict.fromkeys(listings, doubt)
        spans, rivals = place_episodes(listings, times, self.layout.fps)
        files = self.layout.numbered_files("video_path", self.view) if rivals else []
        unused = next((f" No episode is listed under {file}." for file in files if file not in self._listings), "")
        return {episode: Segment(path, span.start, len(span)) for episode, span in spans.items()} | {
            episode: f"episodes {min(episode, rival)} and {max(episode, rival)} claim the same frames of {path}."
            f"{unused} Correct their videos/{self.view} columns in {self.layout.root / 'meta/episodes'}."
            for episode, rival in rivals.items()
        }

    def _locate_by_length(self) -> dict[int, Segment | str]:
        """Locate the episodes without timestamps, assuming that they are stored back to back in the camera's files."""
        paths, first = self.layout.numbered_files("video_path", self.view), 0
        segments: dict[int, Segment | str] = {}
        for episode, row in self.layout.rows.items():
            if first >= index_video(paths[0]).frames and len(paths) > 1:
                if first > index_video(paths[0]).frames:
                    break
                paths, first = paths[1:], 0
            frames = max(0, min(row["length"], index_video(paths[0]).frames - first))
            segments |= {} if self.listing(episode) else {episode: Segment(paths[0], first, frames)}
            first += row["length"]
        if len(paths) > 1 or first < index_video(paths[0]).frames:
            raise UserError(
                f"{paths[0]} has {index_video(paths[0]).frames} frames and its episodes have {first}, and the "
                f"episode table has no videos/{self.view}/from_timestamp to place them by. Repair the table."
            )
        return segments


def nearest(times: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """For each wanted time, return the index of the nearest of the ascending `times`."""
    return ((times[1:] + times[:-1]) / 2).searchsorted(wanted)


def lost_at_the_start(listings: Mapping[int, Listing], times: np.ndarray) -> int:
    """Return how many frames seem to be missing from the start of a file, judging by its timestamps.

    This is nonzero only if the file ends when the table says. A file whose timestamps are merely offset would end
    later.
    """
    if len(times) < 2 or len(times) >= sum(listing.length for listing in listings.values()):
        return 0
    interval = float(np.median(np.diff(times)))
    first, last = (pick(listings.values(), key=lambda listing: listing.begin) for pick in (min, max))
    ends_alike = abs(last.begin + (last.length - 1) * interval - times[-1]) < interval / 2
    return max(0, round((times[0] - first.begin) / interval)) if ends_alike else 0


def place_episodes(
    listings: Mapping[int, Listing], times: np.ndarray, fps: float
) -> tuple[dict[int, range], dict[int, int]]:
    """Return each episode's frame range in a video with frame `times`, and a map between episodes that overlap."""
    episodes = sorted(listings, key=lambda episode: listings[episode].begin)
    begins, lengths = (np.array([listings[episode][field] for episode in episodes]) for field in (0, 2))
    # If the table's times are row counts at the declared rate and cover every frame, ignore the video's timestamps.
    edges = np.cumsum([0, *lengths]).tolist()
    if edges[-1] == len(times) and (np.abs(begins * fps - edges[:-1]) < 0.1).all():
        return {episode: range(*edges[n : n + 2]) for n, episode in enumerate(episodes)}, {}

    interval = float(np.median(np.diff(times))) if len(times) > 1 else 1 / fps
    clock = np.append(times, times[-1] + interval)
    if begins[0] < times[0] - interval / 2:  # The video starts late, and the table counts from its first frame.
        clock -= times[0]

    def frame_at(wanted: np.ndarray) -> np.ndarray:
        """Map times to frames. A time in a gap refers to a lost frame, so it maps to the frame after the gap."""
        later = clock.searchsorted(wanted - interval / 2).clip(max=len(times))
        return np.maximum(nearest(clock, wanted), later)

    firsts = frame_at(begins).tolist()
    starts = np.unique([*firsts, len(times)])
    limits = starts[starts.searchsorted(firsts, side="right").clip(max=len(starts) - 1)].tolist()
    ends = [listings[episode].end for episode in episodes]
    stops = [limit if end is None else int(frame_at(np.array(end))) for end, limit in zip(ends, limits, strict=True)]
    # Some writers give the last frame's time as the end. In such a file no episode ends where the next one starts.
    inclusive = not any(stop == limit and end is not None for stop, limit, end in zip(stops, limits, ends, strict=True))

    spans, rivals, claims = {}, dict[int, int](), Counter(first for first in firsts if first < len(times))
    merged, reach, holder = max(claims.values(), default=0) > 1, 0, -1
    for episode, first, stop, limit, length in zip(episodes, firsts, stops, limits, lengths.tolist(), strict=True):
        stop += (inclusive and stop - first < length) or (inclusive and stop + 1 == limit)
        spans[episode] = range(first, min(stop, limit))
        # An episode that lost frames overlaps the next one, which is still valid if it exactly fills its own range.
        if first < reach and (merged or not stop == limit == first + length):
            rivals |= {episode: holder, holder: episode}
        if min(stop, first + length) > reach:
            reach, holder = min(stop, first + length), episode
    return spans, rivals


def frames_of_rows(
    times: np.ndarray, length: int, frame_index: np.ndarray | None, timestamp: np.ndarray | None
) -> np.ndarray | None:
    """Match `length` rows to a segment that has more frames, at `times`. Return the indices, or None if ambiguous.

    Rows may have been dropped, or recorded at a lower rate. Wall-clock timestamps drift, so they are used only if each
    is close to a frame's time, if `frame_index` agrees, or if they span a much longer video.
    """
    in_order, by_time, doubt = np.arange(length), None, False
    if timestamp is not None:
        times, interval = times - times[0], np.median(np.diff(times))
        frames, steps = nearest(times, timestamp), np.diff(timestamp)
        close = np.abs(times[frames] - timestamp).max() < interval / 4
        spanning = len(times) > 1.25 * length + 2 and abs(timestamp[-1] - times[-1]) < 2 * times[-1] / length
        if (np.diff(frames) > 0).all() and (close or spanning or np.array_equal(frames, frame_index)):  # type: ignore[arg-type]
            by_time = frames
        lost_frames = (np.diff(times[:length]) > 1.75 * np.maximum(steps, interval)).any()
        doubt = lost_frames or spanning or (timestamp[0] > 2 * interval and timestamp[-1] < times[-1] + interval)
    if frame_index is None or any(np.array_equal(frame_index, in_order + first) for first in (0, 1)):
        return by_time if by_time is not None or doubt else in_order
    fits = (np.diff(frame_index) > 0).all() and 0 <= frame_index[0] <= frame_index[-1] < len(times)
    if by_time is None:
        return frame_index.astype(np.int64) if fits else None
    return by_time if not fits or np.array_equal(by_time, frame_index) else None
