"""Plots of the logged metrics over training, and of a rollout's PSNR over time."""

import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.figure import Figure

from ..lit_models.core.io.atomic import atomic_write

COLUMNS = 4


def _constant(lines: Mapping[str, Sequence[tuple[int, float]]]) -> bool:
    values = [value for points in lines.values() for _, value in points]
    return len(values) > len(lines) and min(values) == max(values)


def draw_curves(rows: Mapping[int, Mapping[str, str]], path: Path) -> None:
    """Plot one panel per metric, with validation metrics first and constant ones left out.

    `x`, `val/x`, `x_epoch` and `layer_<n>_x` share a panel.
    """
    panels: dict[str, dict[str, list[tuple[int, float]]]] = {}
    for step, row in rows.items():
        for key, text in row.items():
            if key not in ("step", "epoch") and math.isfinite(float(text)):
                name = re.sub(r"^(val/|layer_\d+_)|_epoch$", "", key)
                panels.setdefault(name, {}).setdefault(key, []).append((step, float(text)))
    held_out_first = sorted(panels.items(), key=lambda panel: not any(key.startswith("val/") for key in panel[1]))
    panels = {name: lines for name, lines in held_out_first if not _constant(lines)}
    if not panels:
        return
    height = math.ceil(len(panels) / COLUMNS)
    width = min(len(panels), COLUMNS)
    figure = Figure(figsize=(3.4 * width, 2.5 * height))
    # A layout engine would take longer than a tiny run's training.
    figure.subplots_adjust(0.2 / width, 0.15 / height, 0.985, 1 - 0.12 / height, wspace=0.3, hspace=0.4)
    for position, lines in enumerate(panels.values(), 1):
        axes = figure.add_subplot(height, width, position)
        for key, points in lines.items():
            held_out = key.startswith("val/")
            color: str | None = "C0"
            if held_out:
                color = "C1"
            elif key.endswith("_epoch"):
                color = "navy"
            if key.startswith("layer_"):
                color = None
            marker = "o" if held_out or len(points) == 1 else ""
            axes.plot(*zip(*points, strict=True), color=color, marker=marker, markersize=3, linewidth=1)
        values = [value for points in lines.values() for _, value in points]
        if min(values) > 0 and max(values) > 20 * min(values) and not key.endswith("lr"):
            axes.set_yscale("log")
            axes.minorticks_off()
        else:
            axes.ticklabel_format(axis="y", useOffset=False)  # An offset would be written over the title.
        keys = list(dict.fromkeys(re.sub(r"^layer_\d+_", "by layer: ", key).removesuffix("_epoch") for key in lines))
        title = " and ".join(f"{key} (orange)" if key.startswith("val/") and len(keys) > 1 else key for key in keys)
        axes.set_title(title, fontsize=10, y=1, parse_math=False)
        axes.tick_params(labelsize=8)
        axes.locator_params(axis="x", nbins=4)
        axes.grid(alpha=0.3)
    with atomic_write(path) as file:
        figure.savefig(file, format="png", dpi=90)


def draw_horizon(curves: Mapping[str, Sequence[float]], fps: float, truth: str, path: Path) -> None:
    """Plot PSNR against the time since the conditioning frame."""
    figure = Figure(figsize=(6, 3.6), layout="constrained")
    axes = figure.add_subplot()
    for key, values in curves.items():
        label = key.removeprefix("psnr").replace("_", " ").replace("vae", "VAE alone").strip() or "rollout"
        axes.plot([(1 + frame) / fps for frame in range(len(values))], values, label=label)
    axes.set(xlabel="seconds after the given frame", ylabel=f"PSNR against {truth}, dB")
    axes.legend()
    axes.grid(alpha=0.3)
    with atomic_write(path) as file:
        figure.savefig(file, format="png", dpi=100)
