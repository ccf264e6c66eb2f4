"""Draws the README's chart."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from tools.bench.kernels import RowResult

_COLOURS = ("#c9c9c9", "#a3a3a3", "#787878", "#8fb3d9", "#d9b38f", "#d1381f")


def draw(results: Sequence[RowResult], title: str, path: Path) -> None:
    names = [name for name in results[0].seconds if "ours" not in name and "bf16" not in name]
    names.append("ours fp32")
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    axes, width = figure.subplots(), 0.84 / len(names)
    for index, (name, colour) in enumerate(zip(names, _COLOURS[-len(names) :], strict=True)):
        at = np.arange(len(results)) + (index - (len(names) - 1) / 2) * width
        heights = [result.ratio(name) if name in result.seconds else 0 for result in results]
        bars = axes.bar(
            at, heights, width, color=colour, label=name.replace("ours", "fusion-pass,")
        )
    axes.bar_label(bars, fmt="%.2f×", fontweight="bold")
    axes.axhline(1, color="black", linewidth=0.6)
    axes.set_xticks(range(len(results)), [result.row.name for result in results])
    axes.set(ylabel="speed ÷ the best peer's", title=title)
    axes.margins(y=0.1)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=len(names), frameon=False, fontsize=9)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "chart"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
