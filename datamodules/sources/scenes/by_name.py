"""Finding the photographs or the video of a COLMAP model or a transforms.json, which name their pictures."""

import re
from collections.abc import Sequence
from functools import cache, cached_property
from itertools import chain, groupby, pairwise
from pathlib import Path, PurePosixPath

import numpy as np

from ....lit_models.core.errors import UserError
from ...formats.cameras.files import read_cameras
from ...formats.cameras.frames import PosedFrame, natural_key
from ...formats.image_files import IMAGE_SUFFIXES, stored_layout
from ...formats.video_files import VIDEO_SUFFIXES, read_frames
from ...formats.video_index import index_video
from ..files import listed_path, with_suffix
from .footage import Matched, Photographs, PosedFootage, VideoFrames

IMAGE_FOLDERS = ("images", "images_2", "images_4", "images_8")
"""Where tools keep a scene's photographs, from the largest."""
DISTORTED_IMAGES = "input"
"""3D Gaussian splatting keeps here the photographs of its model in the folder distorted."""
LONGEST_GAP = 8
"""An episode ends where more than this many times its usual number of frames have no pose."""
_MODEL_FOLDER = re.compile("sparse|colmap|distorted|^(text|txt|bin)$", re.IGNORECASE)
_OTHER_FORM = re.compile("dense|undistorted|gaussian_splat|nerfstudio", re.IGNORECASE)


def match_by_name(path: Path) -> Matched:
    return _NamedPictures(path).match()


def scene_folder(path: Path) -> Path:
    """Return the folder of the scene that has this transforms.json, or this COLMAP model."""
    if path.is_file():
        return path.parent
    if _has_pictures(path):
        return path
    folder = path.parent
    while _is_model_folder(folder) and not _has_pictures(folder):
        folder = folder.parent
    return folder


def _is_model_folder(folder: Path) -> bool:
    if folder.name.isdecimal():  # Scenes may be numbered too.
        return "sparse" in folder.parent.name
    return _MODEL_FOLDER.search(folder.name) is not None


def _has_pictures(folder: Path) -> bool:
    if any((folder / name).is_dir() for name in IMAGE_FOLDERS):
        return True
    files = chain(folder.glob("[!.]*"), folder.glob("[!.]*/[!.]*"))
    return any(file.suffix.lower() in IMAGE_SUFFIXES | VIDEO_SUFFIXES for file in files)


def shown(footage: PosedFootage) -> set[tuple[Path, str, str]]:
    """Return what identifies each frame, also in an undistorted or a smaller copy of the scene."""
    project = scene_folder(footage.path)
    if project.name.isdecimal() and project.parent.name == "dense":
        project = project.parent
    if _OTHER_FORM.fullmatch(project.name):
        project = project.parent
    names = [PurePosixPath(_within_images(frame.name)) for frame in footage.frames]
    return {
        (project, str(name.parent), name.stem if name.suffix.lower() in IMAGE_SUFFIXES else name.name) for name in names
    }


def _within_images(name: str) -> str:
    """A transforms.json may have a path from another folder, or from another machine."""
    return re.sub("^(.*/)?images(_[0-9])?/", "", name)


class _NamedPictures:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.folder = scene_folder(path)
        self.places = cache(self._places)

    def _names(self, name: str) -> dict[Path, str]:
        """Return the folders that may hold a picture, from the likeliest, and its name within each."""
        names = {} if self.path.is_dir() else {self.folder: name}
        if "distorted" in self.path.relative_to(self.folder).parts:
            names[self.folder / DISTORTED_IMAGES] = name
        else:
            names |= {self.folder / folder: _within_images(name) for folder in IMAGE_FOLDERS}
        names.setdefault(self.folder, name)
        return names

    def _places(self, name: str) -> dict[Path, Path]:
        found = {folder: self._file(folder, own) for folder, own in self._names(name).items()}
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
            return Matched(_match_by_number(self.path, frames, self._videos[0]))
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
            photographs = [files[frame.name] for frame in own]
            for run in _runs(_places_in_folder(photographs)):
                footage.append(PosedFootage(self.path, own[run], Photographs(photographs[run])))
        return Matched(footage, len(frames) - len(present))

    def _photographs(self, frames: Sequence[PosedFrame]) -> dict[str, Path]:
        """Return the photographs by name. They all come from one folder, since another's may be undistorted."""
        by_folder: dict[Path, dict[str, Path]] = {folder: {} for folder in self._names("")}
        for frame in frames:
            for folder, file in self.places(frame.name).items():
                by_folder[folder][frame.name] = file
        if not any(by_folder.values()) and self.path.is_dir():
            by_folder = self._in_other_folder(frames)
        for files in by_folder.values():
            if 2 * len(files) > len(frames):
                return files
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


def _places_in_folder(photographs: Sequence[Path]) -> np.ndarray:
    """Return where each comes among all the pictures of its folder, those without a pose included."""
    folders = {file.parent for file in photographs}
    names = [file.name for folder in folders for file in with_suffix(folder.glob("[!.]*"), IMAGE_SUFFIXES)]
    places = {name: place for place, name in enumerate(sorted(names, key=natural_key))}
    return np.array([places.get(file.name, 0) for file in photographs])


def _runs(numbers: np.ndarray) -> list[slice]:
    """Cut frames with these numbers at each long gap, across which the camera would seem to jump."""
    steps = np.diff(numbers)
    usual = max(1, np.quantile(steps, 0.5, method="lower")) if len(steps) else 1
    starts = 1 + np.flatnonzero(steps > LONGEST_GAP * usual)
    return [slice(start, stop) for start, stop in pairwise([0, *starts.tolist(), len(numbers)])]


def _camera_folder(frame: PosedFrame) -> str:
    return str(PurePosixPath(frame.name).parent)


def _match_by_number(path: Path, frames: Sequence[PosedFrame], video: Path) -> list[PosedFootage]:
    """Take the numbers in the names for the video's frames, but only if they reach from its first frame to its last."""
    index = index_video(video, checksums=False)
    digits = [re.findall(r"[0-9]{1,9}", PurePosixPath(frame.name).stem) for frame in frames]
    if all(digits):
        numbers = np.array([int(own[-1]) for own in digits])
        steps = np.diff(numbers)
        step = steps.min() if len(steps) else 1
        covered = numbers[-1] - numbers[0]
        if numbers[0] <= 1 and step > 0 and index.frames - step <= covered < index.frames:
            numbers = numbers - numbers[0]
            return [
                PosedFootage(path, frames[run], VideoFrames(video, numbers[run]), index.fps / step)
                for run in _runs(numbers)
            ]
    raise UserError(
        f"{path} names the pictures {frames[0].name} to {frames[-1].name}, and {video} has {index.frames} frames, so "
        "it is not clear which frames those are. Put the pictures that were extracted in a folder images beside it."
    )
