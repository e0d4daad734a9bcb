"""The arguments of the demo's training stages, sized to its time budget if it has one."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Self

import torch
import yaml

from ..train.config_files import config_path
from .budget import Budget, default_minutes, with_updates
from .plan import Plan
from .recipes import FitArguments, StageArguments
from .timing import time_update

TIMED_SHARE = 0.01
LONGEST_TIMING_SECONDS = 15
"""Updates are timed for this share of the budget, and at most for this long."""
LEAST_UPDATE_LIMIT = 1000
"""Without --minutes, a small data set gets one update for each training frame, and at least this many."""
LATER_UPDATES = 400
"""Validating, testing and making the videos take about as long as this many updates of the smallest network."""
STARTING_SECONDS = 10
STATE_VALIDATIONS = 8
OBJECT_VALIDATIONS = 4
REWARD_VALIDATIONS = 4
UPDATES_BESIDE_OBJECTS = 400


@dataclass(frozen=True)
class Sizing:
    """Without a `budget`, the stages run as their presets say."""

    recipe: StageArguments
    budget: Budget | None = None

    @classmethod
    def of(cls, recipe: StageArguments, plan: Plan | None, preset: str, minutes: float | None, began: float) -> Self:
        if minutes is not None:
            return cls(recipe, Budget(minutes, began))
        if plan is None or preset == "tiny":
            return cls(recipe)
        frames = sum(span.length for span in plan.split.train)
        most_updates = max(LEAST_UPDATE_LIMIT, frames)
        return cls(recipe, Budget(default_minutes(len(plan.views)), began, most_updates))

    def vae(self) -> FitArguments:
        return self._shortened(self.recipe.vae, validations=1)

    def state(self) -> FitArguments:
        assert self.recipe.state is not None
        return self._shortened(self.recipe.state, STATE_VALIDATIONS)

    def objects(self) -> FitArguments:
        assert self.recipe.objects is not None
        return self._shortened(self.recipe.objects, OBJECT_VALIDATIONS)

    def reward(self) -> FitArguments:
        assert self.recipe.reward is not None
        return self._shortened(self.recipe.reward, REWARD_VALIDATIONS)

    @property
    def may_be_brief(self) -> bool:
        """Whether the demo chose its time itself, and was given no --minutes."""
        return self.budget is not None and self.budget.most_updates is not None

    def brief(self) -> Self:
        """Give the world model little time, since beside an object model it runs only episodes without a state."""
        assert self.budget is not None
        return replace(self, budget=replace(self.budget, most_updates=UPDATES_BESIDE_OBJECTS))

    def _shortened(self, arguments: FitArguments, validations: int) -> FitArguments:
        """Give a stage the share of its preset's updates that the budget allows."""
        if self.budget is None or "max_steps" in arguments.trainer:
            return arguments
        assert arguments.config is not None
        preset = yaml.safe_load(config_path(arguments.config).read_text(encoding="utf-8"))
        return with_updates(arguments, self.budget.preset_updates(preset["trainer"]["max_steps"]), validations)

    def world(self, cache: Path, device: str | torch.device | None, caching_seconds: float) -> FitArguments:
        """Time a few updates, and size the world model to the time that is left.

        The export decodes the data set again, for which `caching_seconds` is the estimate.
        """
        if self.budget is None:
            return self.recipe.world
        print("\nTiming a few updates, to see how many fit in the time that is left.", flush=True)
        seconds = min(TIMED_SHARE * 60 * self.budget.minutes, LONGEST_TIMING_SECONDS)
        return self.budget.first_part(
            sizes=[self.recipe.world, *self.recipe.larger_worlds],
            time_update=partial(time_update, cache=cache, device=device, seconds=seconds),
            reserved_seconds=STARTING_SECONDS + caching_seconds,
            reserved_updates=LATER_UPDATES,
        )
