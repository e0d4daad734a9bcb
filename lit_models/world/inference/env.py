"""A simulator as a gymnasium environment."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from ...core.errors import UserError, require_at_least, require_choice
from ..geometry.cameras import ACTION_LABELS
from ..weights.bundle import Start
from .actions import ActionReader, as_array
from .simulator import Simulator

CONSTANT_MARGIN = 1e-3
"""The bounds of a dimension that never moved lie this far from its value, relative to it if it is above 1."""


class WorldEnv(gymnasium.Env[np.ndarray, Any]):
    """A `Simulator` as a gymnasium environment whose observations are images, uint8 [h,w,3].

    A step holds one action for a whole chunk, which is `sim.rows_per_step` rows of the data set, and returns the
    chunk's last frame as the observation. A policy that acts at the data set's rate can give `step` all of those rows.

    The action space follows the training data. It is a `Box` over each dimension's range, or for a camera model a
    `Discrete` whose action i is the label `labels[i]`. A model with both has a `Dict` of "action" and "camera", and one
    with neither has `Discrete(1)`. A step's `info["pictures"]` holds all of the chunk's frames. A dimension that was
    constant in training gets narrow bounds around its value, and the model gets that value for any action within them.

    Args:
        sim: The simulator. The environment steps a fork of it, so several environments can share one model.
        starts: The frames that an episode may start from, each in a form that `Simulator.reset` takes. The default is
            `Simulator.starts`. To start from another frame, call `reset(options={"start": picture})`.
        reward: A function `reward(picture, action)` of a step's last frame and action. By default the reward is 0.
        terminated: A function `terminated(picture)` that says whether the episode has ended. By default it never ends.
        max_episode_steps: An episode is truncated after this many steps. None sets no limit.
        prompt: The prompt, for a model that takes text. By default each start's own, or else as in `Simulator.reset`.
        render_mode: With "rgb_array", `render` returns the latest frame.

    Attributes:
        labels: The labels of the camera commands that occur in the training data.
    """

    metadata: dict[str, Any] = {"render_modes": ["rgb_array"]}  # noqa: RUF012

    def __init__(
        self,
        sim: Simulator,
        starts: Sequence[Any] | np.ndarray | None = None,
        reward: Callable[[np.ndarray, Any], float] | None = None,
        terminated: Callable[[np.ndarray], bool] | None = None,
        max_episode_steps: int | None = None,
        prompt: str | None = None,
        render_mode: str | None = None,
    ) -> None:
        if not isinstance(sim, Simulator):
            raise UserError(f"sim is {type(sim).__name__}. For a path, give Simulator.from_pretrained(path).")
        require_at_least(1, max_episode_steps=max_episode_steps)
        require_choice("render_mode", render_mode, (None, "rgb_array"))
        self.sim = sim.fork()
        if starts is None:
            starts = sim.starts
        elif _is_one_start(starts):
            starts = [starts]
        self.starts = list(starts)
        if not self.starts:
            raise UserError(
                "There are no pictures to start from. Give starts=[picture], with a uint8 camera frame [H,W,3], or "
                "load an export that was made with `litloom export --footage`."
            )
        self.reward = reward
        self.terminated = terminated
        self.max_episode_steps = max_episode_steps
        self.prompt = prompt
        self.render_mode = render_mode
        self.metadata = self.metadata | {"render_fps": sim.fps / sim.pictures_per_chunk}
        self.observation_space = spaces.Box(0, 255, self._begin(self.starts[0], 0).shape, np.uint8)

        reader = sim.action_reader
        parts = dict[str, spaces.Space[Any]]()
        self.labels: list[int] = []
        if reader.commands:
            self.labels = list(reader.origin.labels or range(ACTION_LABELS))
        if reader.width:
            parts["action"] = action_box(reader)
        if reader.commands:
            parts["camera"] = spaces.Discrete(len(self.labels))
        if len(parts) > 1:
            self.action_space = spaces.Dict(parts)
        elif parts:
            (self.action_space,) = parts.values()
        else:
            self.action_space = spaces.Discrete(1)
        self._picture: np.ndarray | None = None
        self._steps = 0

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        if unknown := set(options or ()) - {"start"}:
            raise UserError(f"reset has no option {min(unknown)!r}. Its only one is 'start'.")
        start = (options or {}).get("start", self.starts[self.np_random.integers(len(self.starts))])
        self._picture = self._begin(start, int(self.np_random.integers(2**31)))
        self._steps = 0
        return self._picture.copy(), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        if self._picture is None:
            raise UserError("The environment has no picture to start from. Call reset first.")
        pictures = self.sim.step(self._raw(action))
        self._picture = pictures[-1].copy()
        self._steps = self._steps + 1
        reward = 0.0
        if self.reward is not None:
            reward = float(self.reward(self._picture, action))
        terminated = self.terminated is not None and bool(self.terminated(self._picture))
        truncated = self.max_episode_steps is not None and self._steps >= self.max_episode_steps
        return self._picture.copy(), reward, terminated, truncated, {"pictures": pictures}

    def render(self) -> Any:
        if self.render_mode is None or self._picture is None:
            return None
        return self._picture.copy()

    def _begin(self, start: Any, seed: int) -> np.ndarray:
        return self.sim.reset(start, prompt=self.prompt, seed=seed)

    def _raw(self, action: Any) -> Any:
        """Convert an element of the action space into the form that the simulator takes."""
        width = self.sim.action_reader.width
        if isinstance(action, Mapping) and self.labels:
            raw = dict(action)
            if "action" in raw:
                raw["action"] = self._vector(raw["action"])
            if "camera" in raw:
                raw["camera"] = self._label(raw["camera"])
            return raw
        if width:
            return self._vector(action)
        if not self.labels:
            return None
        return self._label(action)

    def _vector(self, action: Any) -> Any:
        """Move values within the widened bounds of a constant dimension back to its training value."""
        reader = self.sim.action_reader
        values = as_array(action, "action")
        if reader.range is None or values.dtype.kind != "f" or values.shape[-1:] != (reader.width,):
            return action  # The simulator names what is wrong with it.
        low, high = _widened(*reader.range)
        tolerance = CONSTANT_MARGIN * (high - low)  # Rescaling may round an action past its bound.
        within = (low - tolerance <= values) & (values <= high + tolerance)
        return np.where(within & (low < reader.range[0]), values.clip(*reader.range), values)

    def _label(self, choice: Any) -> int:
        if choice not in range(len(self.labels)):
            raise UserError(f"The camera's action is {choice!r}; it must be from 0 to {len(self.labels) - 1}.")
        return self.labels[int(choice)]


def action_box(reader: ActionReader) -> spaces.Box:
    """Return the space of one row of actions: each dimension's range in training."""
    if reader.range is None:
        return spaces.Box(-np.inf, np.inf, (reader.width,), np.float32)
    return spaces.Box(*_widened(*reader.range), (reader.width,), np.float32)


def _is_one_start(starts: Any) -> bool:
    is_picture = getattr(starts, "ndim", None) == 3
    return is_picture or isinstance(starts, Start | Mapping)


def _widened(low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return bounds that all have a width, since `RescaleAction`, SAC and TD3 divide by it."""
    scale = np.maximum(np.abs(high), 1)
    margin = np.where(high - low <= 1e-6 * scale, CONSTANT_MARGIN * scale, 0).astype(np.float32)
    return low - margin, high + margin
