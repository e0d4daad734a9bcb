"""The gymnasium wrappers that PPO and `litloom record` put around a user's environment."""

import copy
import traceback
from typing import Any

import gymnasium
from gymnasium import spaces

from ..core.errors import UserError
from .conformance import Mismatch, checked_flag, checked_observation, checked_reward, described, named_leaves, part_name

_SIGNATURES = {
    "reset": "reset(self, *, seed=None, options=None) must return (observation, info)",
    "step": "step(self, action) must return (observation, reward, terminated, truncated, info)",
}


class Checked(gymnasium.Wrapper):
    """Raises `UserError` when the environment returns what gymnasium's interface or its own spaces do not allow.

    It also copies an episode's final observation, because an automatic reset may overwrite the environment's array.
    Without `keeps_info` it drops `info`, which a vector environment can stack only if each entry keeps its shape.
    """

    def __init__(self, env: gymnasium.Env, label: str, keeps_info: bool = True) -> None:
        super().__init__(env)
        self.label = label
        self.keeps_info = keeps_info
        self.declared = env.observation_space
        self.steps = 0

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        self.steps = 0
        try:
            observation, info = _unpacked("reset", self.env.reset(seed=seed, options=options), 2)
            observation = checked_observation(self.declared, observation)
        except Exception as error:
            self._explain("reset", error)
            raise
        if not self.keeps_info:
            info = {}
        return observation, info

    def step(self, action: Any) -> Any:
        self.steps += 1
        try:
            observation, reward, terminated, truncated, info = _unpacked("step", self.env.step(action), 5)
            terminated = checked_flag("terminated", terminated)
            truncated = checked_flag("truncated", truncated)
            observation = checked_observation(self.declared, observation, terminated)
            reward = checked_reward(reward)
        except Exception as error:
            self._explain("step", error)
            raise
        if terminated or truncated:
            observation = copy.deepcopy(observation)
        if not self.keeps_info:
            info = {}
        return observation, reward, terminated, truncated, info

    def _explain(self, method: str, error: Exception) -> None:
        """Raise `UserError` for a breach of the interface. An error in the user's own code keeps its traceback."""
        if self.steps:
            place = f"{self.label}, at step {self.steps} of an episode"
        else:
            place = self.label
        if isinstance(error, Mismatch):
            raise UserError(f"The environment {place}: {method}() returned {error}") from None
        if isinstance(error, gymnasium.error.DependencyNotInstalled):
            raise UserError(f"The environment {self.label} lacks a library: {error}") from error
        # A wrapper inside this one, such as the time limit, meets a wrong signature or result first.
        frame, _ = list(traceback.walk_tb(error.__traceback__))[-1]
        module = frame.f_globals.get("__name__", "")
        is_in_wrapper = module.startswith(("gymnasium.core", "gymnasium.wrappers", "gymnasium.utils"))
        is_wrong_call = isinstance(error, TypeError) and frame.f_code.co_name == method and module == __name__
        if is_in_wrapper or is_wrong_call:
            cause = str(error).rstrip(".") or type(error).__name__
            raise UserError(
                f"The environment {place}: {method}() does not follow gymnasium's interface ({cause}). "
                f"{_SIGNATURES[method]}, with an observation of its observation_space."
            ) from error


def _unpacked(method: str, result: Any, count: int) -> Any:
    if not isinstance(result, tuple | list):
        raise Mismatch(f"{described(result)}. {_SIGNATURES[method]}.")
    if len(result) != count:
        raise Mismatch(f"{len(result)} values. {_SIGNATURES[method]}.")
    if not isinstance(result[-1], dict):
        raise Mismatch(f"{described(result[-1])} in place of the dictionary info. {_SIGNATURES[method]}.")
    return result


def require_numbers(space: Any, label: str) -> None:
    """Refuse an observation space with a part that gymnasium cannot flatten into a vector of fixed size."""
    unfit = [(path, part) for path, part in named_leaves(space) if not _is_flattenable(part)]
    if not unfit:
        return
    path, part = unfit[0]
    remedy = "Encode it as numbers in a wrapper"
    others = []
    if isinstance(space, spaces.Dict):
        unfit_keys = {unfit_path[0] for unfit_path, _ in unfit}
        others = [key for key in space.spaces if key not in unfit_keys]
    if others:
        wrapped = f"gymnasium.wrappers.FilterObservation(env, {others})"
        remedy += f", or to train without it, give a factory that returns {wrapped}"
    raise UserError(
        f"The {part_name(path)} of {label} is a {type(part).__name__}, and PPO takes only a fixed count of numbers. "
        f"{remedy}."
    )


def _is_flattenable(space: Any) -> bool:
    try:
        return isinstance(spaces.flatten_space(space), spaces.Box)
    except (NotImplementedError, ValueError):
        return False


class Flattened(gymnasium.wrappers.FlattenObservation):
    """Marks PPO's own flattening, so that images are still detected. A user's flattening makes them plain vectors."""

    def observation(self, observation: Any) -> Any:
        try:
            return super().observation(observation)
        except (KeyError, IndexError, TypeError, ValueError) as error:  # `Checked` has seen all but text and the like.
            raise UserError(
                f"The environment's observation {described(observation)} is not in its observation_space ({error!r}). "
                "If it holds text, check the space's charset and max_length."
            ) from error
