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
    return rows | {key: F.pad(rows[key], (0, length - rows[key].shape[1]), value=pad) for key, pad in _PADDING.items()}


class Reservoir(nn.Module):
    """The replay buffer, which is the same on every rank. It stores tokens, since hidden states cannot be replayed."""

    arrivals: Tensor

    def __init__(self, capacity: int, window: int) -> None:
        super().__init__()
        self.capacity = capacity
        self.window = window
        for key in _PADDING:
            kind = torch.bool if key == "attention_mask" else torch.int32
            self.register_buffer(key, torch.zeros(capacity, window, dtype=kind))
        for key in ("document", "start"):
            self.register_buffer(key, torch.zeros(capacity, dtype=torch.long))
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
            rows = dict(zip(rows, gather_rows(*padded(rows, self.window).values()), strict=True))
            taken = {}
            for row in range(len(rows["start"])):
                if self.seen < self.capacity:
                    slot = self.seen
                else:
                    slot = derive_seed(seed, "keep", self.seen) % (self.seen + 1)
                self.seen += 1
                if slot < self.capacity:
                    taken[slot] = row
            for key, field in rows.items() if taken else ():
                getattr(self, key)[list(taken)] = field[list(taken.values())].to(getattr(self, key).dtype)
        self.arrivals.fill_(self.seen)

    def join(self, rows: dict[str, Tensor], ratio: float, first: int, seed: int) -> dict[str, Tensor]:
        """Add replayed rows after the fresh ones, so that they are `ratio` of all rows.

        Replacing fresh rows would leave gaps in their documents. The replayed rows depend only on the fresh rows'
        indices in the whole run, which start at `first`, so ranks and accumulated batches replay what one large batch
        would.
        """
        each = ratio / (1 - ratio)
        numbers = range(*(math.floor(each * row + 1e-9) for row in (first, first + len(rows["start"]))))
        if not numbers or not self.seen:
            return rows
        slots = [derive_seed(seed, "replay", number) % min(self.seen, self.capacity) for number in numbers]
        # Index with slices, since a list of indices would be copied to the device.
        return {
            key: torch.cat([field, *(getattr(self, key)[slot : slot + 1].to(field.dtype) for slot in slots)])
            for key, field in padded(rows, self.window).items()
        }
