"""Locating a LeRobot episode's frames in a video file. The metadata gives only timestamps, not frame indices."""

import zlib
from contextlib import suppress
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ....lit_models.core.errors import UserError
from ...formats.video_index import index_video, size_and_mtime
from ..frame_rates import is_same_rate, typical_step
from .layout import LeRobotLayout
from .matching import is_proportional
from .placement import Listing, has_gap_inside, place_episodes, start_alone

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


class Segments:
    """Finds one camera's segments. In v3.0 each camera's files and timestamps are independent of the data files."""

    def __init__(self, layout: LeRobotLayout, view: str) -> None:
        self.layout = layout
        self.view = view
        self._paths: dict[int, Path] = {}
        self._listings: dict[Path, dict[int, Listing]] = {}
        self._checksums: dict[Path, int] = {}
        self._found: dict[int, Segment | str] = {}
        if layout.shared_files:
            self._read_listings()

    def _read_listings(self) -> None:
        for episode, row in self.layout.rows.items():
            begin = self.layout.place(episode, f"videos/{self.view}/from_timestamp")
            end = self.layout.place(episode, f"videos/{self.view}/to_timestamp")
            if begin is None or (end == begin and row["length"] > 1):
                continue
            path = self.layout.video_path(episode, self.view)
            self._paths[episode] = path
            listings = self._listings.setdefault(path, {})
            listings[episode] = Listing(begin, end, row["length"])

    def __getitem__(self, episode: int) -> Segment:
        if not self.layout.shared_files:
            return _whole_file(self.layout.video_path(episode, self.view), self.layout.rows[episode]["length"])
        if episode in self._paths:
            if episode not in self._found:
                self._found.update(self._look_up(self._paths[episode]))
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
        if self.layout.shared_files:
            found = self._untimed[episode]
            if isinstance(found, Segment):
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
        placement = place_episodes(listings, index_video(path).seconds(), self.layout.fps)
        found: dict[int, Segment | str] = {}
        for episode, span in placement.spans.items():
            if placement.doubt:
                found[episode] = (
                    f"{path} {placement.doubt}, so any of its episodes may be shifted. Download or record the video "
                    f"again. If you know which episode lost or gained the frames, correct the {self._columns}."
                )
            else:
                found[episode] = Segment(path, span.start, len(span), placement.starts[episode])
        if not placement.rivals:
            return found
        unused = self._note_on_unused_file()
        for episode, rival in placement.rivals.items():
            found[episode] = (
                f"episodes {min(episode, rival)} and {max(episode, rival)} claim the same frames of {path}."
                f"{unused} Correct their {self._columns}."
            )
        return found

    def _note_on_unused_file(self) -> str:
        """Name a video that no episode is listed under, since one of two rivals may belong there."""
        for file in self.layout.numbered_files("video_path", self.view):
            if file not in self._listings:
                return f" No episode is listed under {file}."
        return ""

    @cached_property
    def _untimed(self) -> dict[int, Segment | str]:
        """Locate the episodes that have no times. Counting frames must put all others where their times do."""
        counted = self._locate_by_length()
        if all(self._is_at(episode, counted[episode]) for episode in self._paths):
            return counted
        faults: dict[int, Segment | str] = {}
        for episode in self.layout.rows:
            if episode not in self._paths:
                faults[episode] = (
                    f"the {self._columns} name no frames for episode {episode}. "
                    "Leave it out, or add its video and fill them in."
                )
        return faults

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
            if len(episodes) == 1 and len(paths) == 1:
                return {episodes[0]: _whole_file(paths[0], lengths[0])}
            for path in paths:
                times = index_video(path).seconds()
                low = len(found)
                end = edges[low] + len(times)
                high = int(edges.searchsorted(end))
                fits = high < len(edges) and edges[high] == end
                if fits and path == paths[-1] and high < len(lengths):
                    # Either the later files are not downloaded, or this one lacks an episode or has another rate.
                    has_rate = is_same_rate(1 / typical_step(times, 1 / self.layout.fps), self.layout.fps)
                    fits = has_rate and lengths[high] not in lengths[low:high]
                if not fits or has_gap_inside(times, edges[low : high + 1] - edges[low]):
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
    return Segment(path, 0, len(times), start_alone(times, length, 0.0))
