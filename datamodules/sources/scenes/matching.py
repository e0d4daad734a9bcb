"""Finding the photographs or the video that a camera file is of, and the picture of each pose."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache, cached_property
from itertools import groupby
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np

from ....lit_models.core.errors import UserError
from ...formats.cameras.files import read_cameras
from ...formats.cameras.frames import PosedFrame, natural_key
from ...formats.cameras.realestate import video_id
from ...formats.image_files import IMAGE_SUFFIXES, stored_layout
from ...formats.video_files import VIDEO_SUFFIXES, read_frames
from ...formats.video_index import index_video
from ..files import listed_path, with_suffix
from ..frame_rates import nearest, typical_step
from .footage import Photographs, PosedFootage, VideoFrames

IMAGE_FOLDERS = ("images", "images_2", "images_4", "images_8", "input")
"""Where tools keep a scene's photographs, from the largest. 3D Gaussian splatting keeps the distorted ones in input."""
MODEL_FOLDERS = ("colmap", "distorted")


class NoPictures(UserError):
    """A RealEstate10K file's video is not there. Many of that data set's videos can no longer be downloaded."""


class Matched(NamedTuple):
    """The footage of a camera file, and how many of its poses lack a picture."""

    footage: list[PosedFootage]
    missing: int = 0


def match(path: Path, downloads: "Downloads") -> Matched:
    if path.suffix.lower() == ".txt" and path.is_file():
        return Matched([_match_by_time(path, downloads)])
    return _NamedPictures(path).match()


def scene_folder(path: Path) -> Path:
    """Return the folder of the scene that has this transforms.json, or this COLMAP model."""
    if path.is_file():
        return path.parent
    folder = path
    if path.parent.name == "sparse":
        folder = path.parent.parent
    elif path.name == "sparse" or not _has_pictures(path):
        folder = path.parent
    if folder.name in MODEL_FOLDERS and not _has_pictures(folder):
        return folder.parent
    return folder


def _has_pictures(folder: Path) -> bool:
    entries = list(folder.iterdir())
    return any(entry.name in IMAGE_FOLDERS for entry in entries) or bool(
        with_suffix(entries, IMAGE_SUFFIXES | VIDEO_SUFFIXES)
    )


class _NamedPictures:
    """COLMAP and transforms.json name their pictures."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.folder = scene_folder(path)
        self.places = cache(self._places)

    def _places(self, name: str) -> dict[Path, Path]:
        """Return the files that a name may mean, by the folder that it is then relative to, from the likeliest."""
        if self.path.is_dir():
            folders = [self.folder / folder for folder in IMAGE_FOLDERS] + [self.folder]
            names = dict.fromkeys(folders, name)
        else:
            names = {self.folder: name}
            names |= {self.folder / folder: name.removeprefix("images/") for folder in IMAGE_FOLDERS}
        found = {folder: self._file(folder, own) for folder, own in names.items()}
        return {folder: file for folder, file in found.items() if file is not None}

    def _file(self, folder: Path, name: str) -> Path | None:
        """Blender's names have no suffix."""
        file = listed_path(folder, name, str(self.path))
        spellings = [file]
        if file.suffix.lower() not in IMAGE_SUFFIXES:
            spellings += [file.parent / f"{file.name}{suffix}" for suffix in sorted(IMAGE_SUFFIXES, reverse=True)]
        return next((spelling for spelling in spellings if spelling.is_file()), None)

    def _size(self, name: str) -> tuple[int, int]:
        for file in self.places(name).values():
            height, width, _ = stored_layout(file)
            return height, width
        return self._size_of_others

    @cached_property
    def _size_of_others(self) -> tuple[int, int]:
        """A frame without a photograph is either in the video or left out."""
        for video in self._videos:
            height, width, _ = next(read_frames(video, 0, 1)).shape
            return height, width
        return 2**20, 2**20

    @cached_property
    def _videos(self) -> list[Path]:
        return with_suffix(sorted(self.folder.glob("[!.]*")), VIDEO_SUFFIXES)

    def match(self) -> Matched:
        frames = read_cameras(self.path, self._size)
        files = self._photographs(frames)
        if not files and len(self._videos) == 1:
            return Matched([_match_by_number(self.path, frames, self._videos[0])])
        if 2 * len(files) <= len(frames):
            absent = next(frame.name for frame in frames if frame.name not in files)
            raise UserError(
                f"{self.folder} has {len(files)} of the {len(frames)} pictures that {self.path} names, and lacks "
                f"{absent}. Put them in its folder images, or put one video of the scene there."
            )
        present = [frame for frame in frames if frame.name in files]
        footage = []
        for _, of_camera in groupby(sorted(present, key=_camera_folder), _camera_folder):  # A rig has several.
            own = list(of_camera)
            footage.append(PosedFootage(self.path, own, Photographs([files[frame.name] for frame in own])))
        return Matched(footage, len(frames) - len(present))

    def _photographs(self, frames: Sequence[PosedFrame]) -> dict[str, Path]:
        """Return the photographs by name. They all come from one folder, since another's may be undistorted."""
        by_folder: dict[Path, dict[str, Path]] = defaultdict(dict)
        for frame in frames:
            for folder, file in self.places(frame.name).items():
                by_folder[folder][frame.name] = file
        if not by_folder and self.path.is_dir():
            by_folder = self._in_other_folder(frames)
        return max(by_folder.values(), key=len, default={})

    def _in_other_folder(self, frames: Sequence[PosedFrame]) -> dict[Path, dict[str, Path]]:
        by_folder = {}
        for folder in sorted(self.folder.glob("[!.]*/")):
            found = {frame.name: file for frame in frames if (file := self._file(folder, frame.name))}
            if found:
                by_folder[folder] = found
        if len(by_folder) > 1:
            names = ", ".join(folder.name for folder in by_folder)
            raise UserError(f"{self.folder} has the pictures of {self.path} in {names}. Rename the right one images.")
        return by_folder


def _camera_folder(frame: PosedFrame) -> str:
    return str(PurePosixPath(frame.name).parent)


def _match_by_number(path: Path, frames: Sequence[PosedFrame], video: Path) -> PosedFootage:
    """Take the numbers in the names for the video's frames, but only if they reach from its first frame to its last."""
    index = index_video(video, checksums=False)
    digits = [re.findall(r"[0-9]{1,9}", PurePosixPath(frame.name).stem) for frame in frames]
    if all(digits):
        numbers = np.array([int(own[-1]) for own in digits])
        steps = np.diff(numbers)
        step = steps.min() if len(steps) else 1
        covered = numbers[-1] - numbers[0]
        if numbers[0] <= 1 and step > 0 and index.frames - step <= covered < index.frames:
            return PosedFootage(path, frames, VideoFrames(video, numbers - numbers[0]), index.fps / step)
    raise UserError(
        f"{path} names the pictures {frames[0].name} to {frames[-1].name}, and {video} has {index.frames} frames, so "
        "it is not clear which frames those are. Put the pictures that were extracted in a folder images beside it."
    )


class Downloads:
    """The videos and the folders of photographs among some files, by their names."""

    def __init__(self, files: Iterable[Path]) -> None:
        self.videos: dict[str, list[Path]] = defaultdict(list)
        self.photographs: dict[str, dict[Path, list[Path]]] = defaultdict(lambda: defaultdict(list))
        for file in files:
            if file.suffix.lower() in VIDEO_SUFFIXES:
                self.videos[file.stem].append(file)
            elif file.suffix.lower() in IMAGE_SUFFIXES:
                self.photographs[file.parent.name][file.parent].append(file)


def _match_by_time(path: Path, downloads: Downloads) -> PosedFootage:
    folders = downloads.photographs.get(path.stem, {})
    videos = downloads.videos.get(path.stem) or downloads.videos.get(video_id(path) or "", [])
    found = list(folders) or videos
    if not found:
        raise NoPictures(
            f"{path} has no pictures. Give a folder that also holds {path.stem}.mp4, the whole video under its YouTube "
            f"id, or a folder {path.stem} of photographs that are named by their times."
        )
    if len(found) > 1:
        raise UserError(f"{path} may be of {found[0]} or of {found[1]}. Keep one.")
    frames = read_cameras(path, lambda _: (1, 1))
    seconds = np.array([frame.seconds for frame in frames])
    fps = 1 / typical_step(seconds, default=1)
    if folders:
        return PosedFootage(path, frames, _photographs_at(path, frames, folders[found[0]]), fps)
    is_whole_video = videos[0].stem != path.stem
    return PosedFootage(path, frames, _frames_at(path, seconds, videos[0], is_whole_video), fps)


def _photographs_at(path: Path, frames: Sequence[PosedFrame], files: Sequence[Path]) -> Photographs:
    by_time = {int(file.stem): file for file in files if file.stem.isdecimal()}
    absent = [frame.name for frame in frames if int(frame.name) not in by_time]
    if not absent:
        return Photographs([by_time[int(frame.name)] for frame in frames])
    is_numbered = len(absent) >= len(frames) - 1  # A time of 0 may be among the numbers.
    if is_numbered and len(files) == len(frames):
        return Photographs(sorted(files, key=lambda file: natural_key(file.name)))
    raise UserError(
        f"{files[0].parent} has {len(files)} pictures for the {len(frames)} poses of {path}, and none for the time "
        f"{absent[0]}. Name each by its time in microseconds."
    )


def _frames_at(path: Path, seconds: np.ndarray, video: Path, is_whole_video: bool) -> VideoFrames:
    """Return the frames at these times, in the whole video or in one that was cut to them."""
    times = index_video(video, checksums=False).seconds()
    times = times - times[0]
    step = typical_step(times, default=1)
    is_cut = not is_whole_video and abs(times[-1] - np.ptp(seconds)) < 1.5 * step
    if not is_whole_video and len(times) == len(seconds):
        return VideoFrames(video, np.arange(len(times)))
    wanted = seconds - seconds[0] if is_cut else seconds
    numbers = nearest(times, wanted)
    if np.abs(times[numbers] - wanted).max() > 0.51 * step or (np.diff(numbers) == 0).any():
        raise UserError(
            f"{path} has poses from {seconds[0]:.2f} s to {seconds[-1]:.2f} s, and {video}, which lasts "
            f"{times[-1] + step:.2f} s, lacks a frame for some. Give the whole video at its own rate, or "
            "exactly that part."
        )
    return VideoFrames(video, numbers)
