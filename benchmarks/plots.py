"""Plots of the ratios to the fastest peer, against the goals."""

import statistics
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, NullLocator

from benchmarks.records import MET, MISSED, Record

STYLES = {
    "goal met, by the ratio or near the floor": {"color": "#1f6fb4", "marker": "o"},
    "goal missed": {"color": "#e06c00", "marker": "X"},
    "not judged": {"color": "#8c8c8c", "marker": "s"},
}
GOAL = {"color": "black", "marker": "|", "markersize": 13, "markeredgewidth": 1.5}
MEAN = {"color": "black", "marker": "D", "markersize": 8, "markerfacecolor": "none", "markeredgewidth": 1.5}


def _style(record: Record) -> dict[str, str]:
    met, missed, other = STYLES.values()
    return {MET: met, MISSED: missed}.get(record.verdict, other)


def _axes(labels: list[str], row_height: float, legend: dict[str, dict]) -> Axes:
    figure = Figure((9, 1.4 + row_height * len(labels)), layout="constrained")
    axes = figure.subplots()
    axes.set_xscale("log", base=2)
    axes.xaxis.set(major_locator=LogLocator(2, numticks=9), major_formatter="{x:g}x", minor_locator=NullLocator())
    axes.set_xlabel("Speed against the fastest peer; right of the line, Tegula is faster")
    axes.set_yticks(range(len(labels)), labels, parse_math=False)
    axes.set_ylim(len(labels) - 0.5, -0.5)
    axes.axvline(1, color="#555555", linewidth=1)
    axes.grid(axis="x", color="#e6e6e6")
    axes.spines[["top", "right"]].set_visible(False)
    handles = [Line2D([], [], linestyle="", label=label, **style) for label, style in (STYLES | legend).items()]
    figure.legend(handles=handles, loc="outside upper center", ncols=len(handles), frameon=False)
    return axes


def _save(axes: Axes, path: Path) -> None:
    """The same rows give the same file."""
    with matplotlib.rc_context({"svg.hashsalt": "tegula", "svg.fonttype": "none"}):
        axes.figure.savefig(path, metadata={"Date": None, "Creator": None})


def by_group(sections: dict[str, list[Record]], path: Path) -> None:
    """A line for each section, and on it a mark for each row that has a peer."""
    compared = {title: rows for title, every in sections.items() if (rows := [row for row in every if row.peers])}
    axes = _axes([f"{title} ({len(rows)})" for title, rows in compared.items()], 0.36, {"geometric mean": MEAN})
    for line, rows in enumerate(compared.values()):
        for row, offset in zip(rows, np.linspace(-0.36, 0.36, len(rows) + 2)[1:-1]):
            axes.plot(row.ratio, line + offset, markersize=4.5, markeredgewidth=0, alpha=0.8, **_style(row))
        axes.plot(statistics.geometric_mean(row.ratio for row in rows), line, **MEAN)
        axes.axhline(line + 0.5, color="#e6e6e6", linewidth=0.8)
    _save(axes, path)


def by_case(records: list[Record], path: Path) -> None:
    """A line for each row that has a peer, with its ratio and its goal."""
    rows = [row for row in records if row.peers]
    axes = _axes([row.name for row in rows], 0.27, {"goal": GOAL})
    for line, row in enumerate(rows):
        axes.plot([1, row.ratio], [line, line], markevery=[1], markersize=8, **_style(row))
        if row.goal_ratio:
            axes.plot(row.goal_ratio, line, **GOAL)
    ratios = axes.secondary_yaxis("right")
    ratios.set_yticks(range(len(rows)), [f"{row.ratio:.2f}x" for row in rows])
    ratios.tick_params(length=0)
    ratios.spines["right"].set_visible(False)
    _save(axes, path)
