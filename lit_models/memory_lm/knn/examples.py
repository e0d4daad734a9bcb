"""Training examples for the interpolation weights. The model is frozen, so each row has to be read only once."""

from typing import NamedTuple

from torch import Tensor

from .datastore import Datastore
from .frozen_lm import FrozenLM
from .interpolation import Neighbors
from .reading import DocumentReader

CACHED_TOKENS = 2**18


class Examples(NamedTuple):
    """What the loss needs for n tokens: their `Neighbors`, which of those are correct, and the model's log-probs."""

    neighbors: Neighbors
    right: Tensor
    log_probs: Tensor


def read_examples(network: FrozenLM, store: Datastore, tokens: Tensor, top_k: int) -> list[Examples]:
    """Read a row into an empty datastore, and return the `Examples` of its tokens after the first, in order."""
    reader = DocumentReader(network, store, tokens[0])
    examples = []
    start = 1
    for log_probs, neighbors in reader.read(tokens[1:], top_k):
        assert neighbors is not None
        stop = start + len(log_probs)
        right = neighbors.tokens == tokens[start:stop, None]
        examples.append(Examples(neighbors.compact(), right, log_probs))
        start = stop
    return examples


class _RowKey(NamedTuple):
    tokens: bytes
    length: int
    device: str


class ExampleCache:
    """The examples of the latest rows, up to `CACHED_TOKENS` tokens.

    `functools.lru_cache` would bound the number of rows, whose sizes range from a few kilobytes to gigabytes.
    """

    def __init__(self) -> None:
        self._rows: dict[_RowKey, list[Examples]] = {}
        self._tokens = 0

    def examples_of(self, network: FrozenLM, store: Datastore, tokens: Tensor, top_k: int) -> list[Examples]:
        """Like `read_examples`, but a row that is in the cache is not read again."""
        key = _RowKey(tokens.cpu().numpy().tobytes(), len(tokens), str(tokens.device))
        if key not in self._rows:
            self._rows[key] = read_examples(network, store, tokens, top_k)
            self._tokens += key.length
        while self._tokens > CACHED_TOKENS and len(self._rows) > 1:
            oldest = next(iter(self._rows))
            del self._rows[oldest]
            self._tokens -= oldest.length
        return self._rows[key]

    def clear(self) -> None:
        self._rows = {}
        self._tokens = 0
