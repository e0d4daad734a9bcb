"""A video file, or a folder of them, as episodes."""

import os
import unicodedata
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...lit_models.core.errors import UserError, fault_list, warn
from ..formats.text_files import read_object
from ..formats.video_files import VIDEO_SUFFIXES, thread_map
from ..formats.video_index import VideoIndex, index_video
from .base import Source, output_stem, sizes_and_times
from .frame_rates import common_rate, frames_at_rate, read_numbered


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
        if real in seen:
            return False
        if folder.is_symlink():
            is_inside_seen = not seen.isdisjoint(real.parents)
            is_ancestor = folder.parent.resolve().is_relative_to(real)
            if is_inside_seen or is_ancestor:
                return False
        return True

    def unlisted(error: OSError) -> None:
        warn(f"Left out the folder {error.filename}: {error.strerror}.")

    for folder, subfolders, names in os.walk(root, onerror=unlisted, followlinks=True):
        if Path(folder) != root and is_litloom_output(Path(folder), {*subfolders, *names}):
            subfolders.clear()
            continue
        to_enter = []
        for name in sorted(subfolders):
            subfolder = Path(folder, name)
            if not name.startswith(".") and is_new(subfolder):
                seen.add(subfolder.resolve())
                to_enter.append(name)
        subfolders[:] = to_enter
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
    for spelling in (text, unicodedata.normalize("NFC", text), unicodedata.normalize("NFD", text)):
        if (folder / spelling).exists():
            return folder / spelling
    return folder / text


def manifest_folder(manifest: Path, first_listed: str, place: str) -> Path:
    """Return the folder that a manifest's paths start from: its own, or for a link its target's if they are there."""
    if manifest.is_symlink() and not listed_path(manifest.parent, first_listed, place).exists():
        beside_target = manifest.resolve().parent
        if listed_path(beside_target, first_listed, place).exists():
            return beside_target
    return manifest.parent


def source_path(path: str | Path) -> Path:
    """Make a data set's path absolute, resolving links to folders but not a link to a file.

    In a Hugging Face cache every file is a link to a blob, which has neither the file's suffix nor its neighbours.
    """
    path = Path(path).expanduser()
    if path.is_file():
        return path.parent.resolve() / path.name
    return path.resolve()


def unreadable_message(faults: list[str]) -> str:
    if len(faults) == 1:
        return faults[0]
    return fault_list(f"{len(faults)} files are unreadable", faults)


class _Contents(NamedTuple):
    """What opening all the files shows. `picked` has the frames to read of each video that is resampled."""

    fps: float
    indexes: dict[int, VideoIndex]
    picked: dict[int, np.ndarray]
    unreadable: dict[int, str]


class _Lengths(Mapping[int, int]):
    """The episodes' lengths. Listing the episodes opens no video."""

    def __init__(self, source: "VideoFiles") -> None:
        self.source = source

    def __len__(self) -> int:
        return len(self.source.paths)

    def __iter__(self) -> Iterator[int]:
        return iter(range(len(self)))

    def __contains__(self, episode: object) -> bool:
        return episode in range(len(self))

    def __getitem__(self, episode: int) -> int:
        if episode not in self:
            raise KeyError(episode)
        contents = self.source.contents
        if episode in contents.unreadable:
            return 0
        if episode in contents.picked:
            return len(contents.picked[episode])
        return contents.indexes[episode].frames


class VideoFiles(Source):
    """Each file is an episode, numbered in the order of the paths. The files are opened when first needed.

    Args:
        root: A video file, or a folder of them.
        paths: The files, if they are already listed.
        one_rate: Resample all videos by time to their median rate, as a cache needs. Otherwise every frame is read.
    """

    def __init__(self, root: Path, paths: list[Path] | None = None, one_rate: bool = False) -> None:
        self.root = root
        self.cameras = ["video"]
        self.one_rate = one_rate
        if paths:
            self.paths = paths
        elif root.is_file():
            self.paths = [root]
        else:
            self.paths = with_suffix(files_in(root), VIDEO_SUFFIXES)
        if not self.paths:
            raise UserError(
                f"{root} holds no video files ({', '.join(sorted(VIDEO_SUFFIXES))}) and no meta/info.json. "
                "Give a video file, a folder of videos or a LeRobot data set."
            )
        self.lengths = _Lengths(self)  # type: ignore[assignment]

    @cached_property
    def contents(self) -> _Contents:
        indexes: dict[int, VideoIndex] = {}
        unreadable: dict[int, str] = {}
        for episode, found in enumerate(thread_map(self._index_or_fault, self.paths)):
            if isinstance(found, str):
                unreadable[episode] = found
            else:
                indexes[episode] = found
        fps = common_rate(list(indexes.values()))
        picked = {}
        if self.one_rate:
            for episode, index in indexes.items():
                try:
                    frames = self._resampled(episode, index, fps)
                except UserError as error:
                    unreadable[episode] = str(error)
                    continue
                if frames is not None:
                    picked[episode] = frames
        if picked:
            warn(
                f"{len(picked)} video(s) of {self.root} have another or a variable frame rate, such as "
                f"{self.paths[min(picked)]}. They are read at {fps:.4g} frames a second, by skipping or repeating some."
            )
        return _Contents(fps, indexes, picked, dict(sorted(unreadable.items())))

    @cached_property
    def fps(self) -> float:  # type: ignore[override]
        return self.contents.fps

    @cached_property
    def unreadable(self) -> dict[int, str]:  # type: ignore[override]
        return self.contents.unreadable

    @property
    def indexes(self) -> dict[int, VideoIndex]:
        return self.contents.indexes

    def _resampled(self, episode: int, index: VideoIndex, fps: float) -> np.ndarray | None:
        """Return the frames to read at the rate `fps`, or None for all of them."""
        frames = frames_at_rate(index, fps)
        if frames is not None and len(np.unique(frames)) < 0.49 * len(frames):
            raise UserError(
                f"{self.paths[episode]} has too few frames, or too long a pause, to be read at the data set's "
                f"{fps:.4g} frames a second: most would be repeats. Leave it out, or give such videos their own folder "
                "and cut out their pauses."
            )
        return frames

    def _index_or_fault(self, path: Path) -> VideoIndex | str:
        try:
            return self._index(path)
        except UserError as error:
            return str(error)

    def _index(self, path: Path) -> VideoIndex:
        return index_video(path, checksums=False)

    def has_readable_file(self) -> bool:
        return any(isinstance(self._index_or_fault(path), VideoIndex) for path in self.paths)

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
        self.check(episode, view)
        path = self.paths[episode]
        if episode in self.contents.picked:
            numbers = self.contents.picked[episode][start:stop:step]
            return read_numbered(self.read_video, path, numbers, self.indexes[episode])
        return self.read_video(path, start, stop, step, self.indexes[episode])

    def rate(self, episode: int) -> float:
        if self.one_rate:
            return self.fps
        return self.indexes[episode].fps

    def label(self, episode: int, view: str) -> str:
        return output_stem(episode, self.paths[episode].stem[:80])

    def files(self, episode: int, views: Sequence[str]) -> list[Path]:
        return [self.paths[episode]]

    def stamp(self, episode: int, views: Sequence[str]) -> list[int]:
        """Open no video. All the videos together decide the rate, so the stamp includes a checksum of them all."""
        return [self._checksum_of_videos, *sizes_and_times(self.files(episode, views))]

    @cached_property
    def _checksum_of_videos(self) -> int:
        if not self.one_rate:
            return 0
        return zlib.crc32(repr(sizes_and_times(self.paths)).encode())

    def frame_checksums(self, episode: int, view: str) -> bytes:
        self.check(episode, view)
        frames = self.contents.picked.get(episode, slice(None))
        return index_video(self.paths[episode]).fingerprint(frames)

    def recorded_checksums(self, episode: int, view: str) -> bytes:
        if episode not in self.contents.picked:
            return self.frame_checksums(episode, view)
        return index_video(self.paths[episode]).fingerprint(slice(None))
