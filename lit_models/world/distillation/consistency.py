"""The formulas of consistency distillation (Song et al., 2023, arXiv 2303.01469)."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..batch import per_frame
from ..data.features import Feature, mean_squares
from ..objectives.objective import shift_sigmas
from .denoising import Noisy

HUBER_DELTA = 1e-3


def neighbouring_levels(uniform: Tensor, levels: int, shift: float) -> tuple[Tensor, Tensor]:
    """Turn uniform draws into one of `levels` shifted noise levels, and the next lower one, which may be 0."""
    lower = (uniform * levels).floor().clamp(max=levels - 1)
    return shift_sigmas((lower + 1) / levels, shift), shift_sigmas(lower / levels, shift)


def euler_step(noisy: Noisy, clean: Tensor, next_sigma: Tensor) -> Noisy:
    """Move towards the estimate `clean`, down to the noise levels `next_sigma` [B,T]."""
    remaining = torch.where(noisy.sigma > 0, next_sigma / noisy.sigma, 1)
    return Noisy(torch.lerp(clean, noisy.latents, per_frame(remaining)), next_sigma)


def consistency_losses(estimate: Tensor, target: Tensor, sigma: Tensor, features: Sequence[Feature]) -> Tensor:
    """Return each frame's pseudo-Huber loss [B,T], divided by its noise level (Song and Dhariwal, arXiv 2310.14189).

    Under the squared error, the few large errors at high noise levels drown the small ones that decide fine detail.
    """
    squares = mean_squares(estimate - target, features)
    return ((squares + HUBER_DELTA**2).sqrt() - HUBER_DELTA) / sigma
