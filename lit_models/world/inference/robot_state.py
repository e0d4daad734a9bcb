"""The robot's state beside a simulator's pictures: checking the one that a user gives, and stepping it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch

from ...core.errors import UserError, warn
from ...state import StateHistory, StateModel
from .actions import as_array

STATE_KEY = "observation.state"
FAR_DEVIATIONS = 20


def without_state(frames: Any) -> tuple[Any, Any]:
    """Separate the cameras from the state in what `observe` returned, or in a list of such observations."""
    if isinstance(frames, Mapping) and STATE_KEY in frames:
        return _cameras(frames), frames[STATE_KEY]
    is_list = isinstance(frames, list | tuple) and len(frames) > 0
    if is_list and all(isinstance(frame, Mapping) and STATE_KEY in frame for frame in frames):
        return [_cameras(frame) for frame in frames], [frame[STATE_KEY] for frame in frames]
    return frames, None


def _cameras(observation: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in observation.items() if key != STATE_KEY}


@dataclass(frozen=True)
class RobotState:
    """One episode's state. It stays on the CPU, since a step is a few dozen operations on a few dozen numbers."""

    model: StateModel
    history: StateHistory

    @classmethod
    def start(cls, model: StateModel | None, given: Any, frames: int, actions: np.ndarray | None) -> Self:
        """Begin with one state [S], or with one for each of the `frames`, between which the `actions` were taken."""
        if model is None:
            raise UserError(
                "This model has no state, so the one given would do nothing. Leave it out, or open an export that "
                "holds a state model, as those of `litloom demo` and of `litloom export --state-model` do."
            )
        states = _read(given, model, frames)
        if len(states) == 1 or actions is None:
            return cls(model, StateHistory.at_rest(states[-1:]))
        last_action = torch.from_numpy(actions[-1:].astype(np.float32))
        return cls(model, StateHistory(states[-1:], states[-1:] - states[-2:-1], last_action))

    @property
    def values(self) -> np.ndarray:
        return self.history.state[0].numpy().copy()

    def after(self, actions: np.ndarray) -> "RobotState":
        """Return the state after these rows [T,A]."""
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            _, history = self.model.network(self.history, torch.tensor(actions[None], dtype=torch.float32))
        return RobotState(self.model, history)


def _read(given: Any, model: StateModel, frames: int) -> torch.Tensor:
    width, _ = model.widths
    values = as_array(given, "state")
    if values.shape not in ((width,), (frames, width)):
        each = f", or [{frames}, {width}] with one for each frame" if frames > 1 else ""
        columns = ", ".join(model.columns.state_keys or ["its training data"])
        raise UserError(f"The state has shape {list(values.shape)}, and must have [{width}]{each}, as in {columns}.")
    if values.dtype.kind not in "fiub" or not (np.abs(values) < np.finfo(np.float32).max).all():
        raise UserError("The state must be finite numbers.")
    states = torch.from_numpy(values.astype(np.float32)).reshape(-1, width)
    linear = model.network.linear
    deviations = ((states[-1] - linear.state_mean) / linear.state_scale()).abs()
    if deviations.max() > FAR_DEVIATIONS:
        number = int(deviations.argmax())
        warn(
            f"Number {number} of the state is {states[-1, number]:.4g}, far from its mean of "
            f"{linear.state_mean[number]:.4g} in training. Give the state in the data set's units and order."
        )
    return states
