"""A video file, or a folder of them, as episodes."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from ...lit_models.core.errors import UserError, fault_list
from ..video_files import VIDEO_SUFFIXES, index_video, read_frames
from .base import Source


class VideoFiles(Source):
    """Each file is an episode, numbered in the order of the paths. Subfolders count, and hidden files do not."""

    def __init__(self, root: Path) -> None:
        self.root, self.cameras = root, ["video"]
        self.paths = [root] if root.is_file() else sorted(path for path in root.rglob("*") if _is_video(path, root))
        if not self.paths:
            raise UserError(
                f"{root} holds no video files ({', '.join(sorted(VIDEO_SUFFIXES))}) and no meta/info.json. "
                "Give a video file, a folder of videos or a LeRobot data set."
            )
        self.lengths, faults = {}, []
        for episode, path in enumerate(self.paths):
            try:
                self.lengths[episode] = index_video(path).frames
            except UserError as error:
                faults.append(str(error))
        if faults:
            raise UserError(
                faults[0] if len(faults) == 1 else fault_list(f"{len(faults)} files are unreadable", faults)
            )
        self.fps = index_video(self.paths[0]).fps

    def frames(self, episode: int, view: str, start: int, stop: int) -> Iterator[np.ndarray]:
        return read_frames(self.paths[episode], start, stop)

    def files(self, episode: int, views: Sequence[str]) -> list[Path]:
        return [self.paths[episode]]

    def frame_checksums(self, episode: int, view: str) -> bytes:
        return index_video(self.paths[episode]).checksums.tobytes()


def _is_video(path: Path, root: Path) -> bool:
    hidden = any(part.startswith(".") for part in path.relative_to(root).parts)
    return path.suffix.lower() in VIDEO_SUFFIXES and not hidden and not path.is_dir()
