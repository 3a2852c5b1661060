"""Charts, drawn with matplotlib, which is optional."""

import importlib
from collections.abc import Sequence
from pathlib import Path

from phalanx_launcher.cli.sim.report import Bars, Curves
from phalanx_train.errors import UsageError


def check(path: Path) -> None:
    """Fail before the simulation rather than after it."""
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise UsageError(f"--plot {path}: the name must end in .png, .svg or .pdf")
    if not path.parent.is_dir():
        raise UsageError(f"--plot {path}: there is no folder {path.parent}")
    try:
        importlib.import_module("matplotlib")
    except ImportError:
        raise UsageError("--plot needs matplotlib: in Phalanx's clone, pip install '.[plots]'") from None


def save(charts: Sequence[Bars | Curves], path: Path) -> None:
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
