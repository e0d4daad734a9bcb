"""A batch as separate rows without padding, since `KNNLM` reads each row into a datastore of its own."""

from typing import NamedTuple

import torch
from torch import Tensor

from ...core.errors import UserError
from ..common.batch import TextBatch, labelled, prepare_batch


class TextRow(NamedTuple):
    """A row's tokens [T], and which of those after the first are scored [T-1]."""

    tokens: Tensor
    scored: Tensor


def split_rows(batch: TextBatch, max_tokens: int) -> list[TextRow]:
    rows = prepare_batch(batch, max_tokens)
    ids = rows["input_ids"]
    scored = labelled(rows)
    differs = (rows["labels"] != ids)[:, 1:]
    wrong_labels = (scored & differs).sum()
    # One transfer brings both to the host.
    counts = torch.cat([rows["attention_mask"].sum(dim=1), wrong_labels[None]]).tolist()
    if counts[-1]:
        raise UserError("KNNLM scores the text itself, so each label must be its own token or -100.")
    split = []
    for row, length in enumerate(counts[:-1]):
        length = max(1, length)
        split.append(TextRow(ids[row, :length], scored[row, : length - 1]))
    return split
