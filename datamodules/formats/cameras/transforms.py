"""The transforms.json of nerfstudio, Instant-NGP and NeRF's Blender scenes: camera-to-world, with OpenGL's axes."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ....lit_models.core.errors import UserError
from ..arrays import as_array, as_rigid
from ..text_files import fields, read_object
from .frames import PictureSize, PosedFrame, in_order_of_names
from .lenses import Lens

OPENGL_TO_OPENCV = np.diag([1.0, -1, -1, 1])
PERSPECTIVE_MODELS = ("OPENCV", "PINHOLE", "SIMPLE_PINHOLE", "SIMPLE_RADIAL", "RADIAL", "FULL_OPENCV")
FISHEYE_MODEL = "OPENCV_FISHEYE"
OTHER_PROJECTIONS = ("latlong", "equirectangular", "orthographic", "ftheta_p0")
"""The keys with which Instant-NGP marks cameras that are not read."""
_OWN_KEYS = re.compile(rb"transform.matrix|fl.x|camera.angle|camera.model|git-lfs", re.IGNORECASE)


def is_transforms(path: Path) -> bool:
    """A list of image augmentations may have such a name too. An empty file is refused by name."""
    if path.suffix.lower() != ".json" or not path.name.lower().startswith("transforms") or not path.is_file():
        return False
    with path.open("rb") as file:
        beginning = file.read(2**16).replace(b"\0", b"")
    return not beginning.strip() or _OWN_KEYS.search(beginning) is not None


def read_transforms(path: Path, size_of: PictureSize) -> list[PosedFrame]:
    shared = fields(read_object(path), path)
    entries = shared.pop("frames", None)
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise UserError(f"{path} must have a list of frames, each with file_path and transform_matrix.")
    frames = []
    for number, entry in enumerate(entries):
        place = f"{path}, frame {number}"
        own = fields(entry, place)
        if not isinstance(own.get("file_path"), str) or "transform_matrix" not in own:
            raise UserError(f"{place} must have a file_path and a transform_matrix.")
        name = own["file_path"].strip().replace("\\", "/").removeprefix("./")
        (c2w,) = as_rigid(as_array(own["transform_matrix"], f"{place}: transform_matrix")[None], place)
        lens = _lens(shared | own, name, size_of, place)
        frames.append(PosedFrame(name, np.linalg.inv(c2w @ OPENGL_TO_OPENCV), lens))
    return in_order_of_names(frames, path)


def _number(values: Mapping[str, Any], key: str, place: str, default: float | None = None) -> float:
    value = values.get(key, default)
    if isinstance(value, bool) or not isinstance(value, int | float) or not abs(value) < 1e300:
        raise UserError(f"{place}: {key} is {value!r:.40}; it must be a number.")
    return float(value)


def _lens(values: Mapping[str, Any], name: str, size_of: PictureSize, place: str) -> Lens:
    if "w" in values or "h" in values:
        width = _number(values, "w", place)
        height = _number(values, "h", place)
    else:
        height, width = size_of(name)
    if min(width, height) <= 0:
        raise UserError(f"{place}: w and h must be positive.")
    fx = _focal_length(values, "x", width, place)
    fy = _focal_length(values, "y", height, place)
    if fx is None and fy is None:
        raise UserError(f"{place} has no intrinsics. Give fl_x or camera_angle_x, in each frame or for all.")
    focal = (fx or fy or 0) / width, (fy or fx or 0) / height
    centre = _number(values, "cx", place, width / 2) / width, _number(values, "cy", place, height / 2) / height
    return Lens(focal, centre, width / height, *_distortion(values, place)).checked(place)


def _focal_length(values: Mapping[str, Any], axis: str, side: float, place: str) -> float | None:
    if f"fl_{axis}" in values:
        return _number(values, f"fl_{axis}", place)
    key = f"camera_angle_{axis}"
    if key not in values:
        return None
    angle = _number(values, key, place)
    if not 0 < angle < math.pi:
        raise UserError(f"{place}: {key} is {angle:g}; it must be the field of view in radians.")
    return side / 2 / math.tan(angle / 2)


def _distortion(values: Mapping[str, Any], place: str) -> tuple[Any, ...]:
    """Return COLMAP's name for the model and its parameters, or nothing for a pinhole."""
    model = str(values.get("camera_model", "OPENCV")).upper()
    others = [key for key in OTHER_PROJECTIONS if values.get(key)]
    if others or model not in (*PERSPECTIVE_MODELS, FISHEYE_MODEL):
        raise UserError(f"{place}: the camera model {(others or [model])[0]:.40} is not read. Undistort the pictures.")
    keys = "k1", "k2", "k3", "k4", "p1", "p2"
    if "distortion_params" in values:
        listed = as_array(values["distortion_params"], f"{place}: distortion_params")
        if listed.shape != (len(keys),):
            raise UserError(f"{place}: distortion_params must be the six numbers {', '.join(keys)}.")
        values = dict(zip(keys, listed.tolist(), strict=True)) | {"is_fisheye": values.get("is_fisheye")}
    k1, k2, k3, k4, p1, p2 = (_number(values, key, place, 0) for key in keys)
    if model == FISHEYE_MODEL or values.get("is_fisheye"):
        return FISHEYE_MODEL, (k1, k2, k3, k4)
    if k4:
        raise UserError(f"{place}: tools differ in what k4 means for the camera model {model}. Undistort the pictures.")
    if any((k1, k2, k3, p1, p2)):
        return "FULL_OPENCV", (k1, k2, p1, p2, k3, 0.0, 0.0, 0.0)
    return ()
