"""How far a robot's recent actions have been from rest. A network that changes a frame only by as much holds still."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

DECAY = 0.6
"""The share of the activity that is left a step later, in which time the robot and what it moved come to rest."""
CHANGE_GAIN = 30.0
VELOCITY_GAIN = 3.0
"""The gains on standardised actions that make the activity about 3 in a typical motion."""
UNKNOWN = 2.0
"""The activity where the earlier actions are not known, as in an episode's first step."""
WEIGHT_GAIN = 3.0
BACKLASH = 0.04
DEAD_BAND = 0.01
"""A policy that holds still trembles. An action counts as changed only beyond `BACKLASH` from where it last counted,
so that a slow ramp still adds up, and a velocity counts only beyond `DEAD_BAND`. Both are in standard deviations."""


class Activity(NamedTuple):
    """Each dimension's activity, and the action from which its next change is measured. Both are [B,A]."""

    level: Tensor
    anchor: Tensor


class ActionActivity(nn.Module):
    """A decaying sum of each action dimension's changes and, for a velocity, of its size.

    It has no bias, so it falls to 0 geometrically when the actions are at rest, whatever has been learned.

    Args:
        action_dim: The width of a step's action vector.
    """

    is_known: Tensor
    is_velocity: Tensor
    is_idle: Tensor
    rest: Tensor

    def __init__(self, action_dim: int) -> None:
        super().__init__()
        self.log_weights = nn.Parameter(torch.zeros(action_dim))
        self.register_buffer("is_known", torch.zeros((), dtype=torch.bool))
        self.register_buffer("is_velocity", torch.zeros(action_dim, dtype=torch.bool))
        self.register_buffer("is_idle", torch.zeros(action_dim, dtype=torch.bool))
        self.register_buffer("rest", torch.zeros(action_dim))

    def set_rest(self, rest_action: Sequence[float | None] | None) -> None:
        """Take an `InputSpec.rest_action`. If it is None, the actions never count as being at rest."""
        if rest_action is None or len(rest_action) != len(self.rest):
            self.is_known.fill_(False)
            return
        self.is_known.fill_(True)
        self.is_velocity.copy_(torch.tensor([value is not None for value in rest_action]))
        self.rest.copy_(torch.tensor([value or 0.0 for value in rest_action]))

    def idle_mask(self, idle_actions: Sequence[int]) -> Tensor:
        """Return an `InputSpec.idle_actions` in the form of `is_idle`."""
        return self.is_idle.new_tensor([dimension in idle_actions for dimension in range(len(self.is_idle))])

    def first(self, action: Tensor) -> Activity:
        """Return the activity at an episode's first frame."""
        return Activity(torch.full_like(action, UNKNOWN), action.clone())

    def following(self, activity: Activity, action: Tensor, are_known: Tensor) -> Activity:
        """Return the activity after `action`. `are_known` [B,1] says whether it and the previous one are real."""
        anchor = activity.anchor.clamp(action - BACKLASH, action + BACKLASH)
        change = CHANGE_GAIN * (anchor - activity.anchor).abs()
        speed = VELOCITY_GAIN * ((action - self.rest).abs() - DEAD_BAND).clamp_min(0) * self.is_velocity
        level = torch.where(are_known & self.is_known, DECAY * activity.level + change + speed, UNKNOWN)
        return Activity(level, torch.where(are_known, anchor, action))

    def total(self, activity: Activity) -> Tensor:
        """Return the weighted mean [B] of the dimensions."""
        return (activity.level * torch.exp(WEIGHT_GAIN * self.log_weights)).mean(dim=1)
