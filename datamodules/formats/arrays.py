"""Arrays of numbers and rigid transforms, from JSON values and .npy files."""

from pathlib import Path
from typing import Any

import numpy as np

from ...lit_models.core.errors import UserError
from .text_files import read_json, require_within


def _numbers(value: Any) -> np.ndarray | None:
    try:
        array = np.asarray(value)
    except ValueError:
        return None
    if array.dtype.kind in "fiu" and array.size and np.isfinite(array).all():
        return array
    return None


def _fault(value: Any) -> str:
    """Describe the first row that prevents `value` from being an array of finite numbers."""
    if isinstance(value, np.ndarray) and value.dtype.kind != "f":
        return f"it holds {value.dtype}"
    if isinstance(value, list) or np.ndim(value):
        for number, row in enumerate(value):
            array = _numbers(row)
            if array is None:
                shown = row if isinstance(value, list) else row.tolist()
                on_one_line = " ".join(repr(shown).split())
                return f"row {number} is {on_one_line[:80]}"
            if array.shape != np.shape(value[0]):
                return f"row {number} has shape {list(array.shape)} and row 0 {list(np.shape(value[0]))}"
    return f"it is {repr(value)[:40]}"


def as_array(value: Any, place: object) -> np.ndarray:
    array = _numbers(value)
    if array is None:
        raise UserError(f"{place} must be an array of finite numbers, with rows of one length, and {_fault(value)}.")
    return array


def read_array(path: Path) -> np.ndarray:
    """A .npy file, or a JSON list."""
    require_within(path)
    if path.suffix.lower() != ".npy":
        return as_array(read_json(path), path)
    try:
        return as_array(np.load(path, mmap_mode="r", allow_pickle=False), path).copy()
    except UserError:
        raise
    except (OSError, ValueError, EOFError) as error:
        raise UserError(f"{path} is not a .npy file of numbers ({error}).") from error


def as_rigid(matrices: np.ndarray, place: object) -> np.ndarray:
    """Check that [N,4,4] or [N,3,4] matrices are rigid transforms, and return them as float64 [N,4,4]."""
    if matrices.ndim != 3 or matrices.shape[1:] not in ((4, 4), (3, 4)):
        raise UserError(f"{place} has shape {list(matrices.shape)}; poses are [N,4,4].")
    whole = np.tile(np.eye(4), (len(matrices), 1, 1))
    whole[:, : matrices.shape[1]] = matrices
    rotation = whole[:, :3, :3]
    flaw = np.abs(rotation @ rotation.swapaxes(1, 2) - np.eye(3)).max((1, 2))
    flaw += np.abs(whole[:, 3] - [0, 0, 0, 1]).max(1)
    bad = np.flatnonzero((flaw > 0.02) | (np.linalg.det(rotation) < 0))
    if bad.size:
        raise UserError(f"{place}: pose {bad[0]} is not a rotation with a translation in its last column. Correct it.")
    # Rounded rotations are not quite orthogonal, which far from the origin would move the camera.
    centre = np.linalg.solve(rotation, -whole[:, :3, 3:])
    u, _, vh = np.linalg.svd(rotation)
    whole[:, :3, :3] = u @ vh
    whole[:, :3, 3:] = -u @ vh @ centre
    whole[:, 3] = [0, 0, 0, 1]
    return whole
