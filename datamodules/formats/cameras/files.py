"""Finding the camera files among a folder's files, and reading any of them."""

from collections.abc import Iterable
from pathlib import Path

from .colmap import MODEL_FILES, model_files, read_colmap
from .frames import PictureSize, PosedFrame
from .realestate import is_realestate, read_realestate
from .transforms import is_transforms, read_transforms


def camera_files(files: Iterable[Path]) -> list[Path]:
    """Return the pose files among these, and the folders of the COLMAP models."""
    found = set()
    for file in files:
        if file.name in MODEL_FILES and _is_of_a_model(file):
            found.add(file.parent)
        elif is_transforms(file) or is_realestate(file):
            found.add(file)
    return sorted(found)


def _is_of_a_model(file: Path) -> bool:
    """A lone file of such a name elsewhere may be anything."""
    if "sparse" in file.parts[-3:-1]:
        return True
    return file.with_stem("cameras").exists() and file.with_stem("images").exists()


def read_cameras(path: Path, size_of: PictureSize) -> list[PosedFrame]:
    """Return the frames of one of the `camera_files`, in time order."""
    if path.is_dir():
        return read_colmap(path)
    if path.suffix.lower() == ".json":
        return read_transforms(path, size_of)
    return read_realestate(path)


def files_of(path: Path) -> list[Path]:
    return model_files(path) if path.is_dir() else [path]
