"""The actor, the critic and the action distributions. `torch.distributions` would add about 25% in overhead."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .convolutional import ConvActorCritic
from .environments import Spaces
from .layout import Layout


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
        self.log_std: nn.Parameter | None = None
        if continuous:
            self.log_std = nn.Parameter(torch.zeros(action_size))


def default_network(spaces: Spaces, layout: Layout, hidden: int) -> nn.Module:
    if layout.pictures:
        return ConvActorCritic(spaces.observation_size, spaces.action_size, spaces.continuous, hidden, layout)
    return ActorCritic(spaces.observation_size, spaces.action_size, spaces.continuous, hidden)


def evaluate(network: Any, observations: Tensor) -> tuple[Tensor, Tensor]:
    """The actor's outputs, and the critic's values [B] in float32."""
    if isinstance(network, ConvActorCritic):  # Its two heads share one pass.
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
        return _multi_categorical(outputs, actions, entropy_grad, choices)
    if log_std is None:
        return _categorical(outputs, actions, entropy_grad)
    return _gaussian(outputs, log_std, actions)


def _categorical(logits: Tensor, actions: Tensor, entropy_grad: bool) -> tuple[Tensor, Tensor]:
    log_probs = logits.float().log_softmax(dim=-1)
    taken = log_probs.gather(-1, actions[:, None])[:, 0]
    if not entropy_grad:
        log_probs = log_probs.detach()
    entropy = (log_probs.exp() * log_probs).sum() / -len(actions)
    return taken, entropy


def _multi_categorical(
    logits: Tensor, actions: Tensor, entropy_grad: bool, choices: Sequence[int]
) -> tuple[Tensor, Tensor]:
    log_probs = []
    entropies = []
    for part_logits, part_actions in zip(logits.split(list(choices), dim=-1), actions.unbind(-1), strict=True):
        log_prob, entropy = _categorical(part_logits, part_actions, entropy_grad)
        log_probs.append(log_prob)
        entropies.append(entropy)
    return torch.stack(log_probs).sum(dim=0), torch.stack(entropies).sum()


def _gaussian(means: Tensor, log_std: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
    log_normalizer = log_std.sum() + 0.5 * math.log(2 * math.pi) * len(log_std)
    squares = ((actions - means.float()) / log_std.exp()).square().sum(dim=-1)
    log_probs = -0.5 * squares - log_normalizer
    entropy = log_normalizer + 0.5 * len(log_std)
    return log_probs, entropy
