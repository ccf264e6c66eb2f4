"""Draws the charts of the README and the benchmarks."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.figure import Figure

_COLOURS = ("#c9c9c9", "#a3a3a3", "#787878", "#8fb3d9", "#d9b38f", "#d1381f")


def draw(rows: Mapping[str, Mapping[str, float]], title: str, unit: str, path: Path) -> None:
    """Each row has its entrants' speeds, with ours last."""
    names = list(max(rows.values(), key=len))
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    axes, width = figure.subplots(), 0.84 / len(names)
    for index, (name, colour) in enumerate(zip(names, _COLOURS[-len(names) :], strict=True)):
        at = np.arange(len(rows)) + (index - (len(names) - 1) / 2) * width
        heights = [speeds.get(name, 0) for speeds in rows.values()]
        bars = axes.bar(at, heights, width, color=colour, label=name)
    axes.bar_label(bars, fmt="%.2f×", fontweight="bold")
    axes.axhline(1, color="black", linewidth=0.6)
    axes.set_xticks(range(len(rows)), list(rows), fontsize=8)
    axes.set(ylabel=unit, title=title)
    axes.margins(y=0.1)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=len(names), frameon=False, fontsize=9)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "chart"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
