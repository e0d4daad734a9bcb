"""Choosing what `litloom record` films: a picture within the observation, or what the environment renders."""

import re
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium import spaces

from ..lit_models.ppo.conformance import named_leaves
from ..lit_models.ppo.layout import SMALLEST_SIDE

RENDER = "render"
"""The value of --view for what `render()` draws."""
GRID_SIDE = 32
"""An array with a shorter side than this is more often a grid of cells than a picture."""
LARGEST_CODE = 31
"""An array that never exceeds this holds codes, as MiniGrid's does. As a picture it would be black."""
PROBED_STEPS = 30
_NOT_A_CAMERA = re.compile("depth|disparity|segment|label|mask|normal|automap|glyph|goal", re.IGNORECASE)
_CAMERA = re.compile("rgb|screen|pixel|image|cam|pov", re.IGNORECASE)


class View(NamedTuple):
    """An array within the observation that has a picture's type and shape. `path` holds the keys that lead to it."""

    path: tuple[Any, ...]
    space: spaces.Box

    @property
    def name(self) -> str:
        return ".".join(map(str, self.path)) or "observation"

    def of(self, observation: Any) -> Any:
        for key in self.path:
            observation = observation[key]
        return observation


def views_in(space: spaces.Space) -> list[View]:
    return [View(path, part) for path, part in named_leaves(space) if _has_picture_shape(part)]


def _has_picture_shape(space: spaces.Space) -> bool:
    if not isinstance(space, spaces.Box) or space.dtype != np.uint8 or len(space.shape) < 2:
        return False
    return space.shape[2:] in ((), (1,), (3,)) and min(space.shape[:2]) >= SMALLEST_SIDE


def cameras_among(views: list[View]) -> list[View]:
    """Leave out depth maps and the like, and put first those in colour, and then those named as cameras are."""
    cameras = [view for view in views if not _NOT_A_CAMERA.search(view.name)]
    return sorted(cameras, key=lambda view: (view.space.shape[2:] != (3,), not _CAMERA.search(view.name)))


def is_small(view: View) -> bool:
    return min(view.space.shape[:2]) < GRID_SIDE


def holds_codes(view: View, env: gymnasium.Env) -> bool:
    """Whether the array shows a pattern of small numbers. A dark start is played on, since a game may fade in."""
    env.action_space.seed(0)
    observation, _ = env.reset(seed=0)
    has_pattern = False
    for _ in range(PROBED_STEPS):
        values = np.asarray(view.of(observation))
        if values.max() > LARGEST_CODE:
            return False
        has_pattern = has_pattern or values.min() < values.max()
        observation, _, terminated, truncated, _ = env.step(env.action_space.sample())
        if terminated or truncated:
            break
    return has_pattern
