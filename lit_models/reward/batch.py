"""A batch for `RewardModel`."""

from collections.abc import Mapping, Sequence
from typing import Any, NotRequired, Protocol, TypedDict, runtime_checkable

import torch
from torch import Tensor

from ..core.errors import UserError

LABELS = ("reward", "success")
UNKNOWN = -1


class RewardBatch(TypedDict):
    """T moments of each of B episodes, with at least one kind of label. Validation and test expect whole episodes.

    Attributes:
        pictures: Each of V cameras' pictures, uint8 [B,T,V,H,W,3].
        reward: [B,T], the reward of the action that led to each moment.
        success: [B,T], 1 if the task is done at that moment, 0 if it is not, and -1 if that is unknown.
        mask: [B,T], false for the moments that only pad the end of a short episode.
    """

    pictures: Tensor
    reward: NotRequired[Tensor]
    success: NotRequired[Tensor]
    mask: NotRequired[Tensor]


@runtime_checkable
class HasLabels(Protocol):
    """A data module that describes its cameras and its labels once it is set up."""

    views: list[str]

    def example(self) -> RewardBatch:
        """Return a batch that has each label's lowest and highest value in the training episodes."""


def layout_of(batch: Any) -> list[int]:
    """Return V, H and W, and refuse what is no `RewardBatch`."""
    if not isinstance(batch, Mapping) or not isinstance(batch.get("pictures"), Tensor):
        raise UserError("A batch must be a dictionary with the tensor 'pictures', and 'reward' or 'success'.")
    pictures = batch["pictures"]
    if pictures.ndim != 6 or pictures.shape[-1] != 3 or pictures.dtype != torch.uint8 or not pictures.numel():
        raise UserError(f"The batch's pictures are {pictures.dtype} {list(pictures.shape)}. Give uint8 [B,T,V,H,W,3].")
    if not labels_of(batch):
        raise UserError("The batch has no labels. Give 'reward' or 'success', as [B,T].")
    for key in (*LABELS, "mask"):
        if key in batch and batch[key].shape != pictures.shape[:2]:
            raise UserError(f"The batch's {key} is {list(batch[key].shape)}, and must be {list(pictures.shape[:2])}.")
    return list(pictures.shape[2:5])


def labels_of(batch: Mapping[str, Any], earlier: Sequence[str] = ()) -> list[str]:
    return [name for name in LABELS if name in batch or name in earlier]


def mask_of(batch: RewardBatch) -> Tensor:
    if "mask" in batch:
        return batch["mask"].bool()
    return torch.ones(batch["pictures"].shape[:2], dtype=torch.bool, device=batch["pictures"].device)
