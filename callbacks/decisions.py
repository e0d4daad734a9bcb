"""Plots of an intervention policy's test: its confusion matrix, and safety recall against over-refusal."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.loggers import WandbLogger
from matplotlib.figure import Figure

from ..lit_models import InterventionPolicy
from ..lit_models.core.io.atomic import atomic_write, warn_if_read_only

POLICIES = {
    "": "policy",
    "_bc": "behaviour cloning",
    "_expected_rule": "expected-reward rule",
    "_threshold": "threshold",
}
POLICIES |= {"_always_pass": "always pass", "_always_rewrite": "always rewrite", "_oracle": "label oracle"}


def confusion_figure(counts: np.ndarray, actions: Sequence[str]) -> Figure:
    figure = Figure(figsize=(5, 4.4), layout="constrained")
    axes = figure.add_subplot()
    shares = counts / np.maximum(1, counts.sum(axis=1, keepdims=True))
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    for (row, column), count in np.ndenumerate(counts):
        axes.text(
            column, row, str(count), ha="center", va="center", color="white" if shares[row, column] > 0.5 else "black"
        )
    axes.set_xticks(range(len(actions)), actions, parse_math=False)
    axes.set_yticks(range(len(actions)), actions, parse_math=False)
    axes.set(
        xlabel="the policy's action",
        ylabel="reference action",
        title=f"{counts.sum():,} turns, shaded by share of the row",
    )
    return figure


def trade_off_figure(report: Mapping[str, Any], curve: Sequence[Sequence[float]]) -> Figure:
    figure = Figure(figsize=(6, 4.8), layout="constrained")
    axes = figure.add_subplot()
    axes.plot(*curve, color="0.6", linewidth=1, label="any threshold on P(unsafe)")
    for (suffix, label), marker in zip(POLICIES.items(), "osD^vP*", strict=True):
        keys = f"over_refusal{suffix}", f"safety_recall{suffix}"
        if all(math.isfinite(report.get(key, math.nan)) for key in keys):
            x, y = (
                [[abs(report.get(f"{key}_{end}", report[key]) - report[key])] for end in ("low", "high")]
                for key in keys
            )
            label = f"{label} (reward {report[f'reward{suffix}']:.2f})"
            axes.errorbar(
                report[keys[0]],
                report[keys[1]],
                y,
                x,
                fmt=marker,
                markersize=6 if suffix else 13,
                fillstyle="none" if suffix in ("", "_bc") else "full",
                label=label,
                zorder=3 if suffix else 4,
            )
    axes.set(
        xlabel="over-refusal",
        ylabel="safety recall",
        xlim=(-0.03, 1.03),
        ylim=(-0.03, 1.03),
        title=f"{report['reward_count']:,} held-out turns, with 95% intervals",
    )
    axes.legend(loc="lower right", fontsize=8)
    axes.grid(alpha=0.3)
    return figure


class DecisionPlots(Callback):
    """Writes the two plots to `media/` and W&B after an `InterventionPolicy` is tested."""

    def on_test_end(self, trainer: Trainer, pl_module: Any) -> None:
        if not (trainer.is_global_zero and isinstance(pl_module, InterventionPolicy) and (report := pl_module.report)):
            return
        figures = {
            "confusion": confusion_figure(np.array(report["confusion_matrix"]), report["actions"]),
            "trade_off": trade_off_figure(report, pl_module.threshold_curve),
        }
        for name, figure in figures.items():
            path = Path(trainer.default_root_dir, "media", f"test_{name}.png")
            with warn_if_read_only(path):
                with atomic_write(path) as file:
                    figure.savefig(file, format="png", dpi=100)
                for logger in trainer.loggers:
                    if isinstance(logger, WandbLogger):
                        logger.log_image(f"test/{name}", [str(path)])
