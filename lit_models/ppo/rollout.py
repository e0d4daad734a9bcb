"""Collecting experience with the current policy."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .advantages import gae, standardised
from .agent import choose, draw_noise, evaluate, log_prob_and_entropy
from .convolutional import ConvActorCritic
from .environments import Environments
from .normalization import Normalization

EVALUATED_NUMBERS = 2**22
"""The most observation values that go through the network in one forward pass."""


class Experience(NamedTuple):
    """A rollout's steps, one in each row, with the log-probabilities and value targets from the time of collection."""

    observations: Tensor
    actions: Tensor
    log_probs: Tensor
    advantages: Tensor
    returns: Tensor


def minibatches(experience: Experience, epochs: int, size: int, accumulated: int) -> Iterator[list[Experience]]:
    """For each optimiser step, the minibatches that it accumulates. Their advantages are standardised together."""
    count = len(experience.actions)

    def parts(rows: Experience) -> list[Experience]:
        return _split(rows._replace(advantages=standardised(rows.advantages)), size)

    if size * accumulated >= count:  # One step takes every row, so their order does not matter.
        yield from [parts(experience)] * epochs
        return
    for _ in range(epochs):
        order = torch.randperm(count, device=experience.actions.device)
        yield from map(parts, _split(Experience(*(field[order] for field in experience)), size * accumulated))


def _split(rows: Experience, size: int) -> list[Experience]:
    if size >= len(rows.actions):
        return [rows]
    return [Experience(*part) for part in zip(*(field.split(size) for field in rows), strict=True)]


@torch.no_grad()
def collect(
    network: Any,
    envs: Environments,
    steps: int,
    gamma: float,
    gae_lambda: float,
    device: torch.device,
    normalization: Normalization | None = None,
) -> tuple[Experience, Tensor, list[float]]:
    """Take `steps` in each environment. Return the experience, its raw rewards, and finished episodes' returns.

    Only the actor runs at each step. Values and log-probabilities are computed afterwards for the whole rollout.
    """
    normalization = normalization or Normalization()
    choices = envs.layout.choices
    seen = []
    taken = []
    results = []
    finished = list[tuple[int, float]]()
    for noise in draw_noise((steps, envs.count, envs.spaces.action_size), network.log_std, device):
        seen.append(envs.observations)
        outputs = network.actor(normalization(_input(network, envs.observations, device)))
        taken.append(choose(outputs + noise, network.log_std, choices).cpu().numpy())
        results.append(envs.step(taken[-1], finished))
    following, *outcomes = zip(*results, strict=True)
    rewards, terminated, truncated = map(np.stack, outcomes)

    # A step's next observation is the next step's own, unless its episode or the rollout ends there.
    breaks = terminated | truncated
    breaks[-1] = True
    last = [following[step][env, None] for step, env in zip(*breaks.nonzero(), strict=True)]
    raw = _input(network, np.concatenate(seen + last), device)
    count = rewards.size
    # The initial policy barely depends on its observations, so the first rollout can use its own statistics.
    if is_first := normalization.observations is not None and not normalization.observations.count:
        normalization.learn_observations(raw[:count])
    observations = normalization(raw)
    if not is_first:
        normalization.learn_observations(raw[:count])

    parts = (evaluate(network, part) for part in observations.split(max(1, EVALUATED_NUMBERS // raw.shape[1])))
    outputs, estimates = map(torch.cat, zip(*parts, strict=True))
    values, last_values = np.split(estimates.cpu().numpy(), [count])
    values = values.reshape(rewards.shape)
    next_values = np.roll(values, -1, axis=0)
    next_values[breaks] = last_values
    scaled = normalization.scale_rewards(rewards, terminated | truncated, envs.discounted, gamma)
    advantages = gae(scaled, values, next_values, terminated, truncated, gamma, gae_lambda)

    def rows(array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).flatten(0, 1).to(device)

    actions = rows(np.stack(taken))
    log_probs, _ = log_prob_and_entropy(outputs[:count], network.log_std, actions, choices=choices)
    experience = Experience(observations[:count], actions, log_probs, rows(advantages), rows(advantages + values))
    return experience, rows(rewards), [total for _, total in finished]


def _input(network: Any, observations: np.ndarray, device: torch.device) -> Tensor:
    """Move observations to the device as floats. Only `ConvActorCritic` takes uint8 directly."""
    tensor = torch.from_numpy(observations).to(device)
    if isinstance(network, ConvActorCritic):
        return tensor
    return tensor.float()
