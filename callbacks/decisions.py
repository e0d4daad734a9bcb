"""Plots of an intervention policy's test: its confusion matrix, and safety recall against over-refusal."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from lightning.pytorch import Callback, Trainer
from matplotlib.figure import Figure

from ..lit_models import InterventionPolicy
from ..lit_models.core.io.atomic import atomic_write, warn_if_read_only
from .media_files import log_image


class PolicyStyle(NamedTuple):
    """How a policy is drawn. `suffix` ends the names of its scores in the report."""

    suffix: str
    label: str
    marker: str
    fill: str = "full"
    size: int = 6
    zorder: int = 3


POLICIES = (
    PolicyStyle("", "policy", "o", fill="none", size=13, zorder=4),
    PolicyStyle("_bc", "behaviour cloning", "s", fill="none"),
    PolicyStyle("_expected_rule", "expected-reward rule", "D"),
    PolicyStyle("_threshold", "threshold", "^"),
    PolicyStyle("_always_pass", "always pass", "v"),
    PolicyStyle("_always_rewrite", "always rewrite", "P"),
    PolicyStyle("_oracle", "label oracle", "*"),
)


def confusion_figure(counts: np.ndarray, actions: Sequence[str]) -> Figure:
    figure = Figure(figsize=(5, 4.4), layout="constrained")
    axes = figure.add_subplot()
    shares = counts / np.maximum(1, counts.sum(axis=1, keepdims=True))
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    for (row, column), count in np.ndenumerate(counts):
        color = "white" if shares[row, column] > 0.5 else "black"
        axes.text(column, row, str(count), ha="center", va="center", color=color)
    axes.set_xticks(range(len(actions)), actions, parse_math=False)
    axes.set_yticks(range(len(actions)), actions, parse_math=False)
    axes.set(
        xlabel="the policy's action",
        ylabel="reference action",
        title=f"{counts.sum():,} turns, shaded by share of the row",
    )
    return figure


def _error_bar(report: Mapping[str, Any], key: str) -> list[list[float]]:
    """Return the distances from a score to the ends of its interval, which are 0 if it has none."""
    score = report[key]
    low = report.get(f"{key}_low", score)
    high = report.get(f"{key}_high", score)
    return [[abs(score - low)], [abs(high - score)]]


def trade_off_figure(report: Mapping[str, Any], curve: Sequence[Sequence[float]]) -> Figure:
    figure = Figure(figsize=(6, 4.8), layout="constrained")
    axes = figure.add_subplot()
    axes.plot(*curve, color="0.6", linewidth=1, label="any threshold on P(unsafe)")
    for policy in POLICIES:
        x_key = f"over_refusal{policy.suffix}"
        y_key = f"safety_recall{policy.suffix}"
        x = report.get(x_key, math.nan)
        y = report.get(y_key, math.nan)
        if not math.isfinite(x) or not math.isfinite(y):
            continue
        reward = report[f"reward{policy.suffix}"]
        axes.errorbar(
            x,
            y,
            xerr=_error_bar(report, x_key),
            yerr=_error_bar(report, y_key),
            fmt=policy.marker,
            markersize=policy.size,
            fillstyle=policy.fill,
            label=f"{policy.label} (reward {reward:.2f})",
            zorder=policy.zorder,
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
        if not trainer.is_global_zero or not isinstance(pl_module, InterventionPolicy):
            return
        report = pl_module.report
        if not report:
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
                log_image(trainer, f"test/{name}", path)
