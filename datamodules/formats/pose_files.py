"""Camera paths from files. Every path becomes world-to-camera matrices with OpenCV's axes."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...lit_models.core.errors import UserError
from ...lit_models.world.geometry.cameras import DEFAULT_INTRINSIC, Steps, parse_pose_string, poses_from_labels
from .arrays import as_array, as_rigid, read_array
from .cameras.files import camera_files, read_cameras
from .cameras.frames import normalized_path
from .cameras.lenses import PINHOLE
from .text_files import fields, read_json, read_text

WORLDPLAY_STRIDE = 4
"""Video frames per pose in the formats that store one pose per latent."""
LINGBOT_SIZE = (480, 832)
MAX_POSE_STRING_BYTES = 2**20
_FRAME_FIELDS = ("frame", "frame_index", "frame_idx", "frame_id", "frame_number", "index", "file_path")
_INTRINSIC_ROWS = [0, 1, 0, 1]
_INTRINSIC_COLUMNS = [0, 1, 2, 2]
"""Where fx, fy, cx and cy are in an intrinsic matrix."""


class Poses(NamedTuple):
    """`w2c` [N,4,4], and `intrinsic` [N,3,3] normalised by the image size.

    There is one pose per frame or per latent. `model` is COLMAP's name for the distortion of the recorded pictures.
    """

    w2c: np.ndarray
    intrinsic: np.ndarray
    per_latent: bool = False
    model: str = PINHOLE

    def per_frame(self) -> "Poses":
        """Interpolate per-latent poses linearly to one per frame, projecting onto the nearest valid rotations."""
        if not self.per_latent:
            return self
        times = np.arange(WORLDPLAY_STRIDE * (len(self.w2c) - 1) + 1) / WORLDPLAY_STRIDE
        before = np.floor(times).astype(int)
        after = np.ceil(times).astype(int)
        share = (times % 1)[:, None, None]
        c2w = np.linalg.inv(self.w2c)
        between = (1 - share) * c2w[before] + share * c2w[after]
        u, _, vh = np.linalg.svd(between[:, :3, :3])
        between[:, :3, :3] = u @ vh
        return Poses(np.linalg.inv(between), self.intrinsic[before])


def as_intrinsic(values: np.ndarray, count: int, size: tuple[int, int] | None, place: object) -> np.ndarray:
    """Convert 3×3 matrices or (fx, fy, cx, cy), shared or per pose, to [count,3,3] normalised by the image size.

    The input is in pixels of an image of `size` (height, width). If `size` is None, (cx, cy) is taken as the centre.
    """
    if values.shape[-2:] == (3, 3):
        values = values[..., _INTRINSIC_ROWS, _INTRINSIC_COLUMNS]
    if values.ndim not in (1, 2) or values.shape[-1] != 4 or not (values > 0).all():
        raise UserError(f"{place}: an intrinsic is a 3×3 matrix or (fx, fy, cx, cy), with all four positive.")
    rows = np.atleast_2d(values).astype(np.float64)
    if len(rows) not in (1, count):
        raise UserError(f"{place} has {len(rows)} intrinsics for {count} poses. Give one, or one for each.")
    if (rows[:, 2:] >= 1).any():  # Otherwise they are already normalised.
        if size is None:
            width_and_height = 2 * rows[:, 2:]
        else:
            height, width = size
            width_and_height = np.array([width, height])
        rows = rows / np.tile(width_and_height, 2)
    if (rows[:, 2:] >= 1).any():
        raise UserError(
            f"{place}: the principal point lies outside the {size} picture. Give the video's own intrinsics."
        )
    matrices = np.tile(np.eye(3), (count, 1, 1))
    matrices[:, _INTRINSIC_ROWS, _INTRINSIC_COLUMNS] = rows
    return matrices


def read_poses(
    path: Path, size: tuple[int, int] | None = None, steps: Steps | None = None, shape: tuple[int, int] | None = None
) -> Poses:
    """Read one of the `camera_files` or its scene's folder, LingBot's poses.npy or its folder, either of WorldPlay's
    JSON files, or a text file with a pose string.

    Args:
        path: The file.
        size: The height and width of the video that the poses belong to, where there is one.
        steps: The size of a pose string's steps.
        shape: Without a video, the height and width to assume for a transforms.json that states none.
    """
    if path.is_dir() and not (path / "poses.npy").exists():
        return _posed_frames(_only_camera_file(path), size, shape)
    if found := camera_files([path]):
        return _posed_frames(found[0], size, shape)
    if path.is_dir():
        path = path / "poses.npy"
    if path.suffix.lower() == ".npy":
        c2w = as_rigid(read_array(path), path)
        beside = path.with_name("intrinsics.npy")
        intrinsic = as_intrinsic(read_array(beside), len(c2w), LINGBOT_SIZE, beside)
        return Poses(np.linalg.inv(c2w), intrinsic)
    if path.suffix.lower() == ".npz":
        raise UserError(f"{path} is an archive. Give poses.npy, with intrinsics.npy beside it.")
    if path.suffix.lower() != ".json":
        text = read_text(path, MAX_POSE_STRING_BYTES)
        try:
            w2c = poses_from_labels(parse_pose_string(text), steps or Steps())
        except UserError as error:
            raise UserError(f"{path}: {error}") from error
        return Poses(w2c, np.tile(DEFAULT_INTRINSIC, (len(w2c), 1, 1)), per_latent=True)
    return _json_poses(path, size)


def _only_camera_file(folder: Path) -> Path:
    for pattern in ("*", "sparse/*", "sparse/*/*", "*/*", "*/sparse/*/*"):
        found = camera_files(folder.glob(pattern))
        if len(found) > 1:
            raise UserError(f"{folder} has several camera paths, such as {found[0]} and {found[1]}. Name one.")
        if found:
            return found[0]
    raise UserError(f"{folder} has no poses.npy, transforms.json, RealEstate10K file or COLMAP model.")


def _posed_frames(path: Path, size: tuple[int, int] | None, shape: tuple[int, int] | None) -> Poses:
    frames = read_cameras(path, lambda _: size or shape or LINGBOT_SIZE)
    folders = sorted({frame.name.rpartition("/")[0] for frame in frames})
    if len(folders) > 1:
        raise UserError(f"{path} has several cameras, in {folders[0]} and {folders[1]}. Give one camera's path.")
    if size is not None and not all(frame.lens.fits(*size) for frame in frames):
        raise UserError(f"{path} is of pictures of another shape than its video's. Give the video uncropped.")
    w2c = normalized_path(np.stack([frame.w2c for frame in frames]))
    pinholes = [frame.lens._replace(model=PINHOLE) for frame in frames]
    distorted = [frame.lens.model for frame in frames if frame.lens.model != PINHOLE]
    return Poses(w2c, np.stack([lens.intrinsic() for lens in pinholes]), model=next(iter(distorted), PINHOLE))


def _label_text(label: Any) -> str:
    if isinstance(label, float) and label.is_integer():
        return str(int(label))
    return str(label)


def _frame_numbers(labels: list[Any]) -> np.ndarray | None:
    """Return the one number that varies in labels such as 10, "10" or "cam0/frame_10.png", if there is one."""
    texts = [_label_text(label) for label in labels]
    if any(re.search(r"\d\.\d|\d{19}", text) for text in texts):
        return None
    if len({re.sub(r"\d+", "0", text) for text in texts}) > 1:
        return None
    rows = [list(map(int, re.findall(r"\d+", text))) for text in texts]
    numbers = np.array(rows, np.int64)
    varies = (numbers != numbers[0]).any(axis=0)
    varying = numbers[:, varies]
    if varying.shape[1] != 1:
        return None
    return varying[:, 0]


def _entries(path: Path) -> list[dict[str, Any]]:
    """Return the entries sorted by the frame numbers in their keys or in a field, or else in file order."""
    content = read_json(path)
    entries = content
    if isinstance(content, dict):
        entries = list(content.values())
    if not isinstance(entries, list) or not entries or not all(isinstance(entry, dict) for entry in entries):
        raise UserError(f'{path} must map frame numbers to poses, as in {{"0": {{"extrinsic": ..., "K": ...}}}}.')
    entries = [fields(entry, f"{path}: entry {number}") for number, entry in enumerate(entries)]
    labels: list[list[Any]] = []
    if isinstance(content, dict):
        labels.append(list(content))
    for field in _FRAME_FIELDS:
        if field in entries[0]:
            labels.append([entry.get(field) for entry in entries])
    numberings = [numbers for numbers in map(_frame_numbers, labels) if numbers is not None]
    for numbers in numberings:
        _require_even(np.sort(numbers), path)
    if not numberings:
        return entries
    return [entries[position] for position in numberings[0].argsort()]  # A tool that sorts keys puts "10" before "2".


def _require_even(numbers: np.ndarray, path: Path) -> None:
    """Refuse a repeat or a gap. Numbers that are timestamps may differ a little in their steps."""
    steps = np.diff(numbers)
    if steps.min() == 0:
        raise UserError(f"{path} has two poses for frame {numbers[steps.argmin()]}. Remove one.")
    wide = np.flatnonzero(steps >= 1.2 * steps.min())
    if wide.size:
        raise UserError(
            f"{path} has {wide.size} gap(s) in its frame numbers, the first after {numbers[wide[0]]}. "
            "Add the missing poses, or split the poses and their video at each gap."
        )


def _json_poses(path: Path, size: tuple[int, int] | None) -> Poses:
    entries = _entries(path)

    def column(key: str) -> np.ndarray:
        values = [entry.get(key.lower()) for entry in entries]
        missing = [number for number, value in enumerate(values) if value is None]
        if missing:
            raise UserError(
                f"{path}: entry {missing[0]} has no {key}. Each needs w2c and intrinsic; or extrinsic, with K in all "
                "entries or in none."
            )
        return as_array(values, f"{path}: {key}")

    key = _intrinsic_key(entries)
    if "extrinsic" in entries[0]:
        c2w = as_rigid(column("extrinsic"), path)  # Despite its name, it is camera-to-world.
        values = DEFAULT_INTRINSIC if key is None else column(key)
        return Poses(np.linalg.inv(c2w), as_intrinsic(values, len(c2w), None, path), per_latent=True)
    w2c = as_rigid(column("w2c"), path)
    if key is None or "intrinsic" in entries[0]:
        key = "intrinsic"
    return Poses(w2c, as_intrinsic(column(key), len(w2c), size, path))


def _intrinsic_key(entries: list[dict[str, Any]]) -> str | None:
    """Return the name that the entries give their intrinsics, if any has them."""
    for key in ("K", "intrinsic", "intrinsics"):
        if any(key.lower() in entry for entry in entries):
            return key
    return None
