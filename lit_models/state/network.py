"""The linear model of a robot's state, with a small MLP that corrects each of its steps."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from .linear import LinearDynamics, Transition

INPUT_LIMIT = 4.0
"""The MLP's standardised inputs are squashed to within this size, since a joint that seldom moves gives 30 and more."""
SPEED_LIMIT = 2.0
GATE_GAIN = 3.0
"""These two apply to the linear step, in standard deviations of the recorded steps."""


class StateHistory(NamedTuple):
    """All that the next step depends on besides its action.

    Attributes:
        state: The current state, [B,S].
        state_change: Its change in the last step.
        action: The action of the last step [B,A], or None if that is not known.
    """

    state: Tensor
    state_change: Tensor
    action: Tensor | None

    @classmethod
    def at_rest(cls, state: Tensor) -> "StateHistory":
        return cls(state, torch.zeros_like(state), None)


class StateNetwork(nn.Module):
    """Steps a state one row of actions at a time.

    The MLP learns what is not linear, such as speed limits, contact, and one joint's pull on another. Its correction
    is in units of what the linear fit left unexplained, so a fit that is exact stays exact.

    Args:
        width: The width of the MLP's two hidden layers.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.hidden = nn.Linear(width, width)
        self.widths: tuple[int, int] | None = None
        """The numbers in a state and in an action, once `build` has been called."""

    def build(self, state_dim: int, action_dim: int, context_dim: int = 0) -> None:
        """Make the layers whose sizes depend on the data, on the CPU. At first the MLP corrects nothing.

        With a `context_dim`, each `step` takes that many more inputs, such as where the objects are.
        """
        width = self.hidden.in_features
        self.linear = LinearDynamics(state_dim, action_dim)
        self.inputs = nn.Linear(3 * state_dim + 2 * action_dim + context_dim, width)
        self.outputs = nn.Linear(width, 2 * state_dim)
        nn.init.zeros_(self.outputs.weight)
        nn.init.zeros_(self.outputs.bias)
        self.widths = state_dim, action_dim

    def forward(self, history: StateHistory, actions: Tensor) -> tuple[Tensor, StateHistory]:
        """Return the state after each of the actions [B,T,A], as [B,T,S], and the history after the last."""
        states = []
        for action in actions.unbind(dim=1):
            history = self.step(history, action)
            states.append(history.state)
        return torch.stack(states, dim=1), history

    def step(self, history: StateHistory, action: Tensor, *context: Tensor) -> StateHistory:
        linear = self.linear
        previous_action = action if history.action is None else history.action
        transition = Transition(history.state, history.state_change, action, action - previous_action)
        standardized = linear.standardize(transition)
        linear_change = linear(standardized)
        speed = linear_change / linear.state_change_std

        x = torch.cat([*standardized, speed, *context], dim=1)
        x = x / (1 + x.abs() / INPUT_LIMIT)
        x = self.inputs(x).tanh()
        x = self.hidden(x).tanh()
        gain, shift = self.outputs(x).chunk(2, dim=1)

        # The correction is bounded, so it cannot make the linear model unstable. It also vanishes with the linear
        # step, so that a robot that has come to rest does not creep.
        limited_speed = SPEED_LIMIT * (speed / SPEED_LIMIT).tanh()
        is_moving = (GATE_GAIN * speed.abs()).tanh()
        change = linear_change + linear.residual_std * (gain * limited_speed + shift * is_moving)
        return StateHistory(history.state + change, change, action)
