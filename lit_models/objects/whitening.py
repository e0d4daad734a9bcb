"""The robot's state and an object's position, whitened over the moments at which the robot first moved the object."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ..core.precision import no_autocast

LEAST_VARIANCE = 0.003
"""No direction is enlarged as if its variance were less than this share of an input's over whole episodes."""
LIMIT = 6.0
"""Far from any contact, the features are squashed to within this length."""


class ContactWhitening(nn.Module):
    """Enlarges the few millimetres that decide whether a gripper closes on an object, or lands on top of it.

    At a contact, the state and the object's position nearly determine each other. What they leave open is the offset
    between hand and object, with its depth, and free of the camera's perspective. In the inputs' own units it is too
    small for an MLP to find, which then guesses from what the recorded robot did next.
    """

    mean: Tensor
    matrix: Tensor

    def __init__(self, state_dim: int) -> None:
        super().__init__()
        self.width = state_dim + 2
        self.register_buffer("mean", torch.zeros(self.width))
        self.register_buffer("matrix", torch.zeros(self.width, self.width))

    def fit(self, contacts: Sequence[Tensor], scale: Tensor) -> None:
        """Whiten these rows [N,S+2] of states and positions. `scale` [S+2] is their spread over whole episodes."""
        rows = torch.cat(list(contacts)).double()
        variances, directions = torch.linalg.eigh((rows / scale).T.cov())
        ridge = LEAST_VARIANCE + 1 / len(rows)  # A few contacts look alike in many directions by chance.
        self.mean.copy_(rows.mean(dim=0))
        self.matrix.copy_(directions / (variances.clamp_min(0) + ridge).sqrt() / scale[:, None])

    def forward(self, state: Tensor, position: Tensor) -> Tensor:
        """Return the features [B,S+2] of states [B,S] and positions [B,2]."""
        with no_autocast(state.device):
            whitened = (torch.cat([state, position], dim=1) - self.mean) @ self.matrix
        return whitened / (1 + whitened.square().sum(dim=1, keepdim=True) / LIMIT**2).sqrt()
