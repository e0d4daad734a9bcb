"""The formulas of consistency distillation (Song et al., 2023, arXiv 2303.01469)."""

import torch
from torch import Tensor

from ..batch import per_frame
from ..objectives.objective import shift_sigmas
from .denoising import Noisy


def neighbouring_levels(normal: Tensor, levels: int, shift: float) -> tuple[Tensor, Tensor]:
    """Turn standard normal draws into one of `levels` shifted noise levels, and the next lower one, which may be 0."""
    uniform = torch.special.ndtr(normal)
    lower = (uniform * levels).floor().clamp(max=levels - 1)
    return shift_sigmas((lower + 1) / levels, shift), shift_sigmas(lower / levels, shift)


def euler_step(noisy: Noisy, clean: Tensor, next_sigma: Tensor) -> Noisy:
    """Move towards the estimate `clean`, down to the noise levels `next_sigma` [B,T]."""
    remaining = torch.where(noisy.sigma > 0, next_sigma / noisy.sigma, 1)
    return Noisy(torch.lerp(clean, noisy.latents, per_frame(remaining)), next_sigma)
