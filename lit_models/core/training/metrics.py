"""Averaging a module's metrics over batches and ranks, and logging them against the number of updates."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from ..lightning.internals import epoch_ends
from .update import Update, mean_over_ranks

SCORES_ON_BAR = 3
"""How many of an evaluation's metrics the progress bar shows."""
_WEIGHT = ""
"""The key under which the batches' weights are summed beside their metrics."""


class MetricTracker:
    """Running sums of a `TrainingModule`'s metrics: over an update's batches, over an epoch, and over an evaluation."""

    def __init__(self) -> None:
        self.batch_sums: dict[str, Tensor] = {}
        self.epoch_sums: dict[str, tuple[float, int]] = {}
        self.score_sums: dict[str, Tensor] = {}
        self.samples_per_rank = torch.zeros(())
        """How many samples the last evaluation scored, as the mean over the ranks."""

    def add_batch(self, metrics: Mapping[str, Tensor], weight: Tensor) -> None:
        with torch.no_grad():
            weighted = torch.stack([torch.ones_like(weight), *metrics.values()]).float() * weight
        for key, value in zip([_WEIGHT, *metrics], weighted.unbind(), strict=True):
            if key in self.batch_sums:
                self.batch_sums[key] = self.batch_sums[key] + value
            else:
                self.batch_sums[key] = value

    def pop_batches(self) -> tuple[dict[str, Tensor], Tensor]:
        """Each metric's weighted sum since the last update, and the sum of the weights."""
        sums = self.batch_sums
        self.batch_sums = {}
        total_weight = sums.pop(_WEIGHT)
        return sums, total_weight

    def add_scores(self, values: Mapping[str, Tensor], weight: Tensor | None, filler: Tensor | None) -> None:
        for key, value in values.items():
            counts = torch.ones_like(value) if weight is None else weight
            if filler is not None:
                counts = counts * ~filler
            # torchmetrics' MeanMetric either synchronises with the host to check for NaN, or drops the weights.
            sums = torch.stack([value.float() * counts, counts.float()]).sum(1)
            self.score_sums[key] = self.score_sums.get(key, 0) + sums

    def pop_scores(self) -> dict[str, Tensor]:
        """Return each evaluation metric's mean over the samples of all ranks, and reset the sums."""
        scores = self.score_sums
        self.score_sums = {}
        means = {}
        for key, sums in scores.items():
            total, count = mean_over_ranks(sums.clone())
            means[key] = total / count
            self.samples_per_rank = count
        return means

    def log_update(
        self, trainer: Any, update: Update, statistics: Callable[[], dict[str, Tensor]], epoch_means: bool
    ) -> None:
        """Log against `global_step`. Under manual optimisation, Lightning's own step and interval count batches."""
        step = trainer.global_step
        metrics = update.metrics
        every = trainer.log_every_n_steps
        if epoch_means and update.outcome == "stepped":
            self._add_to_epoch(metrics)
        means = {}
        if epoch_ends(trainer):
            means = self._pop_epoch_means()
        headline = next(iter(metrics))
        trainer.progress_bar_metrics[headline] = metrics[headline]
        is_due = every > 0 and (step == 1 or step % every == 0 or step == trainer.max_steps)
        if is_due:
            metrics = metrics | _to_floats(statistics())
        row = metrics | means
        # `self.log` would copy every value to the device at each call, which costs about 5% of a small update.
        trainer.callback_metrics.update({key: torch.tensor(value) for key, value in row.items()})
        if is_due:
            log_row(trainer, row)
        else:
            log_row(trainer, means)

    def _add_to_epoch(self, metrics: Mapping[str, float]) -> None:
        for key, value in metrics.items():
            if math.isfinite(value):
                total, count = self.epoch_sums.get(key, (0.0, 0))
                self.epoch_sums[key] = (total + value, count + 1)

    def _pop_epoch_means(self) -> dict[str, float]:
        means = {f"{key}_epoch": total / count for key, (total, count) in self.epoch_sums.items()}
        self.epoch_sums = {}
        return means


def log_scores(module: LightningModule, prefix: str, scores: Mapping[str, Tensor]) -> None:
    """Log an evaluation's metrics as `<prefix>/<key>`."""
    for position, (key, value) in enumerate(scores.items()):
        module.log(f"{prefix}/{key}", value, prog_bar=position < SCORES_ON_BAR, sync_dist=True)


def _to_floats(scalars: Mapping[str, Tensor]) -> dict[str, float]:
    """Copy scalars to the host in one transfer."""
    if not scalars:
        return {}
    values = torch.stack([scalar.float() for scalar in scalars.values()]).tolist()
    return dict(zip(scalars, values, strict=True))


def log_row(trainer: Any, row: Mapping[str, float]) -> None:
    """Log these values at the update that has just ended, whatever the logging interval."""
    if row and trainer.log_every_n_steps > 0:
        trainer.logged_metrics.update({key: torch.tensor(value) for key, value in row.items()})
        for logger in trainer.loggers:
            logger.log_metrics({"epoch": trainer.current_epoch, **row}, step=trainer.global_step)
            logger.save()
