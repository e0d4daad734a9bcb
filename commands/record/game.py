"""A gymnasium environment wrapped for `litloom record`: RGB frames, and actions as vectors with named dimensions."""

from collections.abc import Mapping
from enum import EnumType
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from ...lit_models.core.errors import UserError
from ...lit_models.ppo import EnvSource
from ...lit_models.ppo.frames import as_rgb, steps_per_second
from ...lit_models.ppo.wrappers import Checked
from .views import LARGEST_CODE, RENDER, View, cameras_among, holds_codes, is_small, views_in

FORWARD_WEIGHT = 3
"""The sampling weight of "forward" actions, relative to 1 for the others.

A random agent otherwise mostly faces a wall.
"""


def _make(source: EnvSource) -> Checked:
    env = source.make()
    if not isinstance(env, gymnasium.Env):
        env.close()
        raise UserError(f"{source.label} makes a vector of environments. Give one that makes a single environment.")
    return Checked(env, source.label)


def _combination_name(pressed: Any, buttons: list[str]) -> str:
    """Name one of ViZDoom's discrete actions. `pressed` has a 0 or a 1 for each button."""
    if not any(pressed):
        return "NOOP"
    return "+".join(np.compress(pressed, buttons))


class Game:
    """Wraps an environment. Frames come from its observations if those hold a picture, and otherwise from `render()`.

    Args:
        name: A gymnasium id, or a factory's module:name.
        arguments: The environment's arguments.
        view: The value of --view.
    """

    def __init__(self, name: str, arguments: Mapping[str, Any], view: str | None = None) -> None:
        self.name = name
        source = EnvSource(name, 1, arguments)
        self.env = _make(source)
        try:
            self._require_known_actions()
            drawing = source.rendering(self.env)
            can_render = self.env.render_mode == "rgb_array" or drawing is not None
            self.view = self._choose_view(view, can_render)
            """The part of the observation that is filmed, or None for what the environment renders."""
        except BaseException:
            self.env.close()
            raise
        if self.view is None and self.env.render_mode != "rgb_array" and drawing is not None:
            self.env.close()
            self.env = _make(drawing)
        self.space: Any = self.env.action_space
        self.width = spaces.flatdim(self.space)
        self.fps = steps_per_second(self.env)
        names = self._own_names()
        self.has_names = len(names) == len(set(names)) == self.width
        if self.has_names:
            self.names = names
        else:
            self.names = [f"action {number}" for number in range(1, self.width + 1)]
        self._shape: tuple[int, ...] | None = None

    def _require_known_actions(self) -> None:
        space = self.env.action_space
        if not isinstance(space, spaces.Discrete | spaces.MultiBinary | spaces.Box):
            raise UserError(f"The actions of {self.name} are {space}. Give Discrete, MultiBinary or Box actions.")

    def _choose_view(self, name: str | None, can_render: bool) -> View | None:
        if name is None:
            return self._default_view(can_render)
        return self._named_view(name, can_render)

    def _default_view(self, can_render: bool) -> View | None:
        views = views_in(self.env.observation_space)
        for view in cameras_among(views):
            if can_render and is_small(view):
                continue
            if not holds_codes(view, self.env):
                return view
        if can_render:
            return None
        if not views:
            raise UserError(
                f"{self.name} has no pictures: its observations hold no single uint8 image, and it cannot render. "
                'Give it the render mode "rgb_array", and give its factory the argument render_mode.'
            )
        raise UserError(
            f"{self.name} cannot render, and its {views[0].name} does not look like a camera's picture, either by its "
            f'name or because it never exceeds {LARGEST_CODE} of 255. Give it the render mode "rgb_array", or to '
            f"record those values as they are, give --view {views[0].name}."
        )

    def _named_view(self, name: str, can_render: bool) -> View | None:
        choices: dict[str, View | None] = {view.name: view for view in views_in(self.env.observation_space)}
        if can_render:
            choices[RENDER] = None
        if name in choices:
            return choices[name]
        fault = f"--view {name} is not a picture of {self.name}."
        if not choices:
            raise UserError(f"{fault} It has none, and cannot render.")
        raise UserError(f"{fault} Choose from: {', '.join(choices)}.")

    def _own_names(self) -> list[str]:
        """Return the actions' names as Atari, ViZDoom or MiniGrid give them, or none."""
        inner: Any = self.env.unwrapped
        if self.env.has_wrapper_attr("get_action_meanings"):
            return [str(name) for name in self.env.get_wrapper_attr("get_action_meanings")()]
        if hasattr(getattr(inner, "game", None), "get_available_buttons"):
            buttons = [button.name for button in inner.game.get_available_buttons()]
            if isinstance(self.space, spaces.Discrete):
                return [_combination_name(pressed, buttons) for pressed in getattr(inner, "button_map", ())]
            return buttons
        if isinstance(getattr(inner, "actions", None), EnumType) and isinstance(self.space, spaces.Discrete):
            by_number = {action.value: action.name for action in inner.actions if isinstance(action.value, int)}
            numbers = range(self.space.start, self.space.start + self.width)
            return [by_number[number] for number in numbers if number in by_number]
        return []

    def picture(self, observation: Any) -> np.ndarray:
        """Return the current frame [H,W,3]."""
        try:
            if self.view is None:
                drawn = self.env.render()
            else:
                drawn = self.view.of(observation)
            pixels = as_rgb(drawn, self.name)
        except (gymnasium.error.DependencyNotInstalled, ImportError, NotImplementedError) as error:
            reason = str(error) or "it has no render()."
            raise UserError(f"{self.name} cannot draw its pictures: {reason}") from error
        if self._shape is None:
            self._shape = pixels.shape
        if pixels.shape != self._shape:
            raise UserError(
                f"{self.name} drew pictures of {list(self._shape)}, and now one of {list(pixels.shape)}. "
                "A data set has one size, so make it draw them alike."
            )
        return pixels

    def row(self, action: Any) -> np.ndarray:
        """Flatten an action to a float32 vector, which is one-hot for a discrete action."""
        return np.asarray(spaces.flatten(self.space, action), np.float32)

    def random_action(self, rng: np.random.Generator) -> Any:
        if not isinstance(self.space, spaces.Discrete):
            self.space.seed(int(rng.integers(2**31)))
            return self.space.sample()
        is_forward = ["forward" in name.lower() for name in self.names]
        weights = np.where(is_forward, FORWARD_WEIGHT, 1)
        index = rng.choice(self.width, p=weights / weights.sum())
        return int(self.space.start + index)
