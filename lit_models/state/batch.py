"""A batch for `StateModel`, and the record of what its numbers mean."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NotRequired, Protocol, TypedDict, runtime_checkable

from torch import Tensor

from ..core.errors import UserError
from .fitting import Trajectory

SAME_RATE_TOLERANCE = 0.01


class StateBatch(TypedDict):
    """A batch for `StateModel`, in the data set's own units and at its own rate.

    Attributes:
        state: [B,T+1,S]. The model is given the first row, and predicts the others.
        action: [B,T,A]. Row t is the action taken in state t.
        mask: [B,T], false for the actions that only pad the end of a short clip. Each clip needs one that is real.
    """

    state: Tensor
    action: Tensor
    mask: NotRequired[Tensor]


@dataclass(frozen=True)
class StateColumns:
    """Where in a data set the numbers came from. A field is None if that is unknown, as with a user's own loader.

    Attributes:
        state_keys: The columns that make a state.
        action_keys: The columns that make an action.
        fps: Rows per second.
    """

    state_keys: list[str] | None = None
    action_keys: list[str] | None = None
    fps: float | None = None

    def difference(self, other: "StateColumns") -> str | None:
        """Describe a field that both know and that differs, if there is one."""
        for name in ("state_keys", "action_keys"):
            ours = getattr(self, name)
            theirs = getattr(other, name)
            if ours and theirs and ours != theirs:
                return f"{name}: the first has {','.join(ours)}, and the second {','.join(theirs)}"
        if self.fps and other.fps and not math.isclose(self.fps, other.fps, rel_tol=SAME_RATE_TOLERANCE):
            return f"fps: {self.fps:.4g} and {other.fps:.4g}"
        return None


@runtime_checkable
class HasTrajectories(Protocol):
    """A data module that describes its states and actions once it is set up."""

    columns: StateColumns

    def trajectories(self) -> Sequence[Trajectory]:
        """Return training episodes, from which the statistics and the linear model are fitted."""


def widths_of(batch: Any) -> tuple[int, int]:
    """Return S and A, and refuse what is no `StateBatch`."""
    if not isinstance(batch, Mapping) or not all(isinstance(batch.get(key), Tensor) for key in ("state", "action")):
        raise UserError("A batch must be a dictionary with the tensors 'state' [B,T+1,S] and 'action' [B,T,A].")
    state = batch["state"]
    action = batch["action"]
    has_axes = state.ndim == action.ndim == 3 and state.numel() > 0 and action.numel() > 0
    if not has_axes or state.shape[:2] != (len(action), action.shape[1] + 1):
        raise UserError(
            f"The batch's state is {list(state.shape)}, and its action is {list(action.shape)}. Give [B,T+1,S] and "
            "[B,T,A]: the states begin before the first action, and end after the last."
        )
    return state.shape[2], action.shape[2]


def trajectories_of(batch: StateBatch) -> list[Trajectory]:
    """Return the clips without their padding, on the CPU."""
    widths_of(batch)
    trajectories = []
    for row, (state, action) in enumerate(zip(batch["state"].cpu(), batch["action"].cpu(), strict=True)):
        steps = len(action)
        if "mask" in batch:
            steps = int(batch["mask"][row].sum())
        trajectory = Trajectory(state[: steps + 1].detach(), action[:steps].detach())
        if not all(values.isfinite().all() for values in trajectory):
            raise UserError("The batch's state or action has values that are not finite.")
        trajectories.append(trajectory)
    return trajectories
