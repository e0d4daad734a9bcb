"""A video file, or a folder of them, as episodes."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from ...lit_models.core.errors import UserError, fault_list
from ..video_files import VIDEO_SUFFIXES, index_video, read_frames
from .base import Source


class VideoFiles(Source):
    """Each file is an episode, numbered in the order of the paths. Subfolders count, and hidden files do not."""

    def __init__(self, root: Path, paths: list[Path] | None = None) -> None:
        self.root, self.cameras = root, ["video"]
        self.paths = paths or ([root] if root.is_file() else sorted(p for p in root.rglob("*") if _is_video(p, root)))
        if not self.paths:
            raise UserError(
                f"{root} holds no video files ({', '.join(sorted(VIDEO_SUFFIXES))}) and no meta/info.json. "
                "Give a video file, a folder of videos or a LeRobot data set."
            )
        self.lengths, self.unreadable, rates = {}, {}, []
        for episode, path in enumerate(self.paths):
            try:
                index = index_video(path)
                self.lengths[episode] = index.frames
                rates.append(index.fps)
            except UserError as error:
                self.lengths[episode], self.unreadable[episode] = 0, str(error)
        if not rates:
            self.require_readable()
        self.fps = rates[0]

    def require_readable(self) -> None:
        faults = list(self.unreadable.values())
        if faults:
            raise UserError(
                faults[0] if len(faults) == 1 else fault_list(f"{len(faults)} files are unreadable", faults)
            )

    def check(self, episode: int, view: str) -> int:
        if episode in self.unreadable:
            raise UserError(self.unreadable[episode])
        return 0

    def frames(self, episode: int, view: str, start: int, stop: int) -> Iterator[np.ndarray]:
        return read_frames(self.paths[episode], start, stop)

    def files(self, episode: int, views: Sequence[str]) -> list[Path]:
        return [self.paths[episode]]

    def frame_checksums(self, episode: int, view: str) -> bytes:
        return index_video(self.paths[episode]).checksums.tobytes()


def _is_video(path: Path, root: Path) -> bool:
    hidden = any(part.startswith(".") for part in path.relative_to(root).parts)
    return path.suffix.lower() in VIDEO_SUFFIXES and not hidden and not path.is_dir()
