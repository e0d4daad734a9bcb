"""Collecting experience with the current policy, and dividing it into minibatches."""

from collections.abc import Callable, Iterator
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

    def minibatches_of(rows: Experience) -> list[Experience]:
        rows = rows._replace(advantages=standardised(rows.advantages))
        return _split(rows, size)

    rows_per_step = size * accumulated
    if rows_per_step >= count:  # One step takes every row, so their order does not matter.
        whole = minibatches_of(experience)
        for _ in range(epochs):
            yield whole
        return
    for _ in range(epochs):
        order = torch.randperm(count, device=experience.actions.device)
        shuffled = Experience._make(field[order] for field in experience)
        for rows in _split(shuffled, rows_per_step):
            yield minibatches_of(rows)


def weighted_losses(
    losses_of: Callable[[Experience, float], dict[str, Tensor]], accumulated: list[Experience], clip_eps: float
) -> Iterator[dict[str, Tensor]]:
    """Yield the losses of one optimiser step's minibatches, each times its share of the rows."""
    total_rows = sum(len(rows.actions) for rows in accumulated)
    for rows in accumulated:
        losses = losses_of(rows, clip_eps)
        share = len(rows.actions) / total_rows
        if share != 1:
            losses = {key: value * share for key, value in losses.items()}
        yield losses


def _split(rows: Experience, size: int) -> list[Experience]:
    if size >= len(rows.actions):
        return [rows]
    split_fields = [field.split(size) for field in rows]
    return [Experience._make(fields) for fields in zip(*split_fields, strict=True)]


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
    if normalization is None:
        normalization = Normalization()
    choices = envs.layout.choices
    seen = []
    taken = []
    results = []
    finished = list[tuple[int, float]]()
    for noise in draw_noise((steps, envs.count, envs.spaces.action_size), network.log_std, device):
        seen.append(envs.observations)
        outputs = network.actor(normalization(_input(network, envs.observations, device)))
        action = choose(outputs + noise, network.log_std, choices).cpu().numpy()
        taken.append(action)
        results.append(envs.step(action, finished))
    rewards = np.stack([result.rewards for result in results])
    terminated = np.stack([result.terminated for result in results])
    truncated = np.stack([result.truncated for result in results])

    # A step's next observation is the next step's own, unless its episode or the rollout ends there.
    breaks = terminated | truncated
    breaks[-1] = True
    last = [results[step].next_observations[env, None] for step, env in np.argwhere(breaks).tolist()]
    raw = _input(network, np.concatenate(seen + last), device)
    count = rewards.size
    # The initial policy barely depends on its observations, so the first rollout can use its own statistics.
    is_first = normalization.observations is not None and not normalization.observations.count
    if is_first:
        normalization.learn_observations(raw[:count])
    observations = normalization(raw)
    if not is_first:
        normalization.learn_observations(raw[:count])

    outputs, estimates = _evaluate_in_parts(network, observations)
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


def _evaluate_in_parts(network: Any, observations: Tensor) -> tuple[Tensor, Tensor]:
    """Return the actor's outputs and the critic's values, in bounded memory."""
    rows_per_pass = max(1, EVALUATED_NUMBERS // observations.shape[1])
    outputs = []
    values = []
    for part in observations.split(rows_per_pass):
        part_outputs, part_values = evaluate(network, part)
        outputs.append(part_outputs)
        values.append(part_values)
    return torch.cat(outputs), torch.cat(values)


def _input(network: Any, observations: np.ndarray, device: torch.device) -> Tensor:
    """Move observations to the device as floats. Only `ConvActorCritic` takes uint8 directly."""
    tensor = torch.from_numpy(observations).to(device)
    if isinstance(network, ConvActorCritic):
        return tensor
    return tensor.float()
