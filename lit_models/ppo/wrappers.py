"""The gymnasium wrappers that PPO puts around a user's environment."""

import copy
from typing import Any

import gymnasium


class CopyFinalObservation(gymnasium.Wrapper):
    """Copies an episode's final observation, because the auto-reset may overwrite the environment's array."""

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        observation = copy.deepcopy(observation) if terminated or truncated else observation
        return observation, reward, terminated, truncated, info


class Flattened(gymnasium.wrappers.FlattenObservation):
    """Marks PPO's own flattening, so that images are still detected. A user's flattening makes them plain vectors."""
