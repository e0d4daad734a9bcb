"""Several episodes of a simulator, stepped one row of actions at a time, as a policy acts."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from ...core.errors import UserError, warn
from ...objects import ObjectWorlds
from ..weights.bundle import Start
from ..weights.evaluation_starts import EvaluationStart, read_evaluation_starts
from .pictures import read_frames
from .robot_state import STATE_KEY, RobotState, without_state
from .simulator import Simulator

DEFAULT_SECONDS = 20
SHORTEST_EPISODE = 10
"""A recording of at most this many rows only shows a start."""
Observations = dict[str, np.ndarray]


def as_starts(sim: Simulator, starts: Sequence[Any] | None) -> list[EvaluationStart]:
    """Convert observations or items of `Simulator.starts`. The default is the export's held-out episodes."""
    if starts is None:
        recorded: Sequence[Any] = read_evaluation_starts(sim.export) or sim.starts
        starts = with_every_object(sim, [_as_start(sim, start) for start in recorded])
    elif isinstance(starts, Mapping | Start | EvaluationStart):
        starts = [starts]
    if not len(starts):
        raise UserError(
            "There are no pictures to start from. Give starts, each a dictionary of the cameras and the state, or "
            "load an export that was made with `litloom export --footage`."
        )
    return [_as_start(sim, start) for start in starts]


def with_every_object(sim: Simulator, starts: list[EvaluationStart]) -> list[EvaluationStart]:
    """Leave out the starts that an object model cannot begin from, with a warning."""
    if sim.object_model is None or not starts:
        return starts
    (view,) = sim.model.origin.camera_names
    usable = [start for start in starts if sim.object_model.can_start_from(start.observation[view])]
    if not usable:
        raise UserError("No start shows all of the model's objects. Give episodes of the scene that it trained on.")
    if len(usable) < len(starts):
        warn(f"Left out {len(starts) - len(usable)} of {len(starts)} starts, in which an object is not in view.")
    return usable


def _as_start(sim: Simulator, start: Any) -> EvaluationStart:
    views = sim.model.origin.camera_names
    if isinstance(start, Start):
        observation = dict(start.cameras or {views[0]: start.picture})
        if start.state is not None and sim.state_model is not None:
            observation[STATE_KEY] = start.state
        action = None if start.actions is None or not len(start.actions) else start.actions[0]
        start = EvaluationStart(observation, action, start.prompt or "", start.episode)
    elif isinstance(start, Mapping):
        start = EvaluationStart(dict(start))
    elif not isinstance(start, EvaluationStart):
        start = EvaluationStart({views[0]: start})
    if sim.state_model is not None and STATE_KEY not in start.observation:
        raise UserError(f"This model has a state, so each start needs one under {STATE_KEY!r}, beside its cameras.")
    return start


def default_steps(sim: Simulator, starts: Sequence[EvaluationStart]) -> int:
    """Return the length of the longest episode among the starts and the export's own held-out ones."""
    longest = max((start.rows or 0 for start in (*starts, *read_evaluation_starts(sim.export))), default=0)
    if longest > SHORTEST_EPISODE:
        return longest
    return round(DEFAULT_SECONDS * sim.rows_per_second)


def idle_action(sim: Simulator, start: EvaluationStart) -> np.ndarray:
    """Return the action that keeps the robot where it starts: its own position as the target, and no velocity."""
    reader = sim.action_reader
    if sim.state_model is not None:
        state = torch.tensor(np.asarray(start.observation[STATE_KEY]), dtype=torch.float32)
        action = sim.state_model.network.linear.holding_action(state[None])[0].numpy()
    elif start.action is not None:
        rest = reader.inputs.rest_action or [None] * reader.width
        action = np.where([value is not None for value in rest[-reader.width :]], 0, start.action)
    else:
        raise UserError("A model without a state needs each start's first action, to tell which action is idle.")
    if reader.range is not None:
        action = action.clip(*reader.range)
    return action.astype(np.float32)


def open_worlds(sim: Simulator, count: int) -> "ObjectModelWorlds | WorldModelWorlds":
    if not sim.action_reader.width or sim.action_reader.commands:
        raise UserError("A policy needs a model whose actions are vectors of numbers. For any other, use WorldEnv.")
    if sim.object_model is not None:
        return ObjectModelWorlds(sim, count)
    return WorldModelWorlds(sim, count)


def judged_labels(sim: Simulator) -> set[str]:
    """Return which of "reward" and "success" the worlds' `judged` gives."""
    judges = [judge for judge in (sim.object_model, sim.reward_model) if judge is not None]
    return {name for judge in judges for name in judge.judged_labels}


def _judged_pictures(sim: Simulator, observations: Observations) -> dict[str, np.ndarray]:
    assert sim.reward_model is not None
    views = sim.reward_model.views or sim.model.origin.camera_names
    return sim.reward_model.judge([observations[view] for view in views])


class ObjectModelWorlds:
    """All the worlds take a step in one batch, and each row moves the objects."""

    def __init__(self, sim: Simulator, count: int) -> None:
        assert sim.object_model is not None
        self.sim = sim
        self.model = sim.object_model
        self._count = count
        self._worlds: ObjectWorlds | None = None

    def reset(self, starts: Mapping[int, EvaluationStart], seeds: Mapping[int, int]) -> None:
        """Start the worlds with these numbers anew. The first call must start them all."""
        parts = []
        for number in range(self._count):
            if number not in starts:
                parts.append(self._started()[number])
                continue
            cameras, state = without_state(starts[number].observation)
            (frames,) = read_frames(cameras, self.sim.model.origin.camera_names)
            checked = RobotState.start(self.sim.state_model, state, 1, None)
            parts.append(ObjectWorlds.start(self.model, [frames[-1]], checked.values[None]))
        self._worlds = ObjectWorlds.joined(parts)

    def step(self, actions: np.ndarray) -> None:
        self._worlds = self._started().after(actions[:, None])

    def observe(self) -> Observations:
        worlds = self._started()
        (view,) = self.sim.model.origin.camera_names
        return {view: worlds.pictures(), STATE_KEY: worlds.states}

    def judged(self) -> dict[str, np.ndarray]:
        """The reward model judges the pictures for what the object model's own judge does not."""
        judged = self._started().judged()
        if self.sim.reward_model is None or set(self.sim.reward_model.judged_labels) <= set(judged):
            return judged
        return _judged_pictures(self.sim, self.observe()) | judged

    def _started(self) -> ObjectWorlds:
        if self._worlds is None:
            raise UserError("The environment has no picture to start from. Call reset first.")
        return self._worlds


class _WorldModelEpisode:
    """The state follows each row. The pictures change only once the rows fill one of the world model's steps."""

    def __init__(self, sim: Simulator, start: EvaluationStart, seed: int) -> None:
        self.sim = sim.fork()
        cameras, state = without_state(start.observation)
        prompt = start.task if start.task and sim.action_reader.inputs.text_dim else None
        self.sim.reset(cameras, prompt=prompt, seed=seed)
        self.state = None if state is None else RobotState.start(sim.state_model, state, 1, None)
        self.rows: list[np.ndarray] = []
        self.pictures: Observations | None = None
        self.judgement: dict[str, np.ndarray] | None = None

    def step(self, action: np.ndarray) -> None:
        if self.state is not None:
            self.state = self.state.after(action[None])
        self.rows.append(action.copy())
        if len(self.rows) == self.sim.rows_per_step:
            self.sim.step(np.stack(self.rows))
            self.rows = []
            self.pictures = None
            self.judgement = None

    def observe(self) -> Observations:
        if self.pictures is None:
            self.pictures = self.sim.observe()
        if self.state is None:
            return self.pictures
        return {**self.pictures, STATE_KEY: self.state.values}

    def judged(self) -> dict[str, np.ndarray]:
        if self.judgement is None:
            self.judgement = _judged_pictures(self.sim, {key: values[None] for key, values in self.observe().items()})
        return self.judgement


class WorldModelWorlds:
    """The same interface over a world model, whose worlds take their steps one after another."""

    def __init__(self, sim: Simulator, count: int) -> None:
        self.sim = sim
        self._episodes: dict[int, _WorldModelEpisode] = {}

    def reset(self, starts: Mapping[int, EvaluationStart], seeds: Mapping[int, int]) -> None:
        for number, start in sorted(starts.items()):
            self._episodes[number] = _WorldModelEpisode(self.sim, start, seeds[number])

    def step(self, actions: np.ndarray) -> None:
        if not self._episodes:
            raise UserError("The environment has no picture to start from. Call reset first.")
        if self.sim.action_reader.range is not None:
            actions = actions.clip(*self.sim.action_reader.range)
        for episode, action in zip(self._episodes.values(), actions, strict=True):
            episode.step(action)

    def observe(self) -> Observations:
        each = [episode.observe() for episode in self._episodes.values()]
        return {key: np.stack([observation[key] for observation in each]) for key in each[0]}

    def judged(self) -> dict[str, np.ndarray]:
        if self.sim.reward_model is None:
            return {}
        each = [episode.judged() for episode in self._episodes.values()]
        return {name: np.concatenate([values[name] for values in each]) for name in each[0]}
