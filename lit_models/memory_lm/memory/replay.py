"""Experience replay (Chaudhry et al., 2019) from a reservoir sample (Vitter, 1985) of the training windows."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...core.distributed.ranks import gather_rows
from ...core.randomness import derive_seed
from ..common.batch import IGNORED

_PADDING = {"input_ids": 0, "labels": IGNORED, "attention_mask": 0}


def padded(rows: dict[str, Tensor], length: int) -> dict[str, Tensor]:
    rows = dict(rows)
    for key, value in _PADDING.items():
        rows[key] = F.pad(rows[key], (0, length - rows[key].shape[1]), value=value)
    return rows


class Reservoir(nn.Module):
    """The replay buffer, which is the same on every rank. It stores tokens, since hidden states cannot be replayed."""

    arrivals: Tensor

    def __init__(self, capacity: int, window: int) -> None:
        super().__init__()
        self.capacity = capacity
        self.window = window
        self.register_buffer("input_ids", torch.zeros(capacity, window, dtype=torch.int32))
        self.register_buffer("labels", torch.zeros(capacity, window, dtype=torch.int32))
        self.register_buffer("attention_mask", torch.zeros(capacity, window, dtype=torch.bool))
        self.register_buffer("document", torch.zeros(capacity, dtype=torch.long))
        self.register_buffer("start", torch.zeros(capacity, dtype=torch.long))
        self.register_buffer("arrivals", torch.zeros((), dtype=torch.long))
        self.queue: list[dict[str, Tensor]] = []
        self.seen = 0
        """A host-side copy of `arrivals`, which can be read without a device synchronisation."""
        self.register_load_state_dict_post_hook(Reservoir._recount)

    def _recount(self, *_: object) -> None:
        self.seen = int(self.arrivals)

    def commit(self, seed: int) -> None:
        """Add all ranks' queued rows. The n-th row replaces a random stored one with probability capacity/n."""
        queue = self.queue
        self.queue = []
        for rows in queue:
            fields = gather_rows(*padded(rows, self.window).values())
            self._add(dict(zip(rows, fields, strict=True)), seed)
        self.arrivals.fill_(self.seen)

    def _add(self, rows: dict[str, Tensor], seed: int) -> None:
        row_of_slot = {}
        for row in range(len(rows["start"])):
            if self.seen < self.capacity:
                slot = self.seen
            else:
                slot = derive_seed(seed, "keep", self.seen) % (self.seen + 1)
            self.seen += 1
            if slot < self.capacity:
                row_of_slot[slot] = row
        if not row_of_slot:
            return
        slots = list(row_of_slot)
        kept = list(row_of_slot.values())
        for key, field in rows.items():
            buffer = getattr(self, key)
            buffer[slots] = field[kept].to(buffer.dtype)

    def join(self, rows: dict[str, Tensor], ratio: float, first: int, seed: int) -> dict[str, Tensor]:
        """Add replayed rows after the fresh ones, so that they are `ratio` of all rows.

        Replacing fresh rows would leave gaps in their documents. The replayed rows depend only on the fresh rows'
        indices in the whole run, which start at `first`, so ranks and accumulated batches replay what one large batch
        would.
        """
        replays_per_row = ratio / (1 - ratio)
        stop = first + len(rows["start"])
        numbers = range(math.floor(replays_per_row * first + 1e-9), math.floor(replays_per_row * stop + 1e-9))
        if not numbers or not self.seen:
            return rows
        stored = min(self.seen, self.capacity)
        slots = [derive_seed(seed, "replay", number) % stored for number in numbers]
        joined = {}
        for key, field in padded(rows, self.window).items():
            buffer = getattr(self, key)
            # Index with slices, since a list of indices would be copied to the device.
            replayed = [buffer[slot : slot + 1].to(field.dtype) for slot in slots]
            joined[key] = torch.cat([field, *replayed])
        return joined
