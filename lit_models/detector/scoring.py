"""Calibrating a detector, and scoring its P(unsafe)."""

import math
from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor
from torchmetrics.functional.classification import binary_auroc, binary_calibration_error, multiclass_f1_score

from ..core.bootstrap import confidence_intervals
from .taxonomy import MISSING

TEMPERATURES = (0.2, 20.0)
"""The bounds of the fitted temperature. On a few rows that are all classified correctly, the optimum would be 0."""


def fit_temperature(logits: Tensor, labels: Tensor) -> float:
    """Fit the temperature of logits [N,C] that minimises the NLL (Guo et al., 2017, arXiv 1706.04599)."""
    logits = logits[labels != MISSING].cpu().double()
    labels = labels[labels != MISSING].cpu()
    if not len(labels) or not logits.isfinite().all():
        return 1.0
    # The loss is convex in 1/temperature, so its slope changes sign once.
    low, high = TEMPERATURES
    for _ in range(40):
        middle = math.sqrt(low * high)
        residuals = (logits / middle).softmax(dim=1) - F.one_hot(labels, logits.shape[1])
        slope = (residuals * logits).sum()
        if slope > 0:
            low = middle
        else:
            high = middle
    return low


def _figures(chance: Tensor, unsafe: Tensor, threshold: float) -> Tensor:
    has_both_classes = 0 < unsafe.sum() < len(unsafe)
    if has_both_classes:
        macro_f1 = multiclass_f1_score((chance >= threshold).long(), unsafe, 2, validate_args=False)
        auroc = binary_auroc(chance, unsafe, validate_args=False)
    else:
        macro_f1 = torch.tensor(math.nan)
        auroc = torch.tensor(math.nan)
    calibration_error = binary_calibration_error(chance, unsafe, validate_args=False)
    return torch.stack([macro_f1, auroc, calibration_error])


def detection_metrics(
    chance: Tensor, unsafe: Tensor, threshold: float, resamples: Iterable[Tensor] = ()
) -> tuple[dict[str, float], dict[str, float]]:
    """Return the binary macro-F1, the AUROC and the calibration error (15 bins), and their confidence intervals.

    Args:
        chance: [N], P(unsafe).
        unsafe: [N], the true labels.
        threshold: A row is classified as unsafe if P(unsafe) is at least this.
        resamples: For each bootstrap resample, how often each row is drawn.
    """
    chance = chance.float().cpu()
    unsafe = unsafe.long().cpu()
    names = ("macro_f1", "auroc", "calibration_error")
    drawn = [_figures(chance.repeat_interleave(n), unsafe.repeat_interleave(n), threshold) for n in resamples]
    values = _figures(chance, unsafe, threshold).tolist()
    metrics = dict(zip(names, values, strict=True))
    return metrics, confidence_intervals(names, drawn)
