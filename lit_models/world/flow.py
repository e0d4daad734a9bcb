"""Flow matching (Lipman et al., 2023, arXiv 2210.02747) on x_σ = (1−σ)·x + σ·ε."""

from typing import Literal

import torch
from torch import Tensor

Prediction = Literal["velocity", "clean"]
"""The network's output: ε − x, or x."""


def per_frame(values: Tensor) -> Tensor:
    """[B,T] to a shape that broadcasts over latents [B,T,C,H,W]."""
    return values[..., None, None, None]


def shifted(u: Tensor, shift: float) -> Tensor:
    """Move noise levels in [0,1] towards 1 (Esser et al., 2024, arXiv 2403.03206)."""
    return shift * u / (1 + (shift - 1) * u)


def draw_sigma(normal: Tensor, distribution: str, shift: float) -> Tensor:
    """Turn standard normal draws into noise levels."""
    return torch.special.ndtr(normal) if distribution == "uniform" else shifted(normal.sigmoid(), shift)


def sampling_sigmas(steps: int, shift: float) -> list[float]:
    """The steps + 1 noise levels of Euler's method, from 1 to 0."""
    return shifted(torch.linspace(1, 0, steps + 1, dtype=torch.float64), shift).tolist()
