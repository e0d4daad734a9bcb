"""Running normalisation of observations and rewards (Engstrom et al., 2020, arXiv 2005.12729).

The statistics are updated once per rollout with the data of all ranks, so they are the same on every rank.
"""

import numpy as np
import torch
from torch import Tensor, nn

from ..core.training.update import mean_over_ranks

CLIP = 10.0
EPS = 1e-8


class RunningMeanStd(nn.Module):
    """The mean and the variance of all rows so far (Chan et al., 1979). Rows that are not finite change nothing."""

    mean: Tensor
    var: Tensor
    count: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("var", torch.ones(size))
        self.register_buffer("count", torch.zeros((), dtype=torch.long))

    def update(self, rows: Tensor) -> None:
        """Update the statistics. Every rank must pass equally many rows [N,size], and `count` counts one rank's."""
        mean = mean_over_ranks(rows.mean(dim=0))
        var = mean_over_ranks((rows - mean).square().mean(dim=0))
        share = len(rows) / (self.count + len(rows))
        shift = mean - self.mean
        sound = var.isfinite().all()
        var = (1 - share) * self.var + share * var + share * (1 - share) * shift * shift
        self.var.copy_(var.where(sound, self.var))
        self.mean.copy_((self.mean + share * shift).where(sound, self.mean))
        self.count += torch.where(sound, len(rows), 0)

    def scaled(self, values: Tensor) -> Tensor:
        return (values * (self.var + EPS).rsqrt()).clamp(-CLIP, CLIP)


class Normalization(nn.Module):
    """Normalises observations and rewards. With both turned off it has no state.

    Args:
        places: The indices of the observation to standardise, or None. Images are scaled by their network instead.
        rewards: Whether rewards are divided by the standard deviation of the discounted return.
    """

    places: Tensor

    def __init__(self, places: np.ndarray | None = None, rewards: bool = False) -> None:
        super().__init__()
        self.observations: RunningMeanStd | None = None
        if places is not None and len(places):
            self.observations = RunningMeanStd(len(places))
        self.returns: RunningMeanStd | None = None
        if rewards:
            self.returns = RunningMeanStd(1)
        if places is not None:
            self.register_buffer("places", torch.from_numpy(places), persistent=False)

    def forward(self, observations: Tensor) -> Tensor:
        moments = self.observations
        if moments is None:
            return observations
        observations = observations.float()
        standardized = moments.scaled(observations[:, self.places] - moments.mean)
        return observations.index_copy(1, self.places, standardized)

    def learn_observations(self, observations: Tensor) -> None:
        if self.observations is not None:
            self.observations.update(observations[:, self.places].float())

    def scale_rewards(self, rewards: np.ndarray, ended: np.ndarray, sums: np.ndarray, gamma: float) -> np.ndarray:
        """Update the statistics, then scale rewards [T,N]. The running returns `sums` [N] are updated in place."""
        if self.returns is None:
            return rewards
        returns = np.empty_like(rewards)
        for step, (reward, over) in enumerate(zip(rewards, ended, strict=True)):
            returns[step] = gamma * sums + reward
            sums[:] = np.where(over | ~np.isfinite(returns[step]), 0, returns[step])
        device = self.returns.var.device
        self.returns.update(torch.from_numpy(returns).view(-1, 1).to(device))
        std = np.sqrt(self.returns.var.item() + EPS)
        return np.clip(rewards / std, -CLIP, CLIP).astype(np.float32)
