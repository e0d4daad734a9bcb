"""Behaviour cloning: supervised training of the actor on the reference actions, before PPO."""

import math
import statistics
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor

from ..core.devices import to_device
from ..core.randomness import derive_seed
from ..core.training.metrics import log_row
from ..ppo import overfits, updates_per_epoch
from .conversations import Features
from .rules import REFERENCE

if TYPE_CHECKING:
    from .module import InterventionPolicy


class BehaviorCloning:
    """The cloning phase of one run."""

    def __init__(self) -> None:
        self.updates: int | None = None
        """The number of cloning updates. It is fixed when a run begins, even if it resumes on other hardware."""
        self.epoch_losses: list[float] = []

    def plan(self, policy: "InterventionPolicy", data: Features) -> None:
        if self.updates is not None:
            return
        self.updates = 0
        if policy.options.bc:
            updates, _ = _epoch_shape(policy, data)
            self.updates = policy.options.bc_epochs * updates

    def step(self, policy: "InterventionPolicy", data: Features) -> None:
        """Run one update. An epoch's last minibatch wraps around to its first rows, so that every rank has rows."""
        hp = policy.options
        step = policy.global_step
        if overfits(policy.trainer):
            step %= updates_per_epoch(policy.trainer)
        updates, size = _epoch_shape(policy, data)
        epoch, number = divmod(step, updates)
        generator = torch.Generator().manual_seed(derive_seed(policy.seed, epoch))
        order = torch.randperm(len(data.turns), generator=generator)
        rows = order[torch.arange(number * size, (number + 1) * size) % len(order)]
        parts = rows.view(hp.accumulate_grad_batches, policy.trainer.world_size, -1)[:, policy.global_rank]

        def loss(rows: Tensor) -> dict[str, Tensor]:
            observations = to_device(data.observations[rows], policy.device)
            references = to_device(data.labels[rows, REFERENCE], policy.device)
            logits = policy.network.actor(observations, hp.dropout).float()
            return {"bc/loss": F.cross_entropy(logits, references) / len(parts)}

        update = policy.multi_step_update(optimizer_idx=1)
        update.step(map(loss, parts))
        result = update.finish({"bc/epoch": epoch})
        policy.cloned.load_state_dict(policy.network.actor.state_dict())
        policy.finish_update(result)
        if result.outcome == "stepped":
            self.epoch_losses.append(result.metrics["bc/loss"])
        if policy.global_step % updates == 0 and self.epoch_losses:
            log_row(policy.trainer, {"bc/loss_epoch": statistics.fmean(self.epoch_losses)})
            self.epoch_losses = []


def _epoch_shape(policy: "InterventionPolicy", data: Features) -> tuple[int, int]:
    """The updates in one pass over the turns, and the rows that all ranks take for each."""
    size = policy.options.bc_batch_size * policy.options.accumulate_grad_batches * policy.trainer.world_size
    return math.ceil(len(data.turns) / size), size
