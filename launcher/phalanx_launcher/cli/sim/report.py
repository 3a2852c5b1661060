"""What a simulation has to show. Only this and `plots` put figures before the user, and both label them."""

import importlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from rich.console import Console
from rich.table import Table

from phalanx_train.errors import UsageError


@dataclass(frozen=True)
class Sheet:
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]
    origin: str = "Simulated"


@dataclass(frozen=True)
class Bars:
    title: str
    y_label: str
    heights: Mapping[str, float]


@dataclass(frozen=True)
class Curves:
    title: str
    x_label: str
    y_label: str
    lines: Mapping[str, Mapping[float, float]]
    log_x: bool = False


@dataclass(frozen=True)
class SimReport:
    summary: str
    sheets: Sequence[Sheet]
    charts: Sequence[Bars | Curves]


def show(report: SimReport) -> None:
    console = Console(highlight=False, markup=False)
    console.print(f"Simulated: {report.summary}")
    for sheet in report.sheets:
        table = Table(box=None, pad_edge=False)
        for index, column in enumerate(sheet.columns):
            table.add_column(column, justify="right" if index else "left", overflow="fold")
        for row in sheet.rows:
            table.add_row(*row)
        console.print(f"\n{sheet.origin}: {sheet.title}", style="bold")
        console.print(table)


def check_plot(path: Path) -> None:
    """Fail before the simulation rather than after it."""
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise UsageError(f"--plot {path}: the name must end in .png, .svg or .pdf")
    if not path.parent.is_dir():
        raise UsageError(f"--plot {path}: there is no folder {path.parent}")
    try:
        importlib.import_module("matplotlib")
    except ImportError:
        raise UsageError("--plot needs matplotlib: in Phalanx's clone, pip install '.[plots]'") from None


def save_plot(charts: Sequence[Bars | Curves], path: Path) -> None:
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
