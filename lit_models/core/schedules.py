"""Learning-rate schedules, as pure functions of the update's number."""

import math
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Schedule:
    """A linear warm-up to 1, then a decay that is held at `floor` from `total_steps` on."""

    shape: Literal["linear", "cosine"]
    warmup_steps: int
    total_steps: int
    floor: float

    def __call__(self, step: int) -> float:
        """The factor on the rate for update `step`, counted from 0. The first update's is not 0."""
        if step < self.warmup_steps:
            return (step + 1) / self.warmup_steps
        progress = min(1.0, (step - self.warmup_steps) / max(1, self.total_steps - self.warmup_steps))
        if self.shape == "linear":
            return max(self.floor, 1 - progress)
        return self.floor + (1 - self.floor) * (1 + math.cos(math.pi * progress)) / 2
