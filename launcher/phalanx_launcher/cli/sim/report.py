"""Each simulation's result as a summary, tables and charts. All figures pass through here, labelled as simulated."""

import importlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from rich.console import Console
from rich.table import Table

from phalanx_train.errors import UsageError
from phalanx_train.sim.ettr import DAY, HOUR
from phalanx_train.sim.experiments import Experiments, Occupancy
from phalanx_train.sim.policies import Score
from phalanx_train.sim.replay import Replayed
from phalanx_train.sim.sizing import Advice, Option, Site
from phalanx_train.sim.tables import Row, Tables
from phalanx_train.sim.timing import Latency
from phalanx_train.sim.trace import Trace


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
    tables: Sequence[ResultTable]
    charts: Sequence[Bars | Curves]


def show(report: SimReport) -> None:
    """Print the summary and the tables."""
    console = Console(highlight=False, markup=False)
    console.print(f"Simulated: {report.summary}")
    for result in report.tables:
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


def of_advice(site: Site, advice: Advice) -> SimReport:
    """The report of `phalanx sim size`."""
    best, replayed = advice.best, advice.replayed
    summary = (
        f"of {advice.nodes:,} nodes ({advice.gpus:,} GPUs), keep {best.spares:,} spare and snapshot every "
        f"{best.interval_seconds:g} s, for an effective training time (ETTR) of {best.ettr:.1%}, or {best.goodput:.1%} "
        f"with the spares counted. This assumes that a node fails every {site.node_mtbf / HOUR:,g} h and is back in "
        f"{site.repair / HOUR:g} h, that recovery takes {site.recovery:g} s, and that a snapshot blocks for "
        f"{site.snapshot_cost:g} s and is sealed {site.seal_lag:g} s later."
    )
    tables = [
        _options("by spares", advice.by_spares, best),
        _options("by snapshot interval", advice.by_interval, best),
        _time_shares("that choice, replayed through the planner on drawn faults", {"phalanx": replayed}),
    ]
    by_spares: dict[str, dict[float, float]] = {
        "ETTR": {each.spares: each.ettr for each in advice.by_spares},
        "with spares counted": {each.spares: each.goodput for each in advice.by_spares},
    }
    by_interval = {f"{best.spares} spare": {each.interval_seconds: each.ettr for each in advice.by_interval}}
    charts = [
        Curves("ETTR by spares", "spare nodes", "share of time", by_spares),
        Curves("ETTR by snapshot interval", "seconds", "ETTR", by_interval, log_x=True),
    ]
    return SimReport(summary, tables, charts)


def of_replay(trace: Trace, unplaced: int, cluster: Occupancy, results: Mapping[str, Replayed]) -> SimReport:
    """The report of `phalanx sim replay`. `unplaced` counts the trace's nodes that were placed at random."""
    summary = (
        f"{len(trace.outages):,} outages of {len(trace.nodes):,} nodes in {trace.duration / DAY:,.1f} days, on "
        f"{_describe(cluster)}. Levels and inflation are relative to each gang's first placement."
    )
    if unplaced:
        summary += f" The cluster does not name {unplaced:,} of the trace's nodes, so they were given places at random."
    scores = {name: result.score for name, result in results.items()}
    means = Bars("mean inflation", "of communication time", {name: r.mean_inflation for name, r in results.items()})
    tables = [_scores("repairs", scores), _time_shares("over the whole trace", results)]
    return SimReport(summary, tables, [*_score_charts(scores), means])


def of_experiments(experiments: Experiments, timings: Mapping[str, Latency]) -> SimReport:
    """The report of `phalanx sim placement`."""
    cluster = experiments.cluster
    summary = (
        f"{_describe(cluster)}. {cluster.pods_with_their_spares} of {cluster.pods} pods have their spares, and the "
        f"largest wholly free domain has {cluster.largest_free_domain_gpus:,} GPUs. Victims are drawn by "
        f"{'node' if experiments.by_node else 'gang'}."
    )
    tables = [
        _scores("all gangs (the paper's 8.3)", experiments.all_gangs),
        _scores("gangs of 64 ranks or more (the paper's 8.4)", experiments.gangs_of_64_ranks_up),
    ]
    if timings:
        rows = [
            (name, f"{each.calls:,}", *(f"{time:,.1f}" for time in (each.median_us, each.p99_us, each.worst_us)))
            for name, each in timings.items()
        ]
        title = "microseconds of planning for the simulated cluster"
        tables.append(ResultTable(title, ("call", "calls", "median", "p99", "worst"), rows, "Measured on this machine"))
    return SimReport(summary, tables, _score_charts(experiments.all_gangs))


def of_tables(tables: Tables) -> SimReport:
    """The report of `phalanx sim ettr`."""
    summary = (
        f"effective training time (ETTR) over {tables.runs:,} runs of 54 days. "
        f"{'A failure restarts a' if tables.fails_in_recovery else 'No failure strikes during'} recovery, and seals "
        f"{'lag one interval' if tables.late_seals else 'are instant'}. On 131,072 GPUs, Phalanx beats the aggressive "
        f"remote design while its recovery takes under {tables.crossover_seconds:,} s."
    )
    lines: dict[str, dict[float, float]] = {}
    for row in tables.table_4:
        lines.setdefault(f"{row.gpus:,} GPUs", {})[row.recovery_seconds] = row.ettr
    shown = [_rows("by design (Table 3)", tables.table_3), _rows("by recovery time (Table 4)", tables.table_4)]
    return SimReport(summary, shown, [Curves("ETTR by recovery time", "seconds", "ETTR", lines, log_x=True)])


def _describe(cluster: Occupancy) -> str:
    return (
        f"{cluster.gpus:,} GPUs, {cluster.fill:.1%} full with {cluster.gangs:,} gangs, {cluster.spare_share:.2%} spares"
    )


def _options(title: str, options: Sequence[Option], best: Option) -> ResultTable:
    """The best option and its neighbours, at doubling distances."""
    middle = options.index(best)
    rows = [
        (
            f"{each.spares:,}" + (" (best)" if each == best else ""),
            f"{each.interval_seconds:g} s",
            *(f"{share:.2%}" for share in (each.waiting, each.ettr, each.goodput)),
        )
        for index, each in enumerate(options)
        if index == 0 or abs(index - middle).bit_count() <= 1
    ]
    return ResultTable(title, ("spares", "interval", "waiting", "ETTR", "with spares counted"), rows)


def _time_shares(title: str, results: Mapping[str, Replayed]) -> ResultTable:
    rows = [
        (name, f"{r.waiting:.2%}", f"{r.ettr:.2%}", f"{r.mean_inflation:.2f}", f"{r.at_first_level:.1%}")
        for name, r in results.items()
    ]
    return ResultTable(title, ("policy", "waiting", "ETTR", "mean inflation", "at first level"), rows)


def _scores(title: str, scores: Mapping[str, Score]) -> ResultTable:
    columns = {
        "repairs": ("repairs", ","),
        "level\nkept": ("level_kept", ".1%"),
        "median\ninflation": ("median_inflation", ".2f"),
        "p95\ninflation": ("p95_inflation", ".2f"),
        "mean ranks\nmoved": ("mean_ranks_moved", ",.1f"),
        "most ranks\nmoved": ("most_ranks_moved", ","),
    }
    rows = [
        (name, *("-" if (v := getattr(score, key)) is None else format(v, style) for key, style in columns.values()))
        for name, score in scores.items()
    ]
    return ResultTable(title, ("policy", *columns), rows)


def _score_charts(scores: Mapping[str, Score]) -> list[Bars]:
    kept = {name: 100 * each.level_kept for name, each in scores.items() if each.level_kept is not None}
    p95 = {name: each.p95_inflation for name, each in scores.items() if each.p95_inflation is not None}
    return [Bars("level kept", "% of repairs", kept), Bars("p95 inflation", "of communication time", p95)]


def _rows(title: str, rows: Sequence[Row]) -> ResultTable:
    cells = [
        (
            row.design,
            f"{row.gpus:,}",
            f"{row.interval_seconds:g} s",
            f"{row.recovery_seconds:g} s",
            *(f"{ratio:.3f}" for ratio in (row.equation_3, row.paper, row.ettr)),
            f"{row.margin:.4f}",
        )
        for row in rows
    ]
    return ResultTable(title, ("design", "GPUs", "interval", "recovery", "Eq. 3", "paper", "ETTR", "+/-"), cells)
