"""Learning-rate schedules, as pure functions of the update's number."""

import math
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Schedule:
    """A linear warm-up to 1 from update `start`, then a decay that is held at `floor` from `total_steps` on."""

    shape: Literal["linear", "cosine"]
    warmup_steps: int
    total_steps: int
    floor: float
    start: int = 0

    def __call__(self, step: int) -> float:
        """The factor on the rate for update `step`, counted from 0. The first update's is not 0."""
        peak = self.start + self.warmup_steps
        if step < peak:
            return max(0, step - self.start + 1) / max(1, self.warmup_steps)
        progress = min(1.0, (step - peak) / max(1, self.total_steps - peak))
        if self.shape == "linear":
            return max(self.floor, 1 - progress)
        return self.floor + (1 - self.floor) * (1 + math.cos(math.pi * progress)) / 2
