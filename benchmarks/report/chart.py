"""Draws every cell's speed-up, a row to a suite and a panel to a run."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from benchmarks.report.tables import SCALING, TITLES
from benchmarks.results import Run, geometric_mean

_WON, _LOST, _INK = "#2b7bba", "#d95f02", "#222222"
# Text stays text, and the ids in the file stay the same from one drawing to the next.
_STYLE: Any = {"svg.fonttype": "none", "svg.hashsalt": "jaxops", "font.size": 10}


def draw(runs: Sequence[Run], path: Path) -> None:
    """Writes the chart in the format that the suffix of `path` names."""
    measured = {result.suite for run in runs for result in run.results}
    suites = [suite for suite in TITLES if suite in measured - {*SCALING, "bfloat16"}]
    with matplotlib.rc_context(_STYLE):
        size = (3.5 + 4 * len(runs), 1.3 + 0.36 * len(suites))
        figure = Figure(figsize=size, layout="constrained")
        panels = figure.subplots(1, len(runs), sharey=True, squeeze=False)[0]
        for axes, run in zip(panels, runs, strict=True):
            _panel(axes, run, suites)
        panels[0].set_yticks(range(len(suites)), [TITLES[suite] for suite in suites])
        panels[0].set_ylim(len(suites) - 0.4, -0.6)
        figure.supxlabel(
            "Speed-up over the fastest of plain JAX and the other libraries.\n"
            "A dot is one op on one input, and a bar is the geometric mean.",
            size=10,
        )
        path.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(path, metadata={"Date": None})


def _panel(axes: Any, run: Run, suites: Sequence[str]) -> None:
    extremes = [0.7, 3.0]
    for row, suite in enumerate(suites):
        speedups = [r.speedup for r in run.results if r.suite == suite and r.speedup]
        if mean := geometric_mean(speedups):
            heights = row + np.linspace(-0.22, 0.22, len(speedups) + 2)[1:-1]
            colours = [_LOST if speedup < 1 else _WON for speedup in speedups]
            axes.scatter(speedups, heights, s=18, c=colours, alpha=0.75, linewidths=0)
            axes.plot([mean, mean], [row - 0.3, row + 0.3], color=_INK, linewidth=2)
            beside = axes.get_yaxis_transform()
            axes.text(1.01, row, f"{mean:.2f}x", transform=beside, va="center", weight="bold")
            extremes += speedups
    axes.axvline(1, color=_INK, linewidth=0.8)
    axes.set_xscale("log", base=2)
    axes.set_xlim(min(extremes) / 1.2, max(extremes) * 1.2)
    axes.xaxis.set_major_formatter(lambda value, _: f"{value:g}x")
    axes.set_title(run.hardware, size=10)
    axes.grid(axis="x", color="#e4e4e4")
    axes.set_axisbelow(True)
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
