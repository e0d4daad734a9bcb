"""Videos and images for the VAE: a file, a folder, or a manifest whose lines have `video` or `image`."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ...lit_models.core.errors import UserError, warn
from ..fingerprints import file_sample
from ..formats.image_files import open_image, read_image
from ..formats.text_files import RECORD_SUFFIXES, read_records
from ..formats.video_files import VIDEO_SUFFIXES
from ..formats.video_index import VideoIndex
from .files import VideoFiles, files_in, listed_path, manifest_folder, with_suffix

IMAGE_SUFFIXES = frozenset({".png", ".jpg", ".jpeg", ".webp", ".bmp", ".tif", ".tiff", ".avif"})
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
        return {"video": [], "image": []} | {"image" if path.suffix.lower() in IMAGE_SUFFIXES else "video": [path]}
    files = files_in(path)
    found = {"video": with_suffix(files, VIDEO_SUFFIXES), "image": with_suffix(files, IMAGE_SUFFIXES)}
    if not any(found.values()):
        raise UserError(
            f"{path} holds no video files or images ({', '.join(sorted(VIDEO_SUFFIXES | IMAGE_SUFFIXES))}) and no "
            "meta/info.json. Give a video, an image, a folder of them, a manifest or a LeRobot data set."
        )
    if others := with_suffix(files, _NOT_READ):
        warn(f"Left out {len(others)} file(s) in formats that are not read, such as {others[0]}. Convert them.")
    return found


def _read_manifest(path: Path) -> dict[str, list[Path]]:
    found: dict[str, dict[Path, None]] = {"video": {}, "image": {}}
    records = read_records(path)
    folder = None
    for place, line in records:
        files = [(_KINDS[key], value) for key, value in line.items() if key in _KINDS and value != ""]
        if len(files) != 1 or not isinstance(files[0][1], str):
            if files[1:]:
                fault = "names two files"
            elif files:
                fault = f"its {files[0][0]} is not a path"
            else:
                fault = "names no file"
            raise UserError(f'{place}: {fault}. A line is {{"video": path}} or {{"image": path}}.')
        kind, text = files[0]
        folder = folder or manifest_folder(path, text, place)
        found[kind][listed_path(folder, text, place)] = None
    if not records:
        raise UserError(f"{path} lists no videos or images.")
    if repeats := len(records) - sum(map(len, found.values())):
        warn(f"{path} repeats a file on {repeats} line(s). Each is used once, or it could also be held out.")
    return {kind: list(paths) for kind, paths in found.items()}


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
