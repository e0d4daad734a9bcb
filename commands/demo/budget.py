"""Fitting the demo into a number of minutes: the time that is left, and the network and the updates that it buys."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import timedelta

from ...lit_models.core.errors import UserError, warn
from .recipes import FitArguments

MINUTES = 18.0
"""The default for a data set of one camera. Each further camera adds half as much."""
LONGEST_MINUTES = 30 * 24 * 60
FULL_PRESET_MINUTES = 20
LEAST_PRESET_SHARE = 0.25
"""The VAE and the state model get their presets' updates in a run this long, and in proportion in a shorter one."""
FEWEST_UPDATES = 20
ENOUGH_UPDATES = 4000
"""A larger network is chosen only if it still gets this many updates."""
VALIDATIONS = 4
MOST_RESERVED = 1 / 3
"""The time for the later stages is only estimated, so that estimate takes at most this share of the time left."""
FIRST_PART = 0.4
"""Training pauses after this share of its time, and the rest is sized anew. A few seconds of timing can be off by a
third, as when a laptop slows down once it is hot."""
LEAST_SECOND_PART = 0.25
"""Even with no time left, as after a stall, the learning rate gets this share of the first part's updates to decay."""
SHORTEST_PART_SECONDS = 30
"""A shorter run has no pause, since starting again would cost more time than it can save."""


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


def _as_max_time(seconds: int) -> str:
    """Return the time as Lightning's DD:HH:MM:SS."""
    minutes, seconds = divmod(seconds, 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    return f"{days:02}:{hours:02}:{minutes:02}:{seconds:02}"


@dataclass
class Budget:
    """The time that the whole demo may take, counted from `began` on the monotonic clock."""

    minutes: float
    began: float = field(default_factory=time.monotonic)
    most_updates: int | None = None
    """A limit on the world model's updates, if more would not help."""
    _reserved_seconds: float = field(default=0.0, init=False)
    """The time that `first_part` has set aside for the later stages."""

    def seconds_left(self) -> float:
        return 60 * self.minutes - (time.monotonic() - self.began)

    def describe(self) -> str:
        taken = timedelta(seconds=round(time.monotonic() - self.began))
        left = self.seconds_left()
        if left <= 0:
            return f"{taken} taken, of the planned {timedelta(seconds=round(60 * self.minutes))}."
        return f"{taken} taken, and at most about {timedelta(seconds=round(left))} left."

    def preset_updates(self, in_full: int) -> int:
        share = min(1, max(LEAST_PRESET_SHARE, self.minutes / FULL_PRESET_MINUTES))
        return math.ceil(share * in_full)

    def first_part(
        self,
        sizes: Sequence[FitArguments],
        time_update: Callable[[FitArguments], float],
        reserved_seconds: float,
        reserved_updates: int,
    ) -> FitArguments:
        """Choose among the world model's sizes, give it the updates that fit in the time that is left, and a pause.

        Args:
            sizes: The arguments of `fit` for each size, from the smallest.
            time_update: Measures the seconds that one update takes with given arguments.
            reserved_seconds: The time to keep for the later stages.
            reserved_updates: More time to keep for them, counted in updates of the smallest size.
        """
        chosen = sizes[0]
        seconds = time_update(chosen)
        self._reserved_seconds = reserved_seconds + min(reserved_updates * seconds, MOST_RESERVED * self.seconds_left())

        for larger in sizes[1:]:
            if self._total_updates(seconds) < ENOUGH_UPDATES:
                break
            larger_seconds = time_update(larger)
            if self._total_updates(larger_seconds) < ENOUGH_UPDATES:
                break
            chosen = larger
            seconds = larger_seconds

        updates = self._total_updates(seconds)
        if updates < FEWEST_UPDATES:
            warn(
                f"--minutes {self.minutes:g} leaves no time to train on this machine, so the world model gets only "
                f"{FEWEST_UPDATES} updates, and the demo will take longer. Give more --minutes."
            )
            return with_updates(chosen, FEWEST_UPDATES, VALIDATIONS)
        arguments = with_updates(chosen, updates, VALIDATIONS)
        pause = round(FIRST_PART * self._training_seconds())
        if pause < SHORTEST_PART_SECONDS or updates * seconds <= pause:
            return arguments
        return arguments.changed(FitArguments(trainer={"max_time": _as_max_time(pause)}))

    def second_part(self, done: int, seconds: float) -> FitArguments:
        """Size the rest of a `first_part` that has made `done` updates in this time."""
        if self.most_updates is not None and done + VALIDATIONS > self.most_updates:
            return FitArguments()
        fewest = self._limited(done + max(VALIDATIONS, round(LEAST_SECOND_PART * done)))
        updates = max(fewest, self._total_updates(seconds / done, done))
        return with_updates(FitArguments(), updates, VALIDATIONS)

    def _training_seconds(self) -> float:
        return self.seconds_left() - self._reserved_seconds

    def _total_updates(self, seconds_per_update: float, done: int = 0) -> int:
        return self._limited(done + int(self._training_seconds() / seconds_per_update))

    def _limited(self, updates: int) -> int:
        if self.most_updates is None:
            return updates
        return min(updates, self.most_updates)
