"""The short-term memories of all the rows of an update, across its accumulated batches and its ranks."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...core.devices import to_device
from ...core.distributed.ranks import gather_rows
from .entries import Entries


class RowMemories:
    """Keeps each accumulated batch's short-term memories until the next update, since each batch has its own rows.

    A checkpoint lists them by row, whichever rank and batch held each, so a run can resume with another layout.

    Args:
        saved: What `to_checkpoint` returned.
    """

    def __init__(self, saved: Sequence[Sequence[Tensor]] = ()) -> None:
        self._by_batch: dict[int, list[Entries | None]] = {}
        self._saved = [Entries(*fields) for fields in saved]

    def distribute_saved(self, batches: int, ranks: int, rank: int, batch_size: int, device: torch.device) -> bool:
        """Take this rank's rows of a checkpoint's memories, once. Return False if they do not fit the update."""
        saved = self._saved
        self._saved = []
        if not saved:
            return True
        if len(saved[0].tokens) != batches * ranks * batch_size:
            return False
        for batch in range(batches):
            first = (batch * ranks + rank) * batch_size
            layers = [entries.select(slice(first, first + batch_size)) for entries in saved]
            self._by_batch[batch] = [entries.map(lambda field: to_device(field, device)) for entries in layers]
        return True

    def restore(self, layers: Sequence[Any], batch: int, in_order: bool) -> None:
        """Give the layers what the same batch of the last update left. Shuffled rows start with nothing."""
        for number, layer in enumerate(layers):
            if in_order and batch in self._by_batch:
                layer.short_term_memory.entries = self._by_batch[batch][number]
            else:
                layer.short_term_memory.clear()

    def keep(self, layers: Sequence[Any], batch: int) -> None:
        self._by_batch[batch] = [layer.short_term_memory.entries for layer in layers]

    def of_layer(self, number: int) -> list[Entries | None]:
        """Return a layer's entries for each batch."""
        return [layers[number] for layers in self._by_batch.values()]

    def to_checkpoint(self) -> list[list[Tensor]]:
        """Return each layer's entries for all rows. All ranks must call this."""
        batches = []
        for batch in sorted(self._by_batch):
            gathered = [Entries(*gather_rows(*entries)) for entries in self._by_batch[batch] if entries is not None]
            if gathered:
                batches.append(gathered)
        layers = self._saved
        if not layers:
            layers = [Entries.join(parts) for parts in zip(*batches, strict=True)]
        return [list(entries.map(Tensor.cpu)) for entries in layers]
