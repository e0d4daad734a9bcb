"""One layer's long-term memory bank, which all rows and all ranks share."""

import math

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from ...core.distributed.ranks import gather_rows
from ..common.search import GROUP
from .consolidation import merge_targets
from .entries import EMPTY, Entries, MemorySettings, broadcastable_to

EMPTY_LOGIT = -20.0
ACTIVE_SHARE = 0.1
"""A slot is active while the sigmoid of its importance is above this."""
LOSS_PER_SCORE = 20.0
FADED_SCORE = 1e-4
"""Consolidation frees the slots whose score is below this."""


class LongTermMemory(nn.Module):
    """A memory bank in fixed-size buffers. A forward pass only reads it and queues entries, which `commit` writes.

    An entry's importance is the logarithm of its score. The score starts at the token's loss ÷ 20. At each commit it
    decays, and gains credit: the entry's share of the probability that was given to correct tokens.
    """

    memory_keys: Tensor
    memory_values: Tensor
    memory_tokens: Tensor
    memory_documents: Tensor
    memory_positions: Tensor
    memory_importance: Tensor
    credit: Tensor
    """The credit that each slot has accumulated since its importance was last updated."""
    born: Tensor
    """The number of the commit that wrote each slot."""
    clock: Tensor
    """Two counts: the commits so far, and the commits at the last importance update."""

    def __init__(self, slots: int, width: int, settings: MemorySettings | None = None) -> None:
        super().__init__()
        self.settings = settings or MemorySettings()
        for name, field in Entries.blank(slots, width=width)._asdict().items():
            self.register_buffer(f"memory_{name}", field)
        self.register_buffer("memory_importance", torch.full((slots,), EMPTY_LOGIT))
        self.register_buffer("credit", torch.zeros(slots))
        self.register_buffer("born", torch.zeros(slots, dtype=torch.long))
        self.register_buffer("clock", torch.zeros(2, dtype=torch.long))
        self.discard()

    @property
    def entries(self) -> Entries:
        return Entries(*(getattr(self, f"memory_{name}") for name in Entries._fields))

    @property
    def occupied(self) -> Tensor:
        return self.memory_tokens != EMPTY

    def active_count(self) -> Tensor:
        return (self.memory_importance.sigmoid() > ACTIVE_SHARE).sum()

    def copy_with_room(self, count: int) -> "LongTermMemory":
        """Return a copy that has at least `count` empty slots."""
        needed = int(self.occupied.sum()) + count
        if needed <= len(self.credit):
            slots = len(self.credit)
        else:
            slots = math.ceil(needed / GROUP) * GROUP
        bank = LongTermMemory(slots, self.memory_keys.shape[1], self.settings).to(self.credit.device)
        for name, buffer in self.named_buffers():
            bank.get_buffer(name)[: len(buffer)] = buffer
        return bank

    def discard(self) -> None:
        """Discard the entries and the credit that were queued since the last commit."""
        self.queue: list[tuple[Entries, Tensor]] = []
        self._earned: Tensor | None = None

    def enqueue(self, entries: Entries, losses: Tensor) -> None:
        """Queue entries [N], with their tokens' losses, for the next commit."""
        self.queue.append((entries, losses / LOSS_PER_SCORE))

    def add_credit(self, slots: Tensor, shares: Tensor) -> None:
        if self._earned is None:
            self._earned = torch.zeros_like(self.credit)
        self._earned.index_add_(0, slots.flatten(), shares.flatten())

    @torch.no_grad()
    def commit(self, update_importance: bool = True, over_ranks: bool = False) -> None:
        """Add the queued credit, and write the queued entries, evicting old ones if the bank is full.

        Args:
            update_importance: Whether to apply the credit and the decay now. Otherwise they accumulate.
            over_ranks: If true, every rank must call this, and all end with the bank that a single process would have.
        """
        if self._earned is None:
            earned = torch.zeros_like(self.credit)
        else:
            earned = self._earned
        queue = self.queue
        self.discard()
        if over_ranks:
            dist.all_reduce(earned)
            queue = self._all_queues(queue)
        self.credit += earned
        self.clock[0] += 1
        if update_importance:
            ages = self.clock[0] - torch.maximum(self.born, self.clock[1])
            decayed = self.memory_importance.exp() * self.settings.importance_decay**ages
            self._set_scores(decayed + self.credit)
            self.credit.zero_()
            self.clock[1] = self.clock[0]
        if queue:
            new = Entries.join([entries for entries, _ in queue])
            new_scores = torch.cat([scores for _, scores in queue])
            self._write(new, new_scores)

    def _all_queues(self, queue: list[tuple[Entries, Tensor]]) -> list[tuple[Entries, Tensor]]:
        """All-gather the queues, batch by batch and in rank order. A rank with fewer batches sends empty ones."""
        count = torch.tensor(len(queue), device=self.credit.device)
        dist.all_reduce(count, dist.ReduceOp.MAX)
        nothing = self.entries.select(slice(0)), self.credit[:0]
        missing = int(count) - len(queue)
        gathered = []
        for entries, scores in queue + [nothing] * missing:
            *fields, all_scores = gather_rows(*entries, scores)
            gathered.append((Entries(*fields), all_scores))
        return gathered

    def _set_scores(self, scores: Tensor) -> None:
        self.memory_importance.copy_(scores.log().clamp_min(EMPTY_LOGIT).where(self.occupied, EMPTY_LOGIT))

    def _write(self, new: Entries, scores: Tensor) -> None:
        """Write new entries without a host sync, so those that are not admitted are masked and not removed."""
        slots = len(self.credit)
        admitted = self._admitted(new, scores)
        order = (~admitted).byte().argsort(stable=True)[:slots]
        new = new.select(order)
        scores = scores[order]
        admitted = admitted[order]

        victims = self._eviction_order()[: len(order)]
        # Fill in slot order, so that a rounding error between two close scores does not swap two entries.
        victims = victims[(victims + slots * ~admitted).argsort()]
        writes = list(zip(self.entries, new, strict=True))
        writes.append((self.memory_importance, scores.log().clamp_min(EMPTY_LOGIT)))
        writes.append((self.credit, torch.zeros_like(scores)))
        writes.append((self.born, self.clock[0].expand(len(order))))
        for buffer, field in writes:
            buffer[victims] = field.where(broadcastable_to(admitted, field), buffer[victims])

    def _admitted(self, new: Entries, scores: Tensor) -> Tensor:
        """Return which new entries are written. Eviction by importance replaces at most half of the old entries."""
        slots = len(self.credit)
        valid = new.tokens != EMPTY
        if len(valid) <= slots // 2:
            return valid
        room: Tensor | int
        if self.settings.eviction == "importance":
            priority = scores
            room = ((~self.occupied).sum() + self.occupied.sum() // 2).clamp_min(1)
        else:
            priority = torch.arange(len(valid), device=valid.device)
            room = slots
        ranks = priority.where(valid, -1).argsort(descending=True, stable=True).argsort()
        return valid & (ranks < room)

    def _eviction_order(self) -> Tensor:
        """Return the slots: the empty ones first, then by score, and equal ones from the oldest to the newest."""
        by_position = self.memory_positions.argsort(stable=True)
        by_age = by_position[self.born[by_position].argsort(stable=True)]
        if self.settings.eviction == "importance":
            scores = self.memory_importance.exp() + self.credit
        else:
            scores = torch.zeros_like(self.credit)
        scores = scores.where(self.occupied, -1)
        return by_age[scores[by_age].argsort(stable=True)]

    @torch.no_grad()
    def free(self, slots: Tensor) -> None:
        """Empty the slots where `slots` [S] is True."""
        (places,) = (slots & self.occupied).nonzero(as_tuple=True)
        for buffer in (*self.entries, self.credit, self.born):
            buffer.index_fill_(0, places, 0)
        self.memory_tokens.index_fill_(0, places, EMPTY)
        self.memory_importance.index_fill_(0, places, EMPTY_LOGIT)

    @torch.no_grad()
    def consolidate_memories(self, free_faded: bool = True) -> dict[str, int]:
        """Merge near-identical keys that predict the same token in the same document, and free low-scoring slots.

        A merged entry has the score-weighted mean key, the summed score, and the latest position. It is therefore
        masked for every window that any of the original entries was masked for.

        Returns:
            How many slots were `merged` away, how many had `faded`, and how many are `occupied` afterwards.
        """
        scores = self.memory_importance.exp()
        members, targets = merge_targets(self.entries, self.settings.merge_similarity)
        kept, group = targets.unique(return_inverse=True)
        sums = self.memory_keys[kept] * scores[kept, None]
        sums.index_add_(0, group, self.memory_keys[members] * scores[members, None])
        self.memory_keys[kept] = F.normalize(sums, dim=1, eps=1e-30)
        for buffer in (self.memory_positions, self.born):
            buffer.scatter_reduce_(0, targets, buffer[members], "amax")
        for buffer in (scores, self.credit):
            buffer.index_add_(0, targets, buffer[members])
        self.memory_importance[kept] = scores[kept].log()
        merged = torch.zeros_like(self.occupied).index_fill_(0, members, True)
        least_score = FADED_SCORE if free_faded else 0
        faded = self.occupied & ~merged & (scores + self.credit < least_score)
        self.free(merged | faded)
        return {"merged": len(members), "faded": int(faded.sum()), "occupied": int(self.occupied.sum())}
