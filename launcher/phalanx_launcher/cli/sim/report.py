"""Prints a simulation's tables and draws its charts. All figures pass through here, and are labelled as simulated."""

import importlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from rich.console import Console
from rich.table import Table

from phalanx_train.errors import UsageError


@dataclass(frozen=True)
class ResultTable:
    """A table of formatted cells. `origin` says, before its title, where the figures come from."""

    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]
    origin: str = "Simulated"


@dataclass(frozen=True)
class Bars:
    """A bar chart, with each bar's height by its name."""

    title: str
    y_label: str
    heights: Mapping[str, float]


@dataclass(frozen=True)
class Curves:
    """A line chart, with each line's points by its name."""

    title: str
    x_label: str
    y_label: str
    lines: Mapping[str, Mapping[float, float]]
    log_x: bool = False


@dataclass(frozen=True)
class SimReport:
    """All that one simulation shows: a summary, tables, and the charts for --plot."""

    summary: str
    result_tables: Sequence[ResultTable]
    charts: Sequence[Bars | Curves]


def show(report: SimReport) -> None:
    """Print the summary and the tables."""
    console = Console(highlight=False, markup=False)
    console.print(f"Simulated: {report.summary}")
    for result in report.result_tables:
        table = Table(box=None, pad_edge=False)
        for index, column in enumerate(result.columns):
            table.add_column(column, justify="right" if index else "left", overflow="fold")
        for row in result.rows:
            table.add_row(*row)
        console.print(f"\n{result.origin}: {result.title}", style="bold")
        console.print(table)


def check_plot(path: Path) -> None:
    """Raise `UsageError` if --plot could not be written, before the simulation has taken any time."""
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise UsageError(f"--plot {path}: the name must end in .png, .svg or .pdf")
    if not path.parent.is_dir():
        raise UsageError(f"--plot {path}: there is no folder {path.parent}")
    try:
        importlib.import_module("matplotlib")
    except ImportError:
        raise UsageError("--plot needs matplotlib: in Phalanx's clone, pip install '.[plots]'") from None


def save_plot(charts: Sequence[Bars | Curves], path: Path) -> None:
    """Draw the charts side by side into one file, with matplotlib, which is an optional dependency."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(5 * len(charts), 4), layout="constrained")
    for index, chart in enumerate(charts, 1):
        axes = figure.add_subplot(1, len(charts), index, title=f"Simulated: {chart.title}", ylabel=chart.y_label)
        if isinstance(chart, Bars):
            axes.bar_label(axes.bar(list(chart.heights), list(chart.heights.values())), fmt="%.3g")
            continue
        axes.set(xlabel=chart.x_label, xscale="log" if chart.log_x else "linear")
        for name, points in chart.lines.items():
            axes.plot(list(points), list(points.values()), marker=".", label=name)
        axes.legend()
        axes.grid(alpha=0.3)
    try:
        figure.savefig(path, dpi=150)
    except OSError as error:
        raise UsageError(f"--plot {path}: {error.strerror}") from None
