"""Choosing what `litloom record` films: a picture within the observation, or what the environment renders."""

import re
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium import spaces

from ...lit_models.ppo.conformance import named_leaves
from ...lit_models.ppo.layout import SMALLEST_SIDE

RENDER = "render"
"""The value of --view for what `render()` draws."""
GRID_SIDE = 32
"""An array with a shorter side than this is more often a grid of cells than a picture."""
LARGEST_CODE = 31
"""An array that never exceeds this holds codes, as MiniGrid's does. As a picture it would be black."""
PROBED_STEPS = 30
_NOT_A_CAMERA = re.compile(
    "depth|disparity|seg(ment|(?![a-z]))|semantic|instance|flow|label|mask|normal|automap|glyph|goal", re.IGNORECASE
)
_COLOUR = re.compile("rgb|colou?r", re.IGNORECASE)
_CAMERA = re.compile("screen|pixel|image|cam|pov", re.IGNORECASE)


class View(NamedTuple):
    """An array within the observation that has a picture's type and shape. `path` holds the keys that lead to it."""

    path: tuple[Any, ...]
    space: spaces.Box

    @property
    def name(self) -> str:
        return ".".join(map(str, self.path)) or "observation"

    @property
    def has_channels_first(self) -> bool:
        """Four leading channels are not taken for RGBA, since they are usually a stack of grey frames."""
        shape = self.space.shape
        return len(shape) == 3 and shape[0] in (1, 3) and shape[2] >= SMALLEST_SIDE

    @property
    def shape(self) -> tuple[int, ...]:
        """[H,W] or [H,W,C]."""
        shape = self.space.shape
        if not self.has_channels_first:
            return shape
        return (*shape[1:], shape[0])

    def of(self, observation: Any) -> Any:
        for key in self.path:
            observation = observation[key]
        if not self.has_channels_first:
            return observation
        return np.moveaxis(observation, 0, -1)


def views_in(space: spaces.Space) -> list[View]:
    arrays = [View(path, part) for path, part in named_leaves(space) if isinstance(part, spaces.Box)]
    return [view for view in arrays if _is_picture(view)]


def _is_picture(view: View) -> bool:
    if view.space.dtype != np.uint8 or len(view.shape) < 2:
        return False
    return view.shape[2:] in ((), (1,), (3,), (4,)) and min(view.shape[:2]) >= SMALLEST_SIDE


def cameras_among(views: list[View]) -> list[View]:
    """Leave out depth maps and the like, and put first those in colour, and then those named as cameras are."""
    cameras = [view for view in views if not _NOT_A_CAMERA.search(view.name)]
    return sorted(cameras, key=_likeness_to_a_camera, reverse=True)


def _likeness_to_a_camera(view: View) -> tuple[bool, bool, bool]:
    is_in_colour = view.shape[2:] in ((3,), (4,))
    return is_in_colour, bool(_COLOUR.search(view.name)), bool(_CAMERA.search(view.name))


def is_small(view: View) -> bool:
    return min(view.shape[:2]) < GRID_SIDE


def holds_codes(view: View, env: gymnasium.Env) -> bool:
    """Whether the array shows a pattern of small numbers. A dark start is played on, since a game may fade in."""
    env.action_space.seed(0)
    observation, _ = env.reset(seed=0)
    has_pattern = False
    for _ in range(PROBED_STEPS):
        values = np.asarray(view.of(observation))
        if values.max() > LARGEST_CODE:
            return False
        if values.min() < values.max():
            has_pattern = True
        observation, _, terminated, truncated, _ = env.step(env.action_space.sample())
        if terminated or truncated:
            break
    return has_pattern
