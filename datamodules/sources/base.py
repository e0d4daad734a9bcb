"""The interface of a source of episodes."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from ..formats.video_files import read_frames


def output_stem(episode: int, name: str) -> str:
    """Join a number and a name into a file name stem that is valid on every system."""
    return re.sub(r'[<>:"/\\|?*\x00-\x1f]', "_", f"{episode:06d}_{name}")


def sizes_and_times(paths: Iterable[Path]) -> list[int]:
    """List the size, the modification time and the status-change time of each of the files that exists."""
    numbers = []
    for path in paths:
        with suppress(OSError):
            status = path.stat()
            numbers += [status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    return numbers


class Source(ABC):
    """Numbered episodes, each with frames from one or more cameras and a row of controls for every frame.

    Attributes:
        root: The data's path, or None for built-in data.
        fps: Frames per second.
        cameras: The names of all declared cameras.
        lengths: Each episode's number of frames.
        unreadable: The error message for each episode whose file is known to be unreadable.
        read_video: The function that decodes video files.
    """

    root: Path | None
    fps: float
    cameras: list[str]
    lengths: dict[int, int]
    unreadable: Mapping[int, str] = {}
    read_video: Callable[..., Iterator[np.ndarray]] = staticmethod(read_frames)

    # Reading

    @abstractmethod
    def frames(self, episode: int, view: str, start: int, stop: int) -> Iterator[np.ndarray]:
        """Frames `start` to `stop` (exclusive) as RGB uint8 [H,W,3]."""

    def every(self, step: int, episode: int, view: str, start: int, stop: int) -> Iterator[np.ndarray]:
        """Like `frames`, but yield only every `step`-th frame."""
        return islice(self.frames(episode, view, start, stop), 0, None, step)

    def frame_size(self, episode: int, view: str) -> tuple[int, int]:
        """Return the height and width of the camera's first frame in this episode."""
        height, width, _ = next(self.frames(episode, view, 0, 1)).shape
        return height, width

    def seems_colour(self, view: str) -> bool:
        """Return False if the camera's name or description marks it as a depth map, a mask or the like."""
        return True

    def rate(self, episode: int) -> float:
        """Return this episode's frame rate."""
        return self.fps

    def label(self, episode: int, view: str) -> str:
        """Return a file name stem for outputs made from this episode."""
        return output_stem(episode, view)

    def controls(self, episode: int) -> dict[str, np.ndarray]:
        """Return per-frame arrays: `task_index`, and `action`, `w2c` and `intrinsic` if the source has them.

        The action in row t is taken after frame t is seen. `intrinsic` is normalised by the frame's width and height.
        """
        return {"task_index": np.zeros(self.lengths[episode], np.int64)}

    def action_names(self) -> list[str] | None:
        """Return a name for each dimension of the action vector, if known."""
        return None

    def tasks(self) -> dict[int, str]:
        """Each task's text by its index, ascending."""
        return {}

    # Finding and checking the files

    def has(self, episode: int, view: str) -> bool:
        """Return whether this camera's file for the episode exists. A partial download lacks some."""
        return True

    def is_downloaded(self, episode: int, views: Sequence[str]) -> bool:
        """Return whether the files of these cameras and of the controls all exist."""
        return all(self.has(episode, view) for view in views)

    def require_readable(self) -> None:  # noqa: B027
        """Raise a `UserError` that lists the files known to be unreadable, if there are any."""

    def check(self, episode: int, view: str) -> int:
        """Raise `UserError` if frames are missing, without decoding any. Return the number of surplus frames."""
        return 0

    def cut_to_shortest(self, episode: int, views: Sequence[str]) -> None:  # noqa: B027
        """Truncate the episode to its shortest camera video."""

    def rows_cut(self, episode: int) -> int:
        """Return the number of rows that `cut_to_shortest` removed."""
        return 0

    def expected_file(self, view: str) -> Path | None:
        """Return the expected path of the camera's first file, for error messages."""
        return None

    def files(self, episode: int, views: Sequence[str]) -> list[Path]:
        """The files that the episode is read from."""
        return []

    # Recognising an episode

    def frame_checksums(self, episode: int, view: str) -> bytes:
        """Return bytes that change whenever the episode's frames do, and are far cheaper to get than decoding."""
        return b""

    def recorded_checksums(self, episode: int, view: str) -> bytes:
        """Like `frame_checksums`, but of all the recorded frames, even if the episode is read at a lower rate."""
        return self.frame_checksums(episode, view)

    def scene(self, episode: int) -> str | None:
        """Return a hash that the episodes of one scene share, so that they are held out together, or None."""
        return None

    def settings(self) -> dict[str, Any]:
        """Return what a cache records about the source, besides its path."""
        return {"fps": self.fps}

    def stamp(self, episode: int, views: Sequence[str]) -> list[int]:
        """Return the length, and the files' sizes and times. While these stay the same, so does the content.

        A file's status-change time shows that it was replaced, even by one of the same size and modification time.
        """
        return [self.lengths[episode], *sizes_and_times(self.files(episode, views))]
