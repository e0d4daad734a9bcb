"""Videos and images for the VAE: a file, a folder, or a manifest whose lines have `video` or `image`."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ...lit_models.core.errors import UserError, warn
from ..fingerprints import file_sample
from ..formats.image_files import IMAGE_SUFFIXES, open_image, read_image
from ..formats.text_files import RECORD_SUFFIXES, read_records
from ..formats.video_files import VIDEO_SUFFIXES
from ..formats.video_index import VideoIndex
from .files import VideoFiles, files_in, listed_path, manifest_folder, with_suffix

IMAGE_SAMPLE_BYTES = 2**16
"""How much of an image file identifies it. Reading a million images whole would delay the start by many minutes."""
_NOT_READ = frozenset({".heic", ".heif", ".jxl", ".exr", ".dng", ".vob", ".rm", ".h264", ".hevc"})
_KINDS = {"video": "video", "video_path": "video", "image": "image", "image_path": "image"}


def is_manifest(path: Path) -> bool:
    return path.suffix.lower() in RECORD_SUFFIXES and path.is_file()


def list_media(path: Path) -> dict[str, list[Path]]:
    """The files at `path`, under "video" and "image"."""
    if not path.exists():
        raise UserError(f"{path} does not exist. Give a video, an image, a folder, a manifest or a LeRobot data set.")
    if is_manifest(path):
        return _read_manifest(path)
    if path.is_file():
        if path.suffix.lower() in IMAGE_SUFFIXES:
            return {"video": [], "image": [path]}
        return {"video": [path], "image": []}
    files = files_in(path)
    found = {"video": with_suffix(files, VIDEO_SUFFIXES), "image": with_suffix(files, IMAGE_SUFFIXES)}
    if not any(found.values()):
        raise UserError(
            f"{path} holds no video files or images ({', '.join(sorted(VIDEO_SUFFIXES | IMAGE_SUFFIXES))}) and no "
            "meta/info.json. Give a video, an image, a folder of them, a manifest or a LeRobot data set."
        )
    others = with_suffix(files, _NOT_READ)
    if others:
        warn(f"Left out {len(others)} file(s) in formats that are not read, such as {others[0]}. Convert them.")
    return found


def _named_file(line: Mapping[str, Any], place: str) -> tuple[str, str]:
    """Return the kind of the file that a manifest's line names, and its path as written."""
    keys = [key for key in line if key in _KINDS and line[key] != ""]
    if not keys:
        fault = "names no file"
    elif len(keys) > 1:
        fault = "names two files"
    else:
        kind = _KINDS[keys[0]]
        text = line[keys[0]]
        if isinstance(text, str):
            return kind, text
        fault = f"its {kind} is not a path"
    raise UserError(f'{place}: {fault}. A line is {{"video": path}} or {{"image": path}}.')


def _read_manifest(path: Path) -> dict[str, list[Path]]:
    records = read_records(path)
    if not records:
        raise UserError(f"{path} lists no videos or images.")
    listed: dict[str, list[Path]] = {"video": [], "image": []}
    folder = None
    for place, line in records:
        kind, text = _named_file(line, place)
        if folder is None:
            folder = manifest_folder(path, text, place)
        listed[kind].append(listed_path(folder, text, place))
    distinct = {kind: list(dict.fromkeys(paths)) for kind, paths in listed.items()}
    repeats = len(records) - len(distinct["video"]) - len(distinct["image"])
    if repeats:
        warn(f"{path} repeats a file on {repeats} line(s). Each is used once, or it could also be held out.")
    return distinct


class ImageFiles(VideoFiles):
    """Each image is an episode of one frame."""

    _ONE_FRAME = VideoIndex(1.0, 1.0, np.zeros(1, np.int32))

    def _index(self, path: Path) -> VideoIndex:
        with open_image(path):
            return self._ONE_FRAME

    def every(self, step: int, episode: int, view: str, start: int, stop: int) -> Iterator[np.ndarray]:
        yield read_image(self.paths[episode])

    def frame_checksums(self, episode: int, view: str) -> bytes:
        return file_sample(self.paths[episode], IMAGE_SAMPLE_BYTES)
