"""What the memories hold, and how they are read and kept."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

EMPTY = -1
"""The token of a slot that holds nothing."""


@dataclass(frozen=True)
class MemorySettings:
    """Choices that need no retraining. `MemoryLM`'s arguments of the same names describe them."""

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
    """Remembered positions, with any leading shape.

    Attributes:
        keys: [...,D], of unit length: the input of the layer's MLP at position t.
        values: [...,D], of unit length: the embedding of token t+1.
        tokens: That token's id, or `EMPTY`.
        documents: The document's id.
        positions: t.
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
        vectors = (torch.zeros(*shape, width, device=device) for _ in range(2))
        return Entries(*vectors, *(torch.full(shape, value, device=device) for value in (EMPTY, 0, 0)))  # type: ignore[call-arg,arg-type]

    @staticmethod
    def join(parts: Sequence["Entries"], dim: int = 0) -> "Entries":
        return Entries(*(torch.cat(field, dim) for field in zip(*parts, strict=True)))


def take_along(mask: Tensor, like: Tensor) -> Tensor:
    """`mask`, with trailing dimensions so that it broadcasts against `like`."""
    return mask.view(*mask.shape, *[1] * (like.ndim - mask.ndim))
