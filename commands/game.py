"""A gymnasium environment wrapped for `litloom record`: RGB frames, and actions as vectors with named dimensions."""

import importlib
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from ..lit_models.core.errors import UserError
from ..lit_models.ppo import EnvSource

FORWARD_WEIGHT = 3
"""The sampling weight of "forward" actions, relative to 1 for the others.

A random agent otherwise mostly faces a wall.
"""
SMALLEST_SIDE = 8


def _is_picture(space: spaces.Space) -> bool:
    shape = space.shape if isinstance(space, spaces.Box) and space.dtype == np.uint8 else ()
    return len(shape) in (2, 3) and shape[2:] in ((), (1,), (3,)) and min(shape[:2]) >= SMALLEST_SIDE


def _make(name: str, arguments: Mapping[str, Any]) -> gymnasium.Env:
    if name.startswith("Vizdoom"):
        try:
            importlib.import_module("vizdoom.gymnasium_wrapper")
        except ImportError as error:
            raise UserError(
                f"{name} needs ViZDoom. Install litloom's `vizdoom` extra, or pip install vizdoom."
            ) from error
    env = EnvSource(name, 1, arguments).make(flatten=False)
    if not isinstance(env, gymnasium.Env):
        raise UserError(f"{name} makes a vector of environments. Give one that makes a single environment.")
    return env


class Game:
    """Wraps an environment. Frames are its observations if those are images, and otherwise come from `render()`."""

    def __init__(self, name: str, arguments: Mapping[str, Any]) -> None:
        self.name, self.env = name, _make(name, arguments)
        seen = self.env.observation_space
        parts: Mapping[Any, spaces.Space] = seen.spaces if isinstance(seen, spaces.Dict) else {None: seen}
        self._keys = [key for key, space in parts.items() if _is_picture(space)]
        if not self._keys and self.env.render_mode != "rgb_array":
            self.env.close()
            if "rgb_array" not in self.env.metadata.get("render_modes", ()):
                raise UserError(f"{name} has no pictures: its observations are not uint8 images, and it cannot render.")
            self.env = _make(name, {**arguments, "render_mode": "rgb_array"})
        self.space: Any = self.env.action_space
        if not isinstance(self.space, spaces.Discrete | spaces.MultiBinary | spaces.Box):
            self.env.close()
            raise UserError(f"The actions of {name} are {self.space}. Give Discrete, MultiBinary or Box actions.")
        self.width = spaces.flatdim(self.space)
        self.has_names = bool(names := self._own_names())
        self.names = names or [f"action {number}" for number in range(1, self.width + 1)]

    @property
    def fps(self) -> float | None:
        """Steps per second. ViZDoom reports its engine's rate, so that is divided by its `frame_skip`."""
        inner: Any = self.env.unwrapped
        rate = self.env.metadata.get("render_fps")
        return rate / inner.frame_skip if rate and type(inner).__module__.startswith("vizdoom") else rate

    def _own_names(self) -> list[str] | None:
        """Return the action names from Atari's `get_action_meanings` or from ViZDoom's buttons, if available."""
        inner: Any = self.env.unwrapped
        names = None
        with suppress(AttributeError):
            names = [str(name) for name in inner.get_action_meanings()]
        with suppress(AttributeError):
            names = buttons = [button.name for button in inner.game.get_available_buttons()]
            if isinstance(self.space, spaces.Discrete):
                names = ["+".join(np.compress(row, buttons)) or "NOOP" for row in inner.button_map]
        return names if names and len(names) == self.width else None

    def picture(self, observation: Any) -> np.ndarray:
        try:
            key = self._keys[0] if self._keys else None
            pixels = np.asarray(
                self.env.render() if not self._keys else observation if key is None else observation[key]
            )
        except gymnasium.error.DependencyNotInstalled as error:
            raise UserError(f"{self.name} cannot draw its pictures: {error}") from error
        if pixels.dtype != np.uint8 or pixels.ndim not in (2, 3):
            raise UserError(f"{self.name} renders {pixels.dtype} {list(pixels.shape)}, and not a uint8 picture.")
        return np.broadcast_to(np.atleast_3d(pixels)[..., :3], (*pixels.shape[:2], 3)).copy()

    def row(self, action: Any) -> np.ndarray:
        """Flatten an action to a float32 vector, which is one-hot for a discrete action."""
        return np.asarray(spaces.flatten(self.space, action), np.float32)

    def random_action(self, rng: np.random.Generator) -> Any:
        if not isinstance(self.space, spaces.Discrete):
            self.space.seed(int(rng.integers(2**31)))
            return self.space.sample()
        weights = np.array([FORWARD_WEIGHT if re.search("forward", name, re.I) else 1 for name in self.names])
        return int(self.space.start + rng.choice(self.width, p=weights / weights.sum()))
