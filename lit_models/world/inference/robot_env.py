"""A simulator as gymnasium environments that a robot's policy runs in: one row of actions a step, as in its data."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from ...core.errors import UserError, require_at_least, require_choice, warn
from ..rendering.renderer import tiled
from .actions import as_array
from .env import action_box
from .robot_state import STATE_KEY
from .simulator import Simulator
from .worlds import Observations, as_starts, default_steps, judged_labels, open_worlds

ONLY_CAMERA = "observation.image"
CAMERA_PREFIX = "observation.images."
Judging = Callable[[dict[str, Any]], Any]


def with_lerobot_keys(observation: Mapping[str, Any]) -> dict[str, Any]:
    """Rename a data set's keys to those that LeRobot reads from an environment, and turns back into the data set's."""
    cameras = {key.removeprefix(CAMERA_PREFIX): value for key, value in observation.items() if key != STATE_KEY}
    renamed = {"pixels": cameras[ONLY_CAMERA] if list(cameras) == [ONLY_CAMERA] else cameras}
    if STATE_KEY in observation:
        renamed["agent_pos"] = observation[STATE_KEY]
    return renamed


class RobotVectorEnv(VectorEnv[Any, np.ndarray, np.ndarray]):
    """Many worlds of a `Simulator`. With an object model, they all take each step in one batch.

    An episode terminates on success, which the info holds as "is_success". Its world starts anew at the next step.
    An action beyond the recorded range is clipped to it.

    Args:
        sim: The simulator. It is not changed.
        num_envs: The number of worlds.
        starts: The observations that an episode may start from, as `Simulator.observe` returns them, or items of
            `Simulator.starts`. The default is the export's held-out episodes.
        success: A function of one world's observation, with the data set's keys, that says whether the task is done.
            The default is the model's judge. Without either, no episode succeeds.
        reward: The same for the reward. The default is the judge's, or else 1 on success.
        max_episode_steps: The number of rows after which an episode is truncated. The default is the length of the
            longest held-out episode, or else 20 seconds.
        dataset_keys: Observe the data set's own keys, in place of LeRobot's "pixels" and "agent_pos".
        render_mode: With "rgb_array", `render` returns each world's cameras side by side.
    """

    metadata: dict[str, Any] = {  # noqa: RUF012
        "render_modes": ["rgb_array"],
        "autoreset_mode": AutoresetMode.NEXT_STEP,
    }

    def __init__(
        self,
        sim: Simulator,
        num_envs: int,
        starts: Sequence[Any] | None = None,
        success: Judging | None = None,
        reward: Judging | None = None,
        max_episode_steps: int | None = None,
        dataset_keys: bool = False,
        render_mode: str | None = None,
    ) -> None:
        if not isinstance(sim, Simulator):
            raise UserError(f"sim is {type(sim).__name__}. For a path, give Simulator.from_pretrained(path).")
        require_at_least(1, num_envs=num_envs, max_episode_steps=max_episode_steps)
        require_choice("render_mode", render_mode, (None, "rgb_array"))
        self.num_envs = num_envs
        self.starts = as_starts(sim, starts)
        self.render_mode = render_mode
        self.metadata = self.metadata | {"render_fps": sim.rows_per_second}
        self._worlds = open_worlds(sim, num_envs)
        self._functions = {"success": success, "reward": reward}
        self._action_reader = copy.copy(sim.action_reader)
        if success is None and "success" not in judged_labels(sim):
            warn("This model has no judge of success that passed its test, so no episode will succeed. Give success=.")
        self._dataset_keys = dataset_keys
        self.max_episode_steps = max_episode_steps or default_steps(sim, self.starts)
        self.task_descriptions = [self.starts[0].task] * num_envs
        self._steps = np.zeros(num_envs, np.int64)
        self._has_ended = np.zeros(num_envs, bool)
        self._observations: Observations | None = None

        example = open_worlds(sim, 1)
        example.reset({0: self.starts[0]}, {0: 0})
        boxes = {key: _box_of(values[0]) for key, values in example.observe().items()}
        self.single_observation_space = _dict_space(self._keyed(boxes))
        self.single_action_space = action_box(sim.action_reader)
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)

    def reset(
        self, *, seed: int | Sequence[int] | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Start every world. With a seed s, world i takes start s + i, so that consecutive seeds cover all starts.

        The option "start" gives all worlds the start with that index instead.
        """
        if unknown := set(options or ()) - {"start"}:
            raise UserError(f"reset has no option {min(unknown)!r}. Its only one is 'start'.")
        seeds = None
        if seed is not None:
            seeds = [int(one) for one in np.atleast_1d(seed)]
            if np.ndim(seed) == 0:
                seeds = list(range(seeds[0], seeds[0] + self.num_envs))
            if len(seeds) != self.num_envs:
                raise UserError(f"There are {len(seeds)} seeds for {self.num_envs} worlds. Give one, or one for each.")
            super().reset(seed=seeds[0])
        start: Any = (options or {}).get("start")
        if start is not None and not (isinstance(start, int | np.integer) and 0 <= start < len(self.starts)):
            raise UserError(f"The option 'start' must be an index from 0 to {len(self.starts) - 1}.")
        self._begin(range(self.num_envs), seeds, None if start is None else int(start))
        return self._observe(), self._info(np.zeros(self.num_envs, bool))

    def step(self, actions: np.ndarray) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        rows = as_array(actions, "array of actions")
        if rows.shape != self.action_space.shape:
            raise UserError(f"The actions have shape {rows.shape}. Give one row a world: {self.action_space.shape}.")
        if rows.dtype.kind not in "fiub" or not np.isfinite(rows).all():
            raise UserError("The actions must be finite numbers.")
        self._action_reader.warn_if_unlike_training(rows.astype(np.float32))
        self._worlds.step(rows.astype(np.float32))
        self._steps += 1
        is_new = self._has_ended.copy()
        if is_new.any():
            self._begin(is_new.nonzero()[0].tolist())
        observations = self._observe()
        rewards, successes = self._judge()
        terminated = successes & ~is_new
        truncated = self._steps >= self.max_episode_steps
        self._has_ended = terminated | truncated
        return observations, np.where(is_new, 0.0, rewards), terminated, truncated, self._info(terminated)

    def render(self) -> Any:
        if self.render_mode is None or self._observations is None:
            return None
        cameras = [values for key, values in self._observations.items() if key != STATE_KEY]
        return tuple(tiled(pictures) for pictures in zip(*cameras, strict=True))

    def call(self, name: str) -> tuple[Any, ...]:
        """Return each world's `render`, `task_description` or `_max_episode_steps`, as LeRobot asks for them."""
        if name == "render":
            return self.render() or (None,) * self.num_envs
        if name in ("task_description", "task"):
            return tuple(self.task_descriptions)
        if name == "_max_episode_steps":
            return (self.max_episode_steps,) * self.num_envs
        raise AttributeError(f"The worlds have no attribute {name!r}.")

    get_attr = call

    def _begin(self, numbers: Sequence[int], seeds: Sequence[int] | None = None, start: int | None = None) -> None:
        if seeds is None:
            seeds = self.np_random.integers(2**31, size=len(numbers)).tolist()
        by_world = dict(zip(numbers, seeds, strict=True))
        starts = {}
        for number, seed in by_world.items():
            starts[number] = self.starts[seed % len(self.starts) if start is None else start]
            self.task_descriptions[number] = starts[number].task
        self._worlds.reset(starts, by_world)
        self._steps[list(numbers)] = 0
        self._has_ended[list(numbers)] = False

    def _observe(self) -> dict[str, Any]:
        self._observations = self._worlds.observe()
        return self._keyed({key: values.copy() for key, values in self._observations.items()})

    def _keyed(self, observation: Mapping[str, Any]) -> dict[str, Any]:
        if self._dataset_keys:
            return dict(observation)
        return with_lerobot_keys(observation)

    def _judge(self) -> tuple[np.ndarray, np.ndarray]:
        judged = self._worlds.judged()
        for name, function in self._functions.items():
            if function is not None:
                judged[name] = np.array([self._called(name, function, number) for number in range(self.num_envs)])
        successes = judged.get("success", np.zeros(self.num_envs)).astype(bool)
        return judged.get("reward", successes).astype(np.float64), successes

    def _called(self, name: str, function: Judging, number: int) -> float:
        assert self._observations is not None
        value = function({**_of_world(self._observations, number), "task": self.task_descriptions[number]})
        if name == "success" and value not in (False, True):
            raise UserError(f"The success function returned {value!r:.80}, and not a bool. A number can be the reward.")
        return float(value)

    def _info(self, successes: np.ndarray) -> dict[str, Any]:
        return {"is_success": successes.copy(), "_is_success": np.ones(self.num_envs, bool)}


class RobotEnv(gymnasium.Env[Any, np.ndarray]):
    """One world of a `RobotVectorEnv`, whose arguments it takes, except `num_envs`."""

    metadata: dict[str, Any] = {"render_modes": ["rgb_array"]}  # noqa: RUF012

    def __init__(
        self,
        sim: Simulator,
        starts: Sequence[Any] | None = None,
        success: Judging | None = None,
        reward: Judging | None = None,
        max_episode_steps: int | None = None,
        dataset_keys: bool = False,
        render_mode: str | None = None,
    ) -> None:
        self._worlds = RobotVectorEnv(sim, 1, starts, success, reward, max_episode_steps, dataset_keys, render_mode)
        self.starts = self._worlds.starts
        self.render_mode = render_mode
        self.metadata = self.metadata | {"render_fps": sim.rows_per_second}
        self.observation_space = self._worlds.single_observation_space
        self.action_space = self._worlds.single_action_space
        self._max_episode_steps = self._worlds.max_episode_steps

    @property
    def task_description(self) -> str:
        return self._worlds.task_descriptions[0]

    task = task_description

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        if seed is None:
            seed = int(self.np_random.integers(2**31))
        observations, _ = self._worlds.reset(seed=seed, options=options)
        return _of_world(observations, 0), {"is_success": False}

    def step(self, action: np.ndarray) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        row = as_array(action, "action")
        if row.shape != self.action_space.shape:
            raise UserError(f"The action has shape {row.shape}. Give one row: {self.action_space.shape}.")
        self._worlds._has_ended[:] = False  # A single environment goes on until its user resets it.
        observations, rewards, terminated, truncated, _ = self._worlds.step(row[None])
        is_success = bool(terminated[0])
        return _of_world(observations, 0), float(rewards[0]), is_success, bool(truncated[0]), {"is_success": is_success}

    def render(self) -> Any:
        (picture,) = self._worlds.call("render")
        return picture


def _of_world(batch: Mapping[str, Any], number: int) -> dict[str, Any]:
    return {
        key: _of_world(values, number) if isinstance(values, Mapping) else values[number].copy()
        for key, values in batch.items()
    }


def _box_of(example: np.ndarray) -> spaces.Box:
    if example.dtype == np.uint8:
        return spaces.Box(0, 255, example.shape, np.uint8)
    largest = float(np.finfo(np.float32).max)
    return spaces.Box(-largest, largest, example.shape, np.float32)


def _dict_space(nested: Mapping[str, Any]) -> spaces.Dict:
    return spaces.Dict({key: _dict_space(part) if isinstance(part, dict) else part for key, part in nested.items()})
