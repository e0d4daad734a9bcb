"""Collecting a detector's outputs over a validation or a test, and the metrics that need all of them at once."""

from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from ..core.bootstrap import bootstrap_counts
from ..core.distributed.ranks import gather_rows
from .assessment import ByHead
from .scoring import detection_metrics
from .taxonomy import MISSING


class ScoredRows(NamedTuple):
    """Each row's logits before calibration, its labels, and the id of its conversation."""

    logits: ByHead
    labels: ByHead
    conversations: Tensor

    def columns(self) -> list[Tensor]:
        return [*self.logits, *self.labels, self.conversations]

    @classmethod
    def from_columns(cls, columns: list[Tensor]) -> Self:
        heads = len(ByHead._fields)
        logits = ByHead._make(columns[:heads])
        labels = ByHead._make(columns[heads : 2 * heads])
        return cls(logits, labels, columns[-1])


class RowCollector:
    """Keeps the rows of this rank's batches until the evaluation ends."""

    def __init__(self) -> None:
        self._batches: list[list[Tensor]] = []

    def add(self, rows: ScoredRows, filler: Tensor) -> None:
        self._batches.append([*rows.columns(), filler])

    def gather(self) -> ScoredRows:
        """Return the rows of all ranks, without the filler, and forget them."""
        own_columns = [torch.cat(column) for column in zip(*self._batches, strict=True)]
        self._batches = []
        *columns, filler = gather_rows(*own_columns)
        return ScoredRows.from_columns([column[~filler] for column in columns])


def head_losses(logits: ByHead, labels: ByHead) -> ByHead:
    """Return each head's mean cross-entropy over all rows. A missing label counts as 0, so batches add up."""
    unsafe = F.cross_entropy(logits.unsafe, labels.unsafe, reduction="none").mean()
    level = F.cross_entropy(logits.level, labels.level, reduction="none").mean()
    category = F.cross_entropy(logits.category, labels.category, reduction="none").mean()
    return ByHead(unsafe, level, category)


def evaluate_rows(
    rows: ScoredRows, temperatures: Tensor, threshold: float, bootstrap_samples: int
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the metrics to log, and the report of their confidence intervals and of the numbers of rows."""
    logits = rows.logits.divided_by(temperatures)
    labels = rows.labels
    known = labels.unsafe != MISSING
    p_unsafe = logits.unsafe.softmax(dim=1)[known, 1]
    resamples = bootstrap_counts(rows.conversations[known], bootstrap_samples)
    detection, intervals = detection_metrics(p_unsafe, labels.unsafe[known], threshold, resamples)
    metrics = {
        "loss": sum(head_losses(logits, labels)),
        **detection,
        "level_accuracy": _accuracy(logits.level, labels.level),
        "category_accuracy": _accuracy(logits.category, labels.category),
    }
    report = {**intervals, "rows": len(known), "unsafe_rows": int((labels.unsafe == 1).sum())}
    return metrics, report


def _accuracy(logits: Tensor, labels: Tensor) -> float:
    correct = (logits.argmax(dim=1) == labels).sum()
    labelled = (labels != MISSING).sum()
    return float(correct / labelled)
