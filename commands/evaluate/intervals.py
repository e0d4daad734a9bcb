"""Intervals for policies' mean scores, and for the differences between them on the same starts."""

from typing import NamedTuple

import numpy as np

RESAMPLES = 10_000
LEVEL = 0.05


class Interval(NamedTuple):
    mean: float
    low: float
    high: float


def interval(values: np.ndarray) -> Interval:
    """Return the mean with its 95% interval: Wilson's for successes, and else that of the percentile bootstrap."""
    count = len(values)
    mean = float(values.mean())
    if np.isin(values, (0, 1)).all():  # The bootstrap would give no width to 20 successes in 20.
        z_squared = 1.96**2
        centre = (mean + z_squared / (2 * count)) / (1 + z_squared / count)
        half = np.sqrt(z_squared * (count * mean * (1 - mean) + z_squared / 4)) / (count + z_squared)
        return Interval(mean, max(0.0, min(mean, float(centre - half))), min(1.0, max(mean, float(centre + half))))
    return _bootstrapped(values)


def paired_difference(first: np.ndarray, second: np.ndarray) -> tuple[Interval, bool]:
    """Return the interval of the mean difference, and whether it is large enough to call.

    With few starts the bootstrap is too sure of itself, so a test that flips each difference's sign must agree.
    """
    differences = first - second
    found = _bootstrapped(differences)
    signs = np.random.default_rng(0).choice([-1.0, 1.0], (RESAMPLES, len(differences)))
    as_extreme = np.abs(signs @ differences) >= np.abs(differences.sum()) * (1 - 1e-9)
    excludes_zero = found.low > 0 or found.high < 0
    return found, bool(excludes_zero and as_extreme.mean() < LEVEL)


def _bootstrapped(values: np.ndarray) -> Interval:
    drawn = np.random.default_rng(0).integers(len(values), size=(RESAMPLES, len(values)))
    low, high = np.quantile(values[drawn].mean(axis=1), [LEVEL / 2, 1 - LEVEL / 2])
    return Interval(float(values.mean()), float(low), float(high))
