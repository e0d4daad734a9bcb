"""Fitting the demo into a number of minutes: the time that is left, and the network and the updates that it buys."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import timedelta

from ...lit_models.core.errors import UserError, warn
from .recipes import FitArguments

MINUTES = 15.0
"""The default for a data set of one camera. Each further camera adds half as much."""
LONGEST_MINUTES = 30 * 24 * 60
FULL_VAE_MINUTES = 20
LEAST_VAE_SHARE = 0.25
"""The VAE gets its preset's updates in a run of `FULL_VAE_MINUTES`, and in proportion in a shorter one."""
FEWEST_UPDATES = 20
ENOUGH_UPDATES = 4000
"""A larger network is chosen only if it still gets this many updates."""
VALIDATIONS = 4


def check_minutes(minutes: float | None) -> None:
    if minutes is not None and not 0 < minutes <= LONGEST_MINUTES:
        raise UserError(f"--minutes is {minutes}; it must be above 0, and at most {LONGEST_MINUTES} (30 days).")


def default_minutes(cameras: int) -> float:
    return MINUTES * (1 + (cameras - 1) / 2)


def with_updates(arguments: FitArguments, updates: int, validations: int) -> FitArguments:
    """Return the arguments for about this many updates. The last validation is at the last update."""
    interval = max(1, updates // validations)
    trainer = {"max_steps": interval * validations, "val_check_interval": interval}
    return arguments.changed(FitArguments(trainer=trainer))


@dataclass
class Budget:
    """The time that the whole demo may take, counted from `began` on the monotonic clock."""

    minutes: float
    began: float = field(default_factory=time.monotonic)

    def seconds_left(self) -> float:
        return 60 * self.minutes - (time.monotonic() - self.began)

    def describe(self) -> str:
        taken = timedelta(seconds=round(time.monotonic() - self.began))
        left = self.seconds_left()
        if left <= 0:
            return f"{taken} taken, of the planned {timedelta(seconds=round(60 * self.minutes))}."
        return f"{taken} taken, and at most about {timedelta(seconds=round(left))} left."

    def vae_updates(self, preset_updates: int) -> int:
        share = min(1, max(LEAST_VAE_SHARE, self.minutes / FULL_VAE_MINUTES))
        return math.ceil(share * preset_updates)

    def world_arguments(
        self,
        sizes: Sequence[FitArguments],
        time_update: Callable[[FitArguments], float],
        reserved_seconds: float,
        reserved_updates: int,
        most_updates: int | None = None,
    ) -> FitArguments:
        """Choose among the world model's sizes, and give it the updates that fit in the time that is left.

        Args:
            sizes: The arguments of `fit` for each size, from the smallest.
            time_update: Measures the seconds that one update takes with given arguments.
            reserved_seconds: The time to keep for the later stages.
            reserved_updates: More time to keep for them, counted in updates of the smallest size.
            most_updates: A limit on the updates, if more would not help.
        """

        chosen = sizes[0]
        seconds = time_update(chosen)
        reserved_seconds += reserved_updates * seconds

        def updates_at(seconds: float) -> int:
            updates = int((self.seconds_left() - reserved_seconds) / seconds)
            return min(updates, most_updates or updates)

        for larger in sizes[1:]:
            if updates_at(seconds) < ENOUGH_UPDATES:
                break
            larger_seconds = time_update(larger)
            if updates_at(larger_seconds) < ENOUGH_UPDATES:
                break
            chosen = larger
            seconds = larger_seconds

        updates = updates_at(seconds)
        if updates < FEWEST_UPDATES:
            warn(
                f"--minutes {self.minutes:g} leaves no time to train on this machine, so the world model gets only "
                f"{FEWEST_UPDATES} updates, and the demo will take longer. Give more --minutes, or fewer --episodes."
            )
            updates = FEWEST_UPDATES
        return with_updates(chosen, updates, VALIDATIONS)
