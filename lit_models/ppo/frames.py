"""An environment's pictures, and how many steps it takes in a second."""

import math
import statistics
from numbers import Real
from typing import Any

import numpy as np

from ..core.errors import UserError
from ..core.lightning.internals import atari_frame_skip

ATARI_FPS = 60
"""The console's frame rate. ALE declares a `render_fps` of 30, however many frames a step skips."""
_REPEATS = {
    "AtariPreprocessing": "frame_skip",
    "MaxAndSkipObservation": "_skip",
    "MaxAndSkipEnv": "_skip",
    "RepeatAction": "num_repeats",
}
"""The wrappers of gymnasium and Stable-Baselines3 that repeat an action, and the attribute that says how often."""


def steps_per_second(env: Any) -> float | None:
    """Return the environment's rate in real time, allowing for skipped frames, or None if it declares none."""
    inner = env.unwrapped
    rate: Any = env.metadata.get("render_fps")
    skip = atari_frame_skip(inner)
    if isinstance(skip, tuple):  # Each step skips a random number of frames from this range.
        rate = ATARI_FPS / statistics.mean(range(*skip))
    elif skip is not None:
        rate = ATARI_FPS / skip
    if not isinstance(rate, Real) or not 0 < float(rate) < math.inf:
        return None
    rate = float(rate)
    if any(cls.__module__.startswith("vizdoom") for cls in type(inner).__mro__):
        rate /= inner.frame_skip
    while hasattr(env, "env"):
        attribute = _REPEATS.get(type(env).__name__)
        if attribute is not None:
            rate /= getattr(env, attribute)
        env = env.env
    return rate


def as_rgb(picture: Any, label: str) -> np.ndarray:
    """Copy a grey, RGB or RGBA picture as RGB [H,W,3]."""
    pixels = np.asarray(picture)
    has_picture_shape = pixels.ndim >= 2 and pixels.shape[2:] in ((), (1,), (3,), (4,))
    if pixels.dtype != np.uint8 or not has_picture_shape or not pixels.size:
        found = "None"
        if picture is not None:
            found = f"{pixels.dtype} {list(pixels.shape)}"
        raise UserError(f"{label} gives {found} as its picture. It must give a uint8 array [H,W,3].")
    height, width = pixels.shape[:2]
    without_alpha = np.atleast_3d(pixels)[..., :3]
    return np.broadcast_to(without_alpha, (height, width, 3)).copy()
