"""The actor, the critic and the action distributions. `torch.distributions` would add about 25% in overhead."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .convolutional import ConvActorCritic


class Mlp(nn.Module):
    """Two tanh layers, initialised orthogonally (Engstrom et al., 2020, arXiv 2005.12729)."""

    def __init__(self, inputs: int, hidden: int, outputs: int, gain: float) -> None:
        super().__init__()
        self.first = nn.Linear(inputs, hidden)
        self.second = nn.Linear(hidden, hidden)
        self.last = nn.Linear(hidden, outputs)
        for layer, scale in ((self.first, 2**0.5), (self.second, 2**0.5), (self.last, gain)):
            nn.init.orthogonal_(layer.weight, scale)
            nn.init.zeros_(layer.bias)

    def forward(self, x: Tensor, dropout: float = 0.0) -> Tensor:
        """Dropout is set per call, because in a rollout or a PPO update it would move probability ratios off 1."""
        for layer in (self.first, self.second):
            x = F.linear(x, layer.weight, layer.bias).tanh()
            if dropout:
                x = F.dropout(x, dropout)
        return F.linear(x, self.last.weight, self.last.bias)


class ActorCritic(nn.Module):
    """`actor` returns logits, or the means of a Gaussian with log std `log_std`. `critic` returns values [B,1]."""

    def __init__(self, observation_size: int, action_size: int, continuous: bool, hidden: int) -> None:
        super().__init__()
        self.actor = Mlp(observation_size, hidden, action_size, 0.01)
        self.critic = Mlp(observation_size, hidden, 1, 1.0)
        self.log_std = nn.Parameter(torch.zeros(action_size)) if continuous else None


def evaluate(network: Any, observations: Tensor) -> tuple[Tensor, Tensor]:
    """The actor's outputs, and the critic's values [B] in float32."""
    shared = isinstance(network, ConvActorCritic)
    if shared:
        outputs, values = network(observations)
    else:
        outputs = network.actor(observations)
        values = network.critic(observations)
    return outputs, values.float().view(-1)


def draw_noise(shape: tuple[int, ...], log_std: Tensor | None, device: torch.device) -> Tensor:
    """Draw the noise to add to the actor's outputs before `choose`: Gumbel for logits, and Gaussian for means."""
    if log_std is None:
        return -torch.empty(shape, device=device).exponential_().clamp_min(1e-20).log()
    return torch.randn(shape, device=device) * log_std.exp()


def choose(outputs: Tensor, log_std: Tensor | None, choices: Sequence[int] = ()) -> Tensor:
    """Return the greedy action, which is a sample if `outputs` are noised. `choices` are `MultiDiscrete` sizes."""
    if choices:
        return torch.stack([part.argmax(dim=-1) for part in outputs.split(list(choices), dim=-1)], dim=-1)
    if log_std is None:
        return outputs.argmax(dim=-1)
    return outputs.float()


def log_prob_and_entropy(
    outputs: Tensor, log_std: Tensor | None, actions: Tensor, entropy_grad: bool = True, choices: Sequence[int] = ()
) -> tuple[Tensor, Tensor]:
    """Each action's log-probability [B] in float32, and the mean entropy."""
    if choices:
        parts = zip(outputs.split(list(choices), dim=-1), actions.unbind(-1), strict=True)
        each = zip(*(log_prob_and_entropy(logits, None, own, entropy_grad) for logits, own in parts), strict=True)
        return torch.stack(next(each)).sum(dim=0), torch.stack(next(each)).sum()
    if log_std is None:
        log_probs = outputs.float().log_softmax(dim=-1)
        counted = log_probs if entropy_grad else log_probs.detach()
        return log_probs.gather(-1, actions[:, None])[:, 0], (counted.exp() * counted).sum() / -len(actions)
    constant = log_std.sum() + 0.5 * math.log(2 * math.pi) * len(log_std)
    squares = ((actions - outputs.float()) / log_std.exp()).square().sum(dim=-1)
    return -0.5 * squares - constant, constant + 0.5 * len(log_std)
