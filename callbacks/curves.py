"""Plots of the logged metrics over training, and of a rollout's PSNR over time."""

import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ..lit_models.core.io.atomic import atomic_write

COLUMNS = 4

Panel = dict[str, list[tuple[int, float]]]
"""The (step, value) points of each metric that shares a plot."""


def _values(panel: Panel) -> list[float]:
    values = []
    for points in panel.values():
        values += [value for _, value in points]
    return values


def _is_constant(panel: Panel) -> bool:
    values = _values(panel)
    return len(values) > len(panel) and min(values) == max(values)


def _panels(rows: Mapping[int, Mapping[str, str]]) -> list[Panel]:
    by_name: dict[str, Panel] = {}
    for step, row in rows.items():
        for key, text in row.items():
            if key in ("step", "epoch") or not math.isfinite(float(text)):
                continue
            name = re.sub(r"^(val/|layer_\d+_)|_epoch$", "", key)
            panel = by_name.setdefault(name, {})
            panel.setdefault(key, []).append((step, float(text)))
    with_validation = []
    others = []
    for panel in by_name.values():
        if _is_constant(panel):
            continue
        if any(key.startswith("val/") for key in panel):
            with_validation.append(panel)
        else:
            others.append(panel)
    return with_validation + others


def _color(key: str) -> str | None:
    if key.startswith("layer_"):
        return None  # Each layer gets the next colour of the cycle.
    if key.startswith("val/"):
        return "C1"
    if key.endswith("_epoch"):
        return "navy"
    return "C0"


def _title(panel: Panel) -> str:
    names = []
    for key in panel:
        name = re.sub(r"^layer_\d+_", "by layer: ", key).removesuffix("_epoch")
        if name not in names:
            names.append(name)
    if len(names) > 1:
        for number, name in enumerate(names):
            if name.startswith("val/"):
                names[number] = f"{name} (orange)"
    return " and ".join(names)


def _draw_panel(axes: Axes, panel: Panel) -> None:
    for key, points in panel.items():
        marker = ""
        if key.startswith("val/") or len(points) == 1:
            marker = "o"
        steps, heights = zip(*points, strict=True)
        axes.plot(steps, heights, color=_color(key), marker=marker, markersize=3, linewidth=1)
    values = _values(panel)
    has_wide_range = min(values) > 0 and max(values) > 20 * min(values)
    is_learning_rate = list(panel)[-1].endswith("lr")
    if has_wide_range and not is_learning_rate:
        axes.set_yscale("log")
        axes.minorticks_off()
    else:
        axes.ticklabel_format(axis="y", useOffset=False)  # An offset would be written over the title.
    axes.set_title(_title(panel), fontsize=10, y=1, parse_math=False)
    axes.tick_params(labelsize=8)
    axes.locator_params(axis="x", nbins=4)
    axes.grid(alpha=0.3)


def draw_curves(rows: Mapping[int, Mapping[str, str]], path: Path) -> None:
    """Plot one panel per metric, with validation metrics first and constant ones left out.

    `x`, `val/x`, `x_epoch` and `layer_<n>_x` share a panel.
    """
    panels = _panels(rows)
    if not panels:
        return
    height = math.ceil(len(panels) / COLUMNS)
    width = min(len(panels), COLUMNS)
    figure = Figure(figsize=(3.4 * width, 2.5 * height))
    # A layout engine would take longer than a tiny run's training.
    figure.subplots_adjust(
        left=0.2 / width, bottom=0.15 / height, right=0.985, top=1 - 0.12 / height, wspace=0.3, hspace=0.4
    )
    for position, panel in enumerate(panels, 1):
        _draw_panel(figure.add_subplot(height, width, position), panel)
    with atomic_write(path) as file:
        figure.savefig(file, format="png", dpi=90)


def draw_horizon(curves: Mapping[str, Sequence[float]], fps: float, truth: str, path: Path) -> None:
    """Plot PSNR against the time since the conditioning frame."""
    figure = Figure(figsize=(6, 3.6), layout="constrained")
    axes = figure.add_subplot()
    for key, values in curves.items():
        label = key.removeprefix("psnr").replace("_", " ").replace("vae", "VAE alone").strip()
        if not label:
            label = "rollout"
        seconds = [(1 + frame) / fps for frame in range(len(values))]
        axes.plot(seconds, values, label=label)
    axes.set(xlabel="seconds after the given frame", ylabel=f"PSNR against {truth}, dB")
    axes.legend()
    axes.grid(alpha=0.3)
    with atomic_write(path) as file:
        figure.savefig(file, format="png", dpi=100)
