"""The batch format of `MemoryLM` and `KNNLM`."""

from typing import Any, NotRequired, TypedDict

import torch
from torch import Tensor

from ...core.errors import UserError

IGNORED = -100


class TextBatch(TypedDict):
    """A batch for `MemoryLM` or `KNNLM`, with one window of tokens in each row.

    Attributes:
        input_ids: The token ids, [B,T].
        labels: [B,T], aligned with `input_ids`, since the model shifts them. -100 is ignored. By default `input_ids`.
        attention_mask: [B,T], 0 for padding, which may be on either side.
        document: [B], the id of each row's document. By default each row is its own document. Overlapping windows must
            set this and `start`, or each could retrieve its own targets from the other's memory entries.
        start: [B], the position of the row's first token in its document. Consecutive windows overlap by one token, so
            that every token but the document's first is predicted once.
        in_order: True if each row continues the same row of the previous update, or begins a document. Short-term
            memory is used only then.
    """

    input_ids: Tensor
    labels: NotRequired[Tensor]
    attention_mask: NotRequired[Tensor]
    document: NotRequired[Tensor]
    start: NotRequired[Tensor]
    in_order: NotRequired[bool]


def row_ids(input_ids: Tensor, real: Tensor) -> Tensor:
    """A hash of each row's tokens, [B], which is the same however the row is padded."""
    places = torch.arange(input_ids.shape[1], device=input_ids.device)
    mixed = (input_ids + 1) * 0x2545F4914F6CDD1D + places * 0x1B03738712FAD5C9
    mixed = (mixed ^ (mixed >> 29)) * 0x3F58476D1CE4E5B9
    return (mixed * real).sum(dim=1)


def prepare_batch(batch: Any, window: int) -> dict[str, Tensor]:
    """Return a `TextBatch`'s tensors with their defaults filled in, and with the padding moved to the right."""
    ids = batch["input_ids"]
    if ids.ndim != 2 or ids.is_floating_point() or not 2 <= ids.shape[1] <= window:
        raise UserError(f"input_ids is {ids.dtype} {list(ids.shape)}; give integers [B,T], with T from 2 to {window}.")
    if "attention_mask" in batch:
        real = batch["attention_mask"].bool()
    else:
        real = torch.ones_like(ids, dtype=torch.bool)
    order = (~real).byte().argsort(dim=1, stable=True)
    labels = batch.get("labels", ids).long().gather(1, order)
    ids = ids.long().gather(1, order)
    real = real.gather(1, order)
    if "document" in batch:
        document = batch["document"]
    else:
        document = row_ids(ids, real)
    return {
        "input_ids": ids * real,
        "labels": labels.where(real, IGNORED),
        "attention_mask": real,
        "document": document,
        "start": batch.get("start", torch.zeros_like(document)),
    }


def begins_documents(batch: Any) -> bool:
    """Return whether a batch for evaluation begins new documents, and does not continue those of the last batch."""
    if "first" in batch:
        return batch["first"]
    continues = batch.get("in_order", False) and "start" in batch and batch["start"].any()
    return not continues


def labelled(rows: dict[str, Tensor]) -> Tensor:
    """Return a mask [B,T-1] of the tokens that have a label."""
    return rows["labels"][:, 1:] != IGNORED
