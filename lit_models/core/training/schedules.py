"""Learning-rate schedules, as pure functions of the update's number."""

import math
from dataclasses import dataclass
from typing import Literal

from lightning.pytorch import Trainer

from ..errors import UserError, warn


def constant(step: int) -> float:
    return 1.0


@dataclass(frozen=True)
class Schedule:
    """A learning-rate schedule: a linear warm-up, and then a decay.

    Attributes:
        shape: The shape of the decay.
        warmup_steps: The number of updates over which the learning-rate multiplier rises to 1.
        total_steps: The update at which the decay ends.
        floor: The lowest multiplier, which is held after the decay.
        start: The update at which the warm-up begins.
    """

    shape: Literal["linear", "cosine"]
    warmup_steps: int
    total_steps: int
    floor: float = 0.0
    start: int = 0

    def __call__(self, step: int) -> float:
        """Return the learning-rate multiplier for update `step`, counted from 0. The warm-up starts above 0."""
        peak = self.start + self.warmup_steps
        if step < peak:
            return max(0, step - self.start + 1) / max(1, self.warmup_steps)
        progress = min(1.0, (step - peak) / max(1, self.total_steps - peak))
        if self.shape == "linear":
            return max(self.floor, 1 - progress)
        return self.floor + (1 - self.floor) * (1 + math.cos(math.pi * progress)) / 2


def schedule_length(trainer: Trainer, total_steps: int | None, accumulated: int, epochs_given: bool) -> int:
    """Return `total_steps`, or if that is None, the number of updates that the trainer will make."""
    if total_steps is not None and total_steps < trainer.max_steps and trainer.is_global_zero:
        warn(f"The rate's decay ends at update {total_steps} of {trainer.max_steps}. See --model.total_steps.")
    if total_steps is not None:
        return total_steps
    if trainer.max_steps >= 0 or trainer.state.fn != "fit":
        return trainer.max_steps
    if not epochs_given or math.isinf(trainer.estimated_stepping_batches):
        raise UserError("The schedule has no length. Set --trainer.max_steps, max_epochs or --model.total_steps.")
    return math.ceil(trainer.estimated_stepping_batches / accumulated)
