"""The entries that the memories hold, and the settings for retrieving and evicting them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

EMPTY = -1
"""The token id that marks an empty slot."""


@dataclass(frozen=True)
class MemorySettings:
    """Settings that can change without retraining. They are `MemoryLM`'s arguments of the same names."""

    top_k: int = 32
    kernel: Literal["softmax", "power"] = "softmax"
    scale: float = 20.0
    mixture: float = 0.3
    adaptive: bool = True
    eviction: Literal["importance", "fifo"] = "importance"
    importance_decay: float = 0.95
    merge_similarity: float = 0.98
    private_documents: bool = False


class Entries(NamedTuple):
    """Memory entries, one for each stored token position t, with any leading shape.

    Attributes:
        keys: [...,D], the L2-normalised input of the layer's MLP at position t.
        values: [...,D], the L2-normalised embedding of token t+1.
        tokens: The id of token t+1, or `EMPTY`.
        documents: The document's id.
        positions: The position t in the document.
    """

    keys: Tensor
    values: Tensor
    tokens: Tensor
    documents: Tensor
    positions: Tensor

    def map(self, change: Callable[[Tensor], Tensor]) -> "Entries":
        return Entries(*map(change, self))

    @staticmethod
    def blank(*shape: int, width: int, device: torch.device | None = None) -> "Entries":
        return Entries(
            keys=torch.zeros(*shape, width, device=device),
            values=torch.zeros(*shape, width, device=device),
            tokens=torch.full(shape, EMPTY, device=device),
            documents=torch.zeros(shape, dtype=torch.long, device=device),
            positions=torch.zeros(shape, dtype=torch.long, device=device),
        )

    def select(self, index: Tensor | slice) -> "Entries":
        """Index the first dimension of every field."""
        return self.map(lambda field: field[index])

    @staticmethod
    def join(parts: Sequence["Entries"], dim: int = 0) -> "Entries":
        return Entries(*(torch.cat(field, dim) for field in zip(*parts, strict=True)))


def broadcastable_to(mask: Tensor, like: Tensor) -> Tensor:
    """`mask`, with trailing dimensions so that it broadcasts against `like`."""
    trailing = (1,) * (like.ndim - mask.ndim)
    return mask.view(*mask.shape, *trailing)
