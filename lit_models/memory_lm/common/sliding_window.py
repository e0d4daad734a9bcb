"""Reading a document of any length through a model's context, in windows that overlap by a quarter."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

MAX_CONTEXT = 4096
"""The default cap on a model's context length."""
PIECE = 256
"""The most positions whose logits are computed in one call."""


class Piece(NamedTuple):
    """One call of the model. Its last `stop - start` outputs predict the document's tokens from `start` to `stop`.

    Attributes:
        input_ids: [1,T], the tokens that `cache` does not hold yet.
        cache: Where the model keeps the window's KV cache. It is empty when a window begins.
        start: The first predicted token's position.
        stop: The position after the last one.
    """

    input_ids: Tensor
    cache: dict[Any, Any]
    start: int
    stop: int


class SlidingWindow:
    """Splits a document into model calls. Each token is predicted once, in the first window that contains it.

    It does not matter how the document is divided among `extend` calls. `first_position` is the current window's start.
    """

    def __init__(self, context: int, first_token: Tensor) -> None:
        self.context = context
        self.stride = context - context // 4
        self.tokens = first_token.view(1)
        self._predicted = 1
        self.first_position = 0
        self._fed = 0
        self._cache: dict[Any, Any] = {}

    def extend(self, tokens: Tensor, look_ahead: bool = False) -> Iterator[Piece]:
        """Append tokens [n], and yield the model calls that predict them, and with `look_ahead` the next token too."""
        self.tokens = torch.cat([self.tokens, tokens])
        end = len(self.tokens)
        if look_ahead:
            end += 1
        while self._predicted < end:
            start = self._predicted
            if start == self.first_position + self.context:
                self.first_position += self.stride
                self._fed = self.first_position
                self._cache = {}
            stop = min(end, self.first_position + self.context, start + PIECE)
            input_ids = self.tokens[None, self._fed : stop - 1]
            self._fed = stop - 1
            self._predicted = stop
            yield Piece(input_ids, self._cache, start, stop)
