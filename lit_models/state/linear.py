"""A second-order linear model of each number of a robot's state. `fitting.py` finds its weights."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..core.precision import no_autocast

LEAST_SCALE = 0.03
HOLDING_RIDGE = 1e-5


class Transition(NamedTuple):
    """A state and the action taken in it, each with its change since the row before. They are [...,S] and [...,A]."""

    state: Tensor
    state_change: Tensor
    action: Tensor
    action_change: Tensor


class LinearDynamics(nn.Module):
    """Predicts the state's next change from a standardised `Transition`. It has buffers, and no parameters.

    Attributes:
        state_weight: [S], the weight of each number's own value.
        state_change_weight: [S], the weight of its own last change.
        action_weight: [2A,S], the weights of the action, and then those of its change. Most are usually 0.
        residual_std: [S], the root mean square of what the model leaves unexplained in a step, in the state's units.
    """

    state_mean: Tensor
    state_std: Tensor
    state_change_std: Tensor
    action_mean: Tensor
    action_std: Tensor
    action_change_std: Tensor
    state_weight: Tensor
    state_change_weight: Tensor
    action_weight: Tensor
    bias: Tensor
    residual_std: Tensor

    def __init__(self, state_dim: int, action_dim: int) -> None:
        super().__init__()
        for name, width in (("state", state_dim), ("action", action_dim)):
            self.register_buffer(f"{name}_mean", torch.zeros(width))
            self.register_buffer(f"{name}_std", torch.ones(width))
            self.register_buffer(f"{name}_change_std", torch.ones(width))
        for name in ("state_weight", "state_change_weight", "bias", "residual_std"):
            self.register_buffer(name, torch.zeros(state_dim))
        self.register_buffer("action_weight", torch.zeros(2 * action_dim, state_dim))

    def state_scale(self) -> Tensor:
        """Return the standard deviations [S] with a floor, so that a parked arm's sensor noise counts for little."""
        return self.state_std.maximum(LEAST_SCALE * self.state_std.max())

    def standardize(self, raw: Transition) -> Transition:
        return Transition(
            state=(raw.state - self.state_mean) / self.state_std,
            state_change=raw.state_change / self.state_change_std,
            action=(raw.action - self.action_mean) / self.action_std,
            action_change=raw.action_change / self.action_change_std,
        )

    def holding_action(self, state: Tensor) -> Tensor:
        """Return the action [N,A] under which a robot at rest in this state [N,S] moves least.

        That is the position target of the state, or a velocity of 0. A number that moves nothing keeps its mean.
        """
        action_dim = len(self.action_mean)
        weights = self.action_weight[:action_dim] / self.state_change_std
        drift = (self.bias + self.state_weight * (state - self.state_mean) / self.state_std) / self.state_change_std
        with no_autocast(state.device):
            gram = weights @ weights.T + HOLDING_RIDGE * torch.eye(action_dim, device=state.device)
            standardized, _ = torch.linalg.solve_ex(gram, -weights @ drift.T)
        return self.action_mean + self.action_std * standardized.T

    def forward(self, standardized: Transition) -> Tensor:
        """Return the next change of the state [N,S], in its own units."""
        actions = torch.cat([standardized.action, standardized.action_change], dim=1)
        with no_autocast(actions.device):  # The action's term nearly cancels the state's.
            change = torch.addmm(self.bias, actions, self.action_weight)
        change = change.addcmul(self.state_weight, standardized.state)
        return change.addcmul(self.state_change_weight, standardized.state_change)
