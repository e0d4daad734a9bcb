"""A batch for `ObjectModel`, and the record of the data that it was trained on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NotRequired, Protocol, TypedDict, runtime_checkable

import torch
from torch import Tensor

from ..core.errors import UserError
from ..state import StateColumns, StateHistory
from .scene import Scene


class ObjectBatch(TypedDict):
    """Clips of T actions, in the data set's own units and at its own rate.

    Attributes:
        state: The robot's state, [B,T+1,S].
        action: [B,T,A]. Row t is the action taken in state t.
        poses: The objects' poses [B,T+1,K,3], as `Scene.track` gives them.
        pictures: A few of each clip's pictures at the scene's size, uint8 [B,N,H,W,3].
        picture_rows: [B,N], the row of each of those pictures.
        mask: [B,T], false for the actions that only pad the end of a short clip.
        previous_state: [B,S], the state before the clip. Without it, the robot starts at rest.
        previous_action: [B,A], the action taken in that state.
        reward: [B,T], the reward of each action.
        success: [B,T], 1 if the task is done after that action, 0 if it is not, and -1 if that is unknown.
        wrong_action: [B,T,A], another episode's actions, as a control in validation and test.
    """

    state: Tensor
    action: Tensor
    poses: Tensor
    pictures: Tensor
    picture_rows: Tensor
    mask: NotRequired[Tensor]
    previous_state: NotRequired[Tensor]
    previous_action: NotRequired[Tensor]
    reward: NotRequired[Tensor]
    success: NotRequired[Tensor]
    wrong_action: NotRequired[Tensor]


@dataclass(frozen=True)
class ObjectData:
    """What a model's inputs and outputs mean. A field is None if that is unknown, as with a user's own loader.

    Attributes:
        state_keys: The columns that make a state.
        action_keys: The columns that make an action.
        fps: Rows per second.
        view: The camera's name.
        camera_size: Its own height and width.
    """

    state_keys: list[str] | None = None
    action_keys: list[str] | None = None
    fps: float | None = None
    view: str | None = None
    camera_size: list[int] | None = None

    @property
    def columns(self) -> StateColumns:
        return StateColumns(self.state_keys, self.action_keys, self.fps)

    def difference(self, other: "ObjectData") -> str | None:
        """Describe a field that both know and that differs, if there is one."""
        if self.view and other.view and self.view != other.view:
            return f"the camera: {self.view} and {other.view}"
        return self.columns.difference(other.columns)


@runtime_checkable
class HasScene(Protocol):
    """A data module that has found the scene of its recordings, and tracked the objects through them."""

    description: ObjectData

    def scene(self) -> Scene: ...

    def training_episodes(self) -> Sequence[ObjectBatch]:
        """Return a batch of one whole episode for each."""


def check_batch(batch: Any, scene: Scene) -> None:
    """Refuse what is no `ObjectBatch` of this scene."""
    keys = "state", "action", "poses", "pictures", "picture_rows"
    if not isinstance(batch, Mapping) or not all(isinstance(batch.get(key), Tensor) for key in keys):
        raise UserError(f"A batch must be a dictionary with the tensors {', '.join(keys)}. See ObjectBatch.")
    if batch["action"].ndim != 3 or batch["picture_rows"].ndim != 2:
        raise UserError("The batch's action must be [B,T,A], and its picture_rows [B,N].")
    clips, steps, _ = batch["action"].shape
    expected = {
        "state": (clips, steps + 1, scene.state_dim),
        "poses": (clips, steps + 1, len(scene.turns), 3),
        "pictures": (clips, batch["picture_rows"].shape[1], *scene.size, 3),
    }
    for key, shape in expected.items():
        if batch[key].shape != shape:
            raise UserError(f"The batch's {key} is {list(batch[key].shape)}, and must be {list(shape)}.")
    if batch["pictures"].dtype != torch.uint8:
        raise UserError(f"The batch's pictures are {batch['pictures'].dtype}. Give uint8, from 0 to 255.")


def mask_of(batch: ObjectBatch) -> Tensor:
    if "mask" in batch:
        return batch["mask"].bool()
    return torch.ones_like(batch["action"][:, :, 0], dtype=torch.bool)


def first_history(batch: ObjectBatch) -> StateHistory:
    state = batch["state"][:, 0].float()
    if "previous_state" not in batch:
        return StateHistory.at_rest(state)
    return StateHistory(state, state - batch["previous_state"].float(), batch.get("previous_action"))


def at_rows(values: Tensor, rows: Tensor) -> Tensor:
    """Pick each clip's own rows [B,N] of values [B,T,...], giving [B,N,...]."""
    return values[torch.arange(len(values), device=values.device)[:, None], rows]
