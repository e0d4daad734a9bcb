"""The built-in environment with image observations, after bsuite's Catch (Osband et al., 2020, arXiv 1908.03568)."""

from typing import Any, ClassVar

import gymnasium
import numpy as np

CELLS = 11
CELL_PIXELS = 4
"""Images are 44×44, which the usual Atari network covers fully. At 40×40 its strides would crop the paddle."""


class Catch(gymnasium.Env):
    """Move a paddle under a falling ball, on a background of a new colour each time. A catch earns 1, and a miss -1."""

    metadata: ClassVar[dict[str, Any]] = {"render_modes": ["rgb_array"], "render_fps": 5}  # type: ignore[misc]

    def __init__(self, render_mode: str | None = None) -> None:
        side = CELLS * CELL_PIXELS
        self.observation_space = gymnasium.spaces.Box(0, 255, (side, side, 3), np.uint8)
        self.action_space = gymnasium.spaces.Discrete(3)
        self.render_mode = render_mode
        self.row = 0
        self.ball = 0
        self.paddle = 0
        self.background = [0, 0, 0]

    def get_action_meanings(self) -> list[str]:
        return ["LEFT", "NOOP", "RIGHT"]

    def render(self) -> Any:
        cells = np.full((CELLS, CELLS, 3), self.background, np.uint8)
        cells[-1, self.paddle] = (80, 200, 255)
        cells[self.row, self.ball] = (255, 220, 60)
        return cells.repeat(CELL_PIXELS, axis=0).repeat(CELL_PIXELS, axis=1)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.row = 0
        self.ball, self.paddle = self.np_random.integers(CELLS, size=2).tolist()
        self.background = self.np_random.integers(64, size=3).tolist()
        return self.render(), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        self.row += 1
        self.paddle = min(max(self.paddle + int(action) - 1, 0), CELLS - 1)
        landed = self.row == CELLS - 1
        if not landed:
            reward = 0.0
        elif self.ball == self.paddle:
            reward = 1.0
        else:
            reward = -1.0
        return self.render(), reward, landed, False, {}

    def state_dict(self) -> dict[str, Any]:
        return {"row": self.row, "ball": self.ball, "paddle": self.paddle, "background": self.background}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
