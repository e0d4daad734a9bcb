"""The training loss of a `MemoryLM`, and the writes to its memories that must wait for the backward pass."""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ...core.distributed.ranks import several_ranks
from ..common.batch import TextBatch, labelled, prepare_batch
from .network import MemoryNetwork
from .replay import Reservoir

SHUFFLED_STORE_INTERVAL = 10


class BatchLoss(NamedTuple):
    """The mean loss, the number of labels behind it, and whether the batch's entries were queued for the banks."""

    loss: Tensor
    labels: Tensor
    stored: bool


class MemoryTraining:
    """Computes a batch's loss, which queues writes to the banks and the replay buffer, and commits those writes.

    `options` are the arguments of the `MemoryLM` that owns this.
    """

    def __init__(self, network: MemoryNetwork, reservoir: Reservoir, options: Any) -> None:
        self.network = network
        self.reservoir = reservoir
        self.options = options
        self._host_updates = 0
        self._backward_has_run = False

    def batch_loss(self, rows: dict[str, Tensor], in_order: bool, update: int, first_row: int, seed: int) -> BatchLoss:
        """Score new and replayed rows against the memories, and queue what the new rows add to them.

        Args:
            rows: The new rows, from `prepare_batch`.
            in_order: Whether they continue the rows that are in the short-term memories.
            update: The number of updates so far.
            first_row: The number of new rows that the run has had before these, on all ranks.
            seed: The seed for choosing the replayed rows.
        """
        store = update % self._store_interval(in_order) == 0
        fresh_rows = len(rows["start"])
        joined = self.reservoir.join(rows, self.options.memory_sample_ratio, first_row, seed)
        output = self.network(
            **joined, store_long_term=store, in_order=in_order, fresh_rows=fresh_rows, return_logits=False
        )
        self.reservoir.queue.append(rows)
        return BatchLoss(output["loss"], labelled(joined).sum(), store)

    def _store_interval(self, in_order: bool) -> int:
        if self.options.store_interval is not None:
            return self.options.store_interval
        return 1 if in_order else SHUFFLED_STORE_INTERVAL

    def commit(self, updates: int, seed: int) -> None:
        """Write what is queued, and let old entries expire. `updates` includes this one. All ranks must call this."""
        options = self.options
        self.reservoir.commit(seed)
        for bank in self.network.banks:
            bank.commit(update_importance=updates % options.importance_interval == 0, over_ranks=several_ranks())
            if self.network.keys_are_trained and options.max_memory_age is not None:
                bank.free(bank.born <= bank.clock[0] - options.max_memory_age)

    def discard(self) -> None:
        """Drop what is queued."""
        self.reservoir.queue.clear()
        for bank in self.network.banks:
            bank.discard()

    def loss_for_host(self, batch: TextBatch, seed: int) -> Tensor:
        """Return the loss for a training loop that is not ours, and so does not say when its updates end.

        A backward pass needs the banks as they were, so writes are committed at the first call that follows one.
        """
        rows = prepare_batch(batch, self.network.window)
        if not torch.is_grad_enabled():
            return self.network(**rows, fresh_rows=0, return_logits=False)["loss"]
        queue = self.reservoir.queue
        if queue and queue[0]["start"].device != rows["start"].device:  # The model has been moved.
            self.discard()
        if self._backward_has_run:
            self._backward_has_run = False
            self._host_updates += 1
            self.commit(self._host_updates, seed)

        first_row = self._first_row(len(rows["start"]))
        in_order = bool(batch.get("in_order", False))
        loss = self.batch_loss(rows, in_order, self._host_updates, first_row, seed).loss
        if loss.requires_grad:
            loss.register_hook(self._note_backward)
        else:  # The host has frozen the model, so nothing needs the banks as they were.
            self._backward_has_run = True
        return loss

    def _note_backward(self, gradient: Tensor) -> None:
        self._backward_has_run = True

    def _first_row(self, batch_size: int) -> int:
        """Count the new rows that came before this rank's, from what the replay buffer has been given."""
        queued = sum(len(rows["start"]) for rows in self.reservoir.queue)
        if not several_ranks():
            return self.reservoir.seen + queued
        return self.reservoir.seen + queued * dist.get_world_size() + dist.get_rank() * batch_size
