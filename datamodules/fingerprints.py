"""Fingerprints, which recognise an episode by its content, whatever its number, its file's name or its place.

An episode has several, and any one of them identifies it. The first covers all the chosen cameras. One for each camera
recognises the episode under another choice of cameras, and one of its actions and poses recognises it after its videos
were encoded again, as LeRobot does when it deletes episodes from a shared file.
"""

import hashlib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

DIGITS = 16
"""The hexadecimal digits of a fingerprint. Among a million episodes, two collide with a probability of 3 in 10⁸."""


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
    """Return the fingerprint of an episode's actions and poses, or nothing if it has neither."""
    rows = [controls[key].tobytes() for key in ("action", "w2c") if key in controls]
    if not rows:
        return []
    return [short_hash(b"".join(rows))]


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
