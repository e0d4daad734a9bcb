"""Bootstrap confidence intervals (Efron, 1979) for metrics over rows that come in groups."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor


def bootstrap_counts(groups: Tensor, count: int) -> Iterator[Tensor]:
    """Yield how often each row [N] is drawn when whole groups are resampled with replacement. The seed is fixed."""
    names, group_of_row = groups.cpu().unique(return_inverse=True)
    generator = torch.Generator().manual_seed(0)
    for _ in range(count):
        drawn = torch.randint(len(names), (len(names),), generator=generator)
        times_drawn = drawn.bincount(minlength=len(names))
        yield times_drawn[group_of_row]


def confidence_intervals(names: Sequence[str], drawn: Sequence[Tensor]) -> dict[str, float]:
    """Return each metric's 95% interval as `<name>_low` and `<name>_high`, ignoring resamples in which it is NaN."""
    if not drawn:
        return {}
    quantiles = torch.tensor([0.025, 0.975], dtype=torch.float64)
    ends = torch.stack(list(drawn)).double().nanquantile(quantiles, dim=0)
    intervals = {}
    for name, (low, high) in zip(names, ends.T.tolist(), strict=True):
        intervals[f"{name}_low"] = low
        intervals[f"{name}_high"] = high
    return intervals
