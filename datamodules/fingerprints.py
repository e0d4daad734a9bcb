"""Fingerprints, which recognise an episode by its content, whatever its number, its file's name or its place.

An episode has several, and any one of them identifies it. The first covers all the chosen cameras. One for each camera
recognises the episode under another choice of cameras, and one of its actions and poses recognises it after its videos
were encoded again, as LeRobot does when it deletes episodes from a shared file. A few of short excerpts of those
recognise it after it was trimmed.
"""

import hashlib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

DIGITS = 16
"""The hexadecimal digits of a fingerprint. Among a million episodes, two collide with a probability of 3 in 10⁸."""
EXCERPTS = 3
"""An episode that loses a fifth of its rows keeps one of these with a probability of 99%."""
EXCERPT_ROWS = 4
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def short_hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:DIGITS]


def camera_fingerprints(checksums: Sequence[bytes]) -> list[str]:
    """Return the fingerprint of all cameras together, and then each camera's own, given their frames' checksums."""
    cameras = [short_hash(one) for one in checksums]
    if len(cameras) == 1:
        return cameras
    together = short_hash("".join(sorted(cameras)).encode())
    return [together, *cameras]


def control_fingerprints(controls: Mapping[str, np.ndarray]) -> list[str]:
    """Return the fingerprints of an episode's actions and poses, or nothing if it has neither."""
    arrays = [controls[key] for key in ("action", "w2c") if key in controls]
    if not arrays:
        return []
    whole = short_hash(b"".join(array.tobytes() for array in arrays))
    continuous = [array.reshape(len(array), -1) for array in arrays if array.dtype.kind == "f" and array.size]
    if not continuous:
        return [whole]
    return [whole, *_excerpt_fingerprints(continuous[-1])]


def _excerpt_fingerprints(rows: np.ndarray) -> list[str]:
    """Return the smallest hashes of runs of consecutive rows, which is MinHash (Broder, 1997).

    A run counts only if its rows are unique in the episode, since standing still and buttons recur in other episodes.
    """
    if len(rows) < EXCERPT_ROWS:
        return []
    row_hashes = _hashed(rows.astype(np.float32).view(np.uint32))
    _, kinds, counts = np.unique(row_hashes, return_inverse=True, return_counts=True)
    is_unique_row = counts[kinds] == 1
    is_unique_run = sliding_window_view(is_unique_row, EXCERPT_ROWS).all(axis=1)
    runs = sliding_window_view(row_hashes, EXCERPT_ROWS)[is_unique_run]
    smallest = np.sort(_hashed(runs))[:EXCERPTS]
    return [f"{value:0{DIGITS}x}" for value in smallest.tolist()]


def _hashed(rows: np.ndarray) -> np.ndarray:
    """Hash each row of unsigned integers [N,D] to 64 bits."""
    hashes = np.zeros(len(rows), np.uint64)
    for column in rows.T:
        hashes = (hashes + column + np.uint64(1)) * _MULTIPLIER
        hashes ^= hashes >> np.uint64(32)
    return hashes * _MULTIPLIER


def built_in_fingerprints(rooms: bool, episode: int) -> list[str]:
    """A built-in episode is determined by its number."""
    kind = "rooms" if rooms else "room"
    return [short_hash(f"{kind} {episode}".encode())]


def file_sample(path: Path, count: int) -> bytes:
    """Return a file's size and up to `count` bytes from its middle, which tell it from other files at little cost."""
    with path.open("rb", buffering=0) as file:
        size = os.fstat(file.fileno()).st_size
        file.seek(max(0, size - count) // 2)
        return size.to_bytes(8) + file.read(count)
