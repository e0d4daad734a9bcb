"""The built-in environment. Its state can be saved, so a run on it resumes exactly."""

from typing import Any

import gymnasium
import numpy as np

CELLS = 9
TIME_LIMIT = 12


class Beacon(gymnasium.Env):
    """Step left, stay or step right along a line, to a beacon. Arriving earns 1, and every other step costs 0.1."""

    def __init__(self) -> None:
        self.observation_space = gymnasium.spaces.Box(-1, 1, (2,), np.float32)
        self.action_space = gymnasium.spaces.Discrete(3, start=-1)
        self.place = 0
        self.beacon = 0
        self.steps = 0

    def get_action_meanings(self) -> list[str]:
        return ["LEFT", "NOOP", "RIGHT"]

    def _observe(self) -> np.ndarray:
        return np.array([self.place, self.beacon], np.float32) * 2 / (CELLS - 1) - 1

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.place, self.beacon = self.np_random.choice(CELLS, 2, replace=False).tolist()
        self.steps = 0
        return self._observe(), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        self.place = min(max(self.place + int(action), 0), CELLS - 1)
        self.steps += 1
        arrived = self.place == self.beacon
        reward = 1.0 if arrived else -0.1
        truncated = not arrived and self.steps == TIME_LIMIT
        return self._observe(), reward, arrived, truncated, {}

    def state_dict(self) -> dict[str, int]:
        return {"place": self.place, "beacon": self.beacon, "steps": self.steps}

    def load_state_dict(self, state: dict[str, int]) -> None:
        vars(self).update(state)
