"""Collecting experience with the current policy."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .advantages import gae
from .agent import choose, draw_noise, log_prob_and_entropy
from .environments import Environments, Step


class Experience(NamedTuple):
    """Rows of steps, with what the policy and the critic made of each when it was taken."""

    observations: Tensor
    actions: Tensor
    log_probs: Tensor
    advantages: Tensor
    returns: Tensor


@torch.no_grad()
def collect(
    network: Any, envs: Environments, steps: int, gamma: float, gae_lambda: float, device: torch.device
) -> tuple[Experience, Tensor, list[float]]:
    """Take `steps` in each environment. Returns those, their rewards, and the returns of the episodes that ended.

    Only the actor runs at each step. The critic and the log-probabilities take the whole rollout at once.
    """
    seen, taken, results, finished = [], [], [], list[tuple[int, float]]()
    for noise in draw_noise((steps, envs.count, envs.spaces.action_size), network.log_std, device):
        seen.append(envs.observations)
        outputs = network.actor(torch.from_numpy(envs.observations).to(device))
        taken.append(choose(outputs + noise, network.log_std).cpu().numpy())
        results.append(envs.step(taken[-1], finished))
    step = Step(*map(np.stack, zip(*results, strict=True)))

    def rows(array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).flatten(0, 1).to(device)

    observations, actions = rows(np.stack(seen)), rows(np.stack(taken))
    both = network.critic(torch.cat([observations, rows(step.next_observations)]))
    values, next_values = both.float().view(2, steps, -1).cpu().numpy()
    advantages = gae(step.rewards, values, next_values, step.terminated, step.truncated, gamma, gae_lambda)
    log_probs, _ = log_prob_and_entropy(network.actor(observations), network.log_std, actions)
    experience = Experience(observations, actions, log_probs, rows(advantages), rows(advantages + values))
    return experience, rows(step.rewards), [total for _, total in finished]
