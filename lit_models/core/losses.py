"""Parts of losses that several pipelines share."""

from torch import Tensor


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """Return the mean of each row of values [B,T] where the mask is true, or 0 if it is nowhere."""
    return (values * mask).sum(dim=1) / mask.sum(dim=1).clamp_min(1)


def charbonnier(squared: Tensor, softness: float) -> Tensor:
    return (squared + softness**2).sqrt() - softness
