"""COLMAP's sparse models, as text or binary (Schönberger and Frahm, 2016)."""

import mmap
import re
import struct
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from ....lit_models.core.errors import UserError, warn
from ..text_files import read_text, require_within
from .frames import PosedFrame, in_order_of_names
from .lenses import Lens, import_pycolmap

MODEL_FILES = frozenset({"cameras.bin", "images.bin", "cameras.txt", "images.txt"})
MOST_BINARY_BYTES = 2**33
NO_POINTS = {".txt": b"", ".bin": bytes(8)}
CUT_SHORT = "Export or copy the model again."


def model_files(folder: Path) -> list[Path]:
    """Return the cameras' file and the images' file. As in COLMAP, binary ones come first."""
    for suffix in NO_POINTS:
        files = [folder / f"cameras{suffix}", folder / f"images{suffix}"]
        if all(file.exists() for file in files):
            return files
    raise UserError(f"{folder} must hold both cameras.bin and images.bin, or both cameras.txt and images.txt.")


def read_colmap(folder: Path) -> list[PosedFrame]:
    """Return the registered images.

    pycolmap reads on past the end of a binary file, and then returns wrong numbers or never returns. It is therefore
    given checked copies, without the 3D points, which are not needed and may take gigabytes.
    """
    pycolmap = import_pycolmap(f"Reading the COLMAP model {folder}")
    cameras, images = model_files(folder)
    with tempfile.TemporaryDirectory() as copy:
        Path(copy, f"points3D{images.suffix}").write_bytes(NO_POINTS[images.suffix])
        if images.suffix == ".bin":
            Path(copy, cameras.name).write_bytes(_whole_binary(cameras, pycolmap))
            Path(copy, images.name).write_bytes(_whole_binary(images, pycolmap))
        else:
            Path(copy, cameras.name).write_text(_whole_cameras(cameras), encoding="utf-8")
            Path(copy, images.name).write_text(_whole_images(images), encoding="utf-8")
        try:
            model = pycolmap.Reconstruction(copy)
        except (ValueError, IndexError, RuntimeError) as error:
            cause = re.sub(r"^\[.*?\] ", "", str(error)).strip()
            raise UserError(f"{cameras} or {images.name} is damaged, or they do not match ({cause}).") from error

    names = _text_names(images) if images.suffix == ".txt" else {}
    lenses = {number: _lens(camera, f"{cameras}, camera {number}") for number, camera in model.cameras.items()}
    frames = []
    for number, image in model.images.items():
        pose = image.cam_from_world()
        length = np.linalg.norm(pose.rotation.quat)
        if not abs(length - 1) < 0.01 or not np.isfinite(pose.translation).all():
            raise UserError(f"{images}: the pose of {image.name} is no unit quaternion with a finite translation.")
        pose.rotation.normalize()
        w2c = np.vstack([pose.matrix(), [0, 0, 0, 1]])
        frames.append(PosedFrame(names.get(number, image.name).replace("\\", "/"), w2c, lenses[image.camera_id]))
    return in_order_of_names(frames, images)


def _lens(camera: Any, place: str) -> Lens:
    if not camera.is_perspective():
        raise UserError(f"{place}: the camera model {camera.model_name} is not read. Give perspective pictures.")
    if not camera.width or not camera.height:
        raise UserError(f"{place} has a width or a height of 0.")
    focal = camera.focal_length_x / camera.width, camera.focal_length_y / camera.height
    centre = camera.principal_point_x / camera.width, camera.principal_point_y / camera.height
    lens = Lens(focal, centre, camera.width / camera.height)
    distortion = tuple(camera.params[camera.extra_params_idxs()].tolist())
    if any(distortion) or camera.is_perspective_fisheye():
        lens = lens._replace(model=camera.model_name, distortion=distortion)
    return lens.checked(place)


def _whole_binary(path: Path, pycolmap: Any) -> bytes:
    """Return the file's records, and refuse it unless they fill it exactly. Images lose their 2D points."""
    require_within(path, MOST_BINARY_BYTES)
    records = []
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            (count,) = struct.unpack_from("<Q", content)
            position = 8
            for _ in range(count):
                if path.stem == "cameras":
                    record, position = _camera_record(content, position, pycolmap)
                else:
                    record, position = _image_record(content, position)
                records.append(record)
            is_whole = position == len(content)
    except (struct.error, ValueError, OverflowError):
        is_whole = False
    if not is_whole:
        raise UserError(f"{path} is cut short or damaged. {CUT_SHORT}")
    return struct.pack("<Q", len(records)) + b"".join(records)


def _camera_record(content: mmap.mmap, start: int, pycolmap: Any) -> tuple[bytes, int]:
    _, model, _, _ = struct.unpack_from("<IiQQ", content, start)
    camera = pycolmap.Camera.create_from_model_id(1, pycolmap.CameraModelId(model), 1.0, 2, 2)
    end = start + 24 + 8 * len(camera.params)
    return content[start:end], end


def _image_record(content: mmap.mmap, start: int) -> tuple[bytes, int]:
    """An id, a pose and a camera take 64 bytes. A name follows, and then the number of points, of 24 bytes each."""
    name_end = content.find(b"\0", start + 64)
    if name_end < 0:
        raise ValueError("the name has no end")
    (points,) = struct.unpack_from("<Q", content, name_end + 1)
    return content[start : name_end + 1] + bytes(8), name_end + 9 + 24 * points


def _stated_count(text: str, noun: str, found: int, path: Path) -> None:
    stated = re.search(rf"^# Number of {noun}: ([0-9]{{1,12}})", text, re.MULTILINE)
    if stated and found < int(stated[1]):
        raise UserError(
            f"{path} lists {found} of the {stated[1]} {noun} that its heading counts. If it is cut short: "
            f"{CUT_SHORT} If you removed some, remove that heading too."
        )


def _whole_cameras(path: Path) -> str:
    text = read_text(path)
    lines = [" ".join(line.split()) for line in text.split("\n") if line.strip() and not line.lstrip().startswith("#")]
    _stated_count(text, "cameras", len(lines), path)
    if text.startswith("# Camera list") and not text[-1].isspace():
        warn(f"{path} lacks the line end that COLMAP writes last. Check that its last number is not cut short.")
    return "".join(f"{line}\n" for line in lines)


def _image_lines(path: Path) -> list[list[str]]:
    """Return the ten fields of each image's first line. Its second line has points, or is empty or left out."""
    text = read_text(path)
    images: list[list[str]] = []
    for number, line in enumerate(text.split("\n"), 1):
        fields = line.strip().split(maxsplit=9)
        if not fields or fields[0].startswith("#"):
            continue
        is_numbers = re.fullmatch(r"[-+.0-9eE\s]*", line) is not None
        if is_numbers and images and len(line.split()) % 3 == 0:
            continue
        if len(fields) < 10 or not fields[0].isdecimal() or (is_numbers and len(line.split()) > 10):
            raise UserError(f"{path}, line {number} is cut short, or is neither an image nor its points. {CUT_SHORT}")
        images.append(fields)
    _stated_count(text, "images", len(images), path)
    return images


def _whole_images(path: Path) -> str:
    return "".join(f"{' '.join(fields[:9])} {fields[0]}\n\n" for fields in _image_lines(path))


def _text_names(path: Path) -> dict[int, str]:
    """pycolmap would end a name at its first space."""
    return {int(fields[0]): fields[9] for fields in _image_lines(path)}
