"""The most recent entries of each batch row."""

import torch
from torch import Tensor, nn

from .entries import EMPTY, Entries, broadcastable_to


class ShortTermMemory(nn.Module):
    """A FIFO queue of entries for each row, [rows,size]. It is not a buffer, because ranks read different documents."""

    def __init__(self, size: int, width: int) -> None:
        super().__init__()
        self.size = size
        self.width = width
        self.entries: Entries | None = None

    @property
    def memory(self) -> Tensor:
        """The keys, [rows,size,width], with zeros where there is nothing."""
        if self.entries is None:
            return torch.zeros(1, self.size, self.width)
        return self.entries.keys

    def clear(self) -> None:
        self.entries = None

    def before(self, document: Tensor, start: Tensor) -> Entries:
        """Return each row's entries from `document` before position `start`. Rows never written to are blank."""
        blank = Entries.blank(len(document), self.size, width=self.width, device=document.device)
        if self.entries is None:
            return blank
        held = Entries.join([self.entries.map(lambda field: field.to(document.device)), blank])
        held = held.select(slice(len(document)))
        continues = (held.documents == document[:, None]) & (held.positions < start[:, None])
        return held._replace(tokens=held.tokens.where(continues, EMPTY))

    def write(self, earlier: Entries, window: Entries) -> None:
        """Append the window's entries to each row's `earlier` ones, and keep the last `size`. Padding is skipped."""
        both = Entries.join([earlier, window], dim=1)
        empty_first = (both.tokens != EMPTY).byte().argsort(dim=1, stable=True)
        last = empty_first[:, -self.size :]
        kept = both.map(lambda field: field.take_along_dim(broadcastable_to(last, field), dim=1))
        occupied = kept.tokens != EMPTY
        self.entries = kept._replace(keys=kept.keys.where(occupied[..., None], 0))
