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
    """Advantages [T,N]. `next_values` are those of the true next observations, never of a reset's.

    A termination has no future. A time limit has one, which the critic supplies; both end the sum of later terms.
    """
    advantages = rewards + gamma * np.where(terminated, 0, next_values) - values
    carried = gamma * gae_lambda * ~(terminated | truncated)
    for step in range(len(rewards) - 2, -1, -1):
        advantages[step] += carried[step] * advantages[step + 1]
    return advantages


def standardised(advantages: Tensor) -> Tensor:
    """One row has no deviation, and is left as it is."""
    return advantages if len(advantages) == 1 else (advantages - advantages.mean()) / (advantages.std() + 1e-8)
