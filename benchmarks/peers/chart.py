"""The README's chart: for each workload, a panel for each fault and one for the effective training time."""

from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.peers.contenders import CONTENDERS
from benchmarks.peers.results import CHURN, FAULTS, OURS, UNSTARTED, Summary, never_started
from benchmarks.peers.workloads import Workload

_OURS, _THEIRS = "#0b6bcb", "#9aa4af"


def draw(summaries: dict[Workload, Summary], path: Path) -> None:
    if not (kinds := [kind for kind in (*FAULTS, CHURN) if any(kind in each for each in summaries.values())]):
        return
    rows = {
        workload: names
        for workload, summary in summaries.items()
        if (names := [each.name for each in CONTENDERS if any(each.name in summary.get(kind, ()) for kind in kinds)])
    }
    heights = [1.2 + 0.36 * len(names) for names in rows.values()]
    figure = Figure(figsize=(1.5 + 2.1 * len(kinds), sum(heights)), layout="constrained")
    parts = figure.subfigures(len(rows), 1, squeeze=False, height_ratios=heights)[:, 0]
    for part, (workload, names) in zip(parts, rows.items(), strict=True):
        part.suptitle(workload.title, x=0.01, ha="left", fontsize=11, fontweight="bold")
        for axes, kind in zip(part.subplots(1, len(kinds), sharey=True, squeeze=False)[0], kinds, strict=True):
            _panel(axes, kind, [summaries[workload].get(kind, {}).get(name) for name in names], names)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "peers"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None} if path.suffix == ".svg" else None)


def _panel(axes: Axes, kind: str, figures: list[dict[str, Any] | None], names: list[str]) -> None:
    longest = max((figure.get("most", 0) for figure in figures if figure), default=0) or 1
    for row, (name, figure) in enumerate(zip(names, figures, strict=True)):
        if figure and "median" in figure:
            axes.barh(row, figure["median"], 0.62, color=_OURS if name in OURS else _THEIRS)
            axes.plot([figure["least"], figure["most"]], [row, row], color="black", linewidth=0.8)
        if figure:
            axes.text(figure.get("most", 0) + longest * 0.04, row, _label(kind, figure), va="center", fontsize=9)
    hint = "a kill every 20 s; more is better" if kind == CHURN else "to a step at full size"
    axes.set_title(kind.capitalize(), loc="left", fontsize=10, fontweight="bold")
    axes.set_xlabel(hint, loc="left", fontsize=8, color="#555555")
    axes.set(xlim=(0, longest * 1.6), ylim=(len(names) - 0.5, -0.5), xticks=[])
    axes.set_yticks(range(len(names)), names, fontsize=9)
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def _label(kind: str, figure: dict[str, Any]) -> str:
    if never_started(figure):
        return UNSTARTED
    if "median" not in figure:
        return "failed" if kind == CHURN else "did not recover"
    if kind == CHURN:
        return f"{figure['median']:.2f}" + ", then failed" * bool(figure["failures"])
    failed = f"\n{len(figure['failures'])} of {figure['runs']} failed" * bool(figure["failures"])
    return f"{figure['median']:.{2 if figure['median'] < 3 else 1}f} s{failed}"
