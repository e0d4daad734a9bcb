"""What a camera file says about each frame, and the order and the scale that a scene is given."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ....lit_models.core.errors import UserError
from ....lit_models.world.geometry.cameras import Steps
from .lenses import Lens

MEAN_STEP = Steps().move / 4
"""A scene is scaled so that its camera moves this far between frames: WorldPlay's step in a latent of four frames."""
ROUNDING = 1e-5
MOST_ROUNDING = 1e-3
"""A camera only turns if it moves less than that share of its distance from the origin, and less than this length."""

PictureSize = Callable[[str], tuple[int, int]]
"""Returns the height and width of the picture with this name, for a file that does not state them."""


class PosedFrame(NamedTuple):
    """A picture's name, its world-to-camera matrix [4,4] with OpenCV's axes, its lens, and its time if known."""

    name: str
    w2c: np.ndarray
    lens: Lens
    seconds: float | None = None


def natural_key(name: str) -> list[str | Decimal]:
    """Sort "frame_2" before "frame_10", whatever the letters' case."""
    parts = re.split(r"([0-9]+(?:\.[0-9]+)?)", name.casefold())
    return [Decimal(part) if number % 2 else part for number, part in enumerate(parts)]


def in_order_of_names(frames: Sequence[PosedFrame], path: Path) -> list[PosedFrame]:
    """A tool lists its frames in the order in which it registered them. Their names give the order in time."""
    if not frames:
        raise UserError(f"{path} has no frame with a pose. Give the result of a reconstruction that succeeded.")
    ((name, count),) = Counter(frame.name for frame in frames).most_common(1)
    if count > 1:
        raise UserError(f"{path} has {count} poses for {name}. Keep one.")
    return sorted(frames, key=lambda frame: natural_key(frame.name))


def normalized_path(w2c: np.ndarray) -> np.ndarray:
    """Return the matrices [N,4,4] relative to the first, scaled to the `MEAN_STEP`."""
    relative = w2c @ np.linalg.inv(w2c[0])
    centres = np.linalg.inv(w2c)[:, :3, 3]
    length = np.linalg.norm(np.diff(centres, axis=0), axis=1).sum()
    if np.ptp(centres, axis=0).max() <= min(ROUNDING * np.abs(centres).max(), MOST_ROUNDING):
        relative[:, :3, 3] = 0
    else:
        relative[:, :3, 3] *= MEAN_STEP * (len(w2c) - 1) / length
    return relative
