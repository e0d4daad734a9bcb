"""Scoring documents window by window, each with a datastore that starts empty."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...core.precision import no_autocast
from ..common.batch import begins_documents
from .datastore import Datastore
from .frozen_lm import FrozenLM
from .interpolation import Interpolation, averaged_gain
from .reading import DocumentReader
from .rows import TextRow, split_rows


class RowLosses(NamedTuple):
    """Each row's summed loss with the memory and without it, and its number of labels. Each is [B]."""

    with_memory: Tensor
    without_memory: Tensor
    counts: Tensor


class DocumentScorer:
    """Runs one validation, test or prediction of a `KNNLM`, whose arguments are `options`."""

    def __init__(
        self, network: FrozenLM, interpolation: Interpolation, empty_datastore: Callable[[], Datastore], options: Any
    ) -> None:
        self.network = network
        self.interpolation = interpolation
        self.empty_datastore = empty_datastore
        self.options = options
        self._readers: list[DocumentReader] = []
        self._gains = torch.zeros(0)
        """For each row, the nats that the memory has gained over the plain model so far in its document."""

    def score(self, batch: Any) -> RowLosses:
        """Score a batch whose rows either continue the documents of the last batch, or begin new ones."""
        rows = split_rows(batch, self.options.max_tokens)
        if begins_documents(batch) or len(self._readers) != len(rows):
            self._readers = [DocumentReader(self.network, self.empty_datastore(), row.tokens[0]) for row in rows]
            self._gains = torch.zeros(len(rows), device=batch["input_ids"].device)
        sums = [self._score_row(reader, row) for reader, row in zip(self._readers, rows, strict=True)]
        with_memory, without_memory, counts = torch.stack(sums, dim=1)

        earlier_gains = self._gains
        self._gains = earlier_gains + without_memory - with_memory
        if self.options.mixture is None:
            gain = averaged_gain(self._gains) - averaged_gain(earlier_gains)
            with_memory = without_memory - gain
        return RowLosses(with_memory, without_memory, counts)

    def _score_row(self, reader: DocumentReader, row: TextRow) -> Tensor:
        """Return the row's three `RowLosses` values."""
        targets = row.tokens[1:]
        totals = torch.zeros(2, device=targets.device)
        start = 0
        for log_probs, neighbors in reader.read(targets, self.options.top_k):
            assert neighbors is not None
            stop = start + len(log_probs)
            right = neighbors.tokens == targets[start:stop, None]
            with no_autocast(targets.device):
                losses = self.interpolation.losses(log_probs, neighbors, right, self.options.mixture)
            totals += torch.stack([losses, -log_probs]).where(row.scored[start:stop], 0).sum(dim=1)
            start = stop
        return torch.cat([totals, row.scored.sum()[None]])
