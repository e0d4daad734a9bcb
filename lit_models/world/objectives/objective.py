"""What a network is asked to predict from the noisy frames x_σ = (1−σ)·x + σ·ε."""

from dataclasses import dataclass
from typing import Literal, TypeVar

import torch
from torch import Tensor

from ..batch import per_frame

Prediction = Literal["velocity", "clean"]
"""The network's output: ε − x, or x."""
SigmaDistribution = Literal["uniform", "logit_normal", "pure_noise"]
Sigmas = TypeVar("Sigmas", Tensor, float)


def shift_sigmas(sigmas: Sigmas, shift: float) -> Sigmas:
    """Move noise levels in [0,1] towards 1 (Esser et al., 2024, arXiv 2403.03206)."""
    return shift * sigmas / (1 + (shift - 1) * sigmas)


@dataclass(frozen=True)
class FlowMatching:
    """Flow matching (Lipman et al., 2023, arXiv 2210.02747). The fields are `WorldModel`'s arguments."""

    prediction: Prediction = "velocity"
    sigma_distribution: SigmaDistribution = "uniform"
    sigma_shift: float = 3.0
    sampling_shift: float = 5.0

    def training_sigmas(self, normal: Tensor) -> Tensor:
        """Turn standard normal draws into noise levels."""
        if self.sigma_distribution == "logit_normal":
            return shift_sigmas(normal.sigmoid(), self.sigma_shift)
        if self.sigma_distribution == "uniform":
            return torch.special.ndtr(normal)
        return torch.ones_like(normal)

    def sampling_sigmas(self, steps: int) -> list[float]:
        """Return the steps + 1 noise levels of sampling, from 1 to 0."""
        return [shift_sigmas(1 - step / steps, self.sampling_shift) for step in range(steps + 1)]

    def target(self, clean: Tensor, noise: Tensor) -> Tensor:
        if self.prediction == "velocity":
            return noise - clean
        return clean

    def clean_residual(self, residual: Tensor, sigma: Tensor) -> Tensor:
        """Turn the output less its target into the predicted less the true clean frames."""
        if self.prediction == "velocity":
            return per_frame(-sigma) * residual
        return residual

    def velocity(self, output: Tensor, noisy: Tensor, sigma: float) -> Tensor:
        if self.prediction == "velocity":
            return output
        return (noisy - output) / sigma

    def clean(self, output: Tensor, noisy: Tensor, sigma: Tensor) -> Tensor:
        """Return the clean frames that the output stands for. `sigma` is each frame's noise level [B,T]."""
        if self.prediction == "velocity":
            return noisy - per_frame(sigma) * output
        return output


@dataclass(frozen=True)
class Regression:
    """Predicting the clean frames outright. The input is pure noise, from which one Euler step reaches the output."""

    def training_sigmas(self, normal: Tensor) -> Tensor:
        return torch.ones_like(normal)

    def sampling_sigmas(self, steps: int) -> list[float]:
        return [1.0, 0.0]

    def target(self, clean: Tensor, noise: Tensor) -> Tensor:
        return clean

    def clean_residual(self, residual: Tensor, sigma: Tensor) -> Tensor:
        return residual

    def velocity(self, output: Tensor, noisy: Tensor, sigma: float) -> Tensor:
        return noisy - output

    def clean(self, output: Tensor, noisy: Tensor, sigma: Tensor) -> Tensor:
        return output


Objective = FlowMatching | Regression
