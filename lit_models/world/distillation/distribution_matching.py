"""The formulas of distribution matching distillation (DMD; Yin et al., 2024, arXiv 2311.18828)."""

from collections.abc import Sequence

from torch import Tensor

from ..batch import per_frame
from ..data.features import Feature, mean_squares
from ..objectives.objective import shift_sigmas

LOWEST_LEVEL = 0.02
HIGHEST_LEVEL = 0.98
SMALLEST_SCALE = 1e-4


def matching_levels(uniform: Tensor, shift: float) -> Tensor:
    """Turn uniform draws into the noise levels at which the teacher and the critic see a rollout."""
    return LOWEST_LEVEL + (HIGHEST_LEVEL - LOWEST_LEVEL) * shift_sigmas(uniform, shift)


def matching_gradient(rollout: Tensor, by_teacher: Tensor, by_critic: Tensor) -> Tensor:
    """Return the gradient, with respect to a rollout, of its divergence from the teacher's distribution.

    The two estimates of the clean rollout differ as the two distributions' scores do. Dividing by the teacher's error
    gives every noise level a gradient of about the same size.
    """
    scale = (rollout - by_teacher).abs().mean(dim=(2, 3, 4))
    return (by_critic - by_teacher) / per_frame(scale.clamp_min(SMALLEST_SCALE))


def matching_losses(rollout: Tensor, gradient: Tensor, features: Sequence[Feature]) -> Tensor:
    """Return a loss for each frame [B,T] that has this gradient."""
    target = rollout.detach() - gradient
    return mean_squares(rollout - target, features) / 2
