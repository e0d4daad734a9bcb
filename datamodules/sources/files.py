"""A video file, or a folder of them, as episodes."""

import os
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from ...lit_models.core.errors import UserError, fault_list, warn
from ..formats.text_files import read_object
from ..formats.video_files import VIDEO_SUFFIXES, thread_map
from ..formats.video_index import VideoIndex, index_video
from .base import Source


def is_litloom_output(folder: Path, entries: Collection[str]) -> bool:
    """Return whether a folder with these entries is a demo's folder, a run's folder, a cache or an export."""
    if "demo.json" in entries or "cache.json" in entries or "litloom.json" in entries:
        return True
    if "config.yaml" in entries and ("checkpoints" in entries or "metrics.csv" in entries):
        return True
    if "config.json" not in entries:
        return False
    try:
        return "litloom" in read_object(folder / "config.json")
    except (UserError, OSError):
        return False


def files_in(root: Path) -> list[Path]:
    """List the files under `root`, sorted by path.

    Symlinked folders are followed. Hidden entries are skipped, and so are the subfolders that litloom wrote.
    """
    found: list[Path] = []
    seen = {root.resolve()}

    def is_new(folder: Path) -> bool:
        """Reject a link to a folder that is already read (duplicate files) or to an ancestor (an endless loop)."""
        real = folder.resolve()
        new = real not in seen
        if folder.is_symlink():
            new = new and seen.isdisjoint(real.parents) and not folder.parent.resolve().is_relative_to(real)
        if new:
            seen.add(real)
        return new

    def unlisted(error: OSError) -> None:
        warn(f"Left out the folder {error.filename}: {error.strerror}.")

    for folder, subfolders, names in os.walk(root, onerror=unlisted, followlinks=True):
        if Path(folder) != root and is_litloom_output(Path(folder), {*subfolders, *names}):
            subfolders.clear()
            continue
        subfolders[:] = [name for name in sorted(subfolders) if not name.startswith(".") and is_new(Path(folder, name))]
        found += [Path(folder, name) for name in names if not name.startswith(".")]
    return sorted(found)


def with_suffix(paths: Iterable[Path], suffixes: Collection[str]) -> list[Path]:
    return [path for path in paths if path.suffix.lower() in suffixes]


def listed_path(folder: Path, text: str, place: str) -> Path:
    """Resolve a path that is listed in a manifest in `folder`."""
    text = text.strip().replace("\\", "/")
    if not text or "\0" in text:
        raise UserError(f"{place}: {text[:80]!r} is not a path. Name a file.")
    # `Path.expanduser` raises for a file such as ~a.mp4.
    text = os.path.expanduser(text)  # noqa: PTH111
    if text.isascii():
        return folder / text
    # macOS stores accents decomposed (NFD) and finds a file under either Unicode form. Linux does not.
    spellings = [folder / text, *(folder / unicodedata.normalize(form, text) for form in ("NFC", "NFD"))]
    return next(filter(Path.exists, spellings), spellings[0])


def unreadable_message(faults: list[str]) -> str:
    return faults[0] if len(faults) == 1 else fault_list(f"{len(faults)} files are unreadable", faults)


class VideoFiles(Source):
    """Each file is an episode, numbered in the order of the paths."""

    def __init__(self, root: Path, paths: list[Path] | None = None) -> None:
        self.root, self.cameras = root, ["video"]
        self.paths = paths or ([root] if root.is_file() else with_suffix(files_in(root), VIDEO_SUFFIXES))
        if not self.paths:
            raise UserError(
                f"{root} holds no video files ({', '.join(sorted(VIDEO_SUFFIXES))}) and no meta/info.json. "
                "Give a video file, a folder of videos or a LeRobot data set."
            )
        self.indexes: dict[int, VideoIndex] = {}
        self.unreadable: dict[int, str] = {}
        self.lengths = dict.fromkeys(range(len(self.paths)), 0)
        for episode, found in enumerate(thread_map(self._index_or_fault, self.paths)):
            if isinstance(found, str):
                self.unreadable[episode] = found
            else:
                self.indexes[episode], self.lengths[episode] = found, found.frames
        self.fps = next((index.fps for index in self.indexes.values()), 0.0)

    def _index_or_fault(self, path: Path) -> VideoIndex | str:
        try:
            return self._index(path)
        except UserError as error:
            return str(error)

    def _index(self, path: Path) -> VideoIndex:
        return index_video(path, checksums=False)

    def require_readable(self) -> None:
        if self.unreadable:
            raise UserError(unreadable_message(list(self.unreadable.values())))

    def check(self, episode: int, view: str) -> int:
        if episode in self.unreadable:
            raise UserError(self.unreadable[episode])
        return 0

    def frames(self, episode: int, view: str, start: int, stop: int) -> Iterator[np.ndarray]:
        return self.every(1, episode, view, start, stop)

    def every(self, step: int, episode: int, view: str, start: int, stop: int) -> Iterator[np.ndarray]:
        return self.read_video(self.paths[episode], start, stop, step, self.indexes.get(episode))

    def rate(self, episode: int) -> float:
        return self.indexes[episode].fps

    def label(self, episode: int, view: str) -> str:
        return f"{episode:06d}_{self.paths[episode].stem[:80]}"

    def files(self, episode: int, views: Sequence[str]) -> list[Path]:
        return [self.paths[episode]]

    def frame_checksums(self, episode: int, view: str) -> bytes:
        return index_video(self.paths[episode]).fingerprint(slice(None))
