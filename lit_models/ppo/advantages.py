"""Generalised advantage estimation (Schulman et al., 2016, arXiv 1506.02438)."""

import numpy as np
from torch import Tensor


def gae(
    rewards: np.ndarray,
    values: np.ndarray,
    next_values: np.ndarray,
    terminated: np.ndarray,
    truncated: np.ndarray,
    gamma: float,
    gae_lambda: float,
) -> np.ndarray:
    """Return the advantages [T,N]. `next_values` must come from the true next observations, never from a reset.

    A terminated episode has no future value, and a truncated one bootstraps from the critic. Both stop the recursion.
    """
    advantages = rewards + gamma * np.where(terminated, 0, next_values) - values
    carried = gamma * gae_lambda * ~(terminated | truncated)
    for step in range(len(rewards) - 2, -1, -1):
        advantages[step] += carried[step] * advantages[step + 1]
    return advantages


def standardised(advantages: Tensor) -> Tensor:
    """Standardise the advantages. A single row has no standard deviation, and is returned unchanged."""
    if len(advantages) == 1:
        return advantages
    return (advantages - advantages.mean()) / (advantages.std() + 1e-8)
