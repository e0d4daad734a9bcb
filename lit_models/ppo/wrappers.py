"""What PPO puts around a user's environment."""

import copy
from typing import Any

import gymnasium


class CopyFinalObservation(gymnasium.Wrapper):
    """A vector resets an environment before it returns the episode's last observation. Some reuse their array."""

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        observation = copy.deepcopy(observation) if terminated or truncated else observation
        return observation, reward, terminated, truncated, info


class Flattened(gymnasium.wrappers.FlattenObservation):
    """PPO's own flattening, behind which it still finds pictures. A user's own makes them plain numbers."""
