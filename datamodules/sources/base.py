"""The interface of a source of episodes."""

import hashlib
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from ...lit_models.core.errors import UserError
from ...lit_models.encoding.composite import DEFAULT_VIEWS, QUADRANTS
from ..fingerprints import camera_fingerprints, control_fingerprints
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

    def settings(self) -> dict[str, Any]:
        """Return what a cache records about the source, besides its path."""
        return {"fps": self.fps}

    def stamp(self, episode: int, views: Sequence[str]) -> list[int]:
        """Return the length, and the files' sizes and times. While these stay the same, so does the `digest`.

        A file's status-change time shows that it was replaced, even by one of the same size and modification time.
        """
        return [self.lengths[episode], *sizes_and_times(self.files(episode, views))]

    def digest(self, episode: int, views: Sequence[str], controls: dict[str, np.ndarray] | None = None) -> str:
        """Hash the episode's content. Copying the data set or appending to a shared file does not change the hash."""
        digest = hashlib.sha256()
        for view in views:
            digest.update(self.frame_checksums(episode, view))
        if not controls:
            controls = self.controls(episode)
        for key in sorted(controls):
            digest.update(controls[key].tobytes())
        return digest.hexdigest()[:32]

    def fingerprints(
        self, episode: int, views: Sequence[str], controls: dict[str, np.ndarray] | None = None
    ) -> list[str]:
        """Return the hashes that recognise the episode in a stored split. See `datamodules/fingerprints.py`."""
        cameras = []
        if views:
            cameras = camera_fingerprints([self.frame_checksums(episode, view) for view in views])
        if controls is None:
            try:
                controls = self.controls(episode)
            except UserError:  # A VAE trains without them.
                return cameras
        return cameras + control_fingerprints(controls)

    # Checking the user's choice of cameras and episodes

    def available_views(self) -> list[str]:
        """The cameras that have files."""
        available = []
        for view in self.cameras:
            if any(self.has(episode, view) for episode in self.lengths):
                available.append(view)
        return available

    def require_views(self, views: Sequence[str]) -> None:
        available = self.available_views()
        if not available:
            looked = ""
            if self.cameras and self.expected_file(self.cameras[0]):
                looked = f" The first should be {self.expected_file(self.cameras[0])}."
            raise UserError(
                f"{self.root} has no files for any camera ({', '.join(self.cameras)}).{looked} Download or move them."
            )
        for view in views:
            if view in available:
                continue
            if view in self.cameras:
                fault = f"has no files, such as {self.expected_file(view)},"
            else:
                fault = "is not a camera"
            raise UserError(f"{view} {fault} in {self.root or 'the room'}. Choose from: {', '.join(available)}.")

    def resolve_views(self, given: Sequence[str], flag: str) -> list[str]:
        """Choose the cameras to tile into a cached frame: by default the standard head and wrists, or the only one."""
        available = self.available_views()
        if given:
            views = list(given)
        elif set(DEFAULT_VIEWS) <= set(available):
            views = list(DEFAULT_VIEWS)
        else:
            views = available
        self.require_views(views)
        if not given and len(views) > 1 and views != list(DEFAULT_VIEWS):
            raise UserError(f"{self.root} has several cameras. Choose one to four with {flag}: {', '.join(views)}.")
        if len(views) > len(QUADRANTS) or len(set(views)) < len(views):
            raise UserError(f"{flag} takes one to four different cameras, not {', '.join(views)}.")
        return views

    def choose(self, episodes: Iterable[int] | None, flag: str) -> list[int]:
        """Return these episodes sorted, or all episodes if None. Raise `UserError` for an unknown one."""
        if episodes is None:
            return sorted(self.lengths)
        chosen = sorted(set(episodes))
        unknown = [episode for episode in chosen if episode not in self.lengths]
        if unknown:
            raise UserError(
                f"{self.root} has no episode {', '.join(map(str, unknown[:10]))}. It lists {len(self.lengths)}, "
                f"numbered {min(self.lengths)} to {max(self.lengths)}; choose among them with {flag}."
            )
        return chosen
