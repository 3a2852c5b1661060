"""Runs as one HTML page, which loads nothing and runs nothing."""

import statistics
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from importlib import resources

from phalanx_launcher.cli.report.markup import Markup, tag
from phalanx_launcher.cli.report.runs import Note, RecoverySummary, RunSummary
from phalanx_launcher.cli.report.timeline import clock, legend, timeline
from phalanx_launcher.util.text import duration, effective_time, some
from phalanx_train.protocol.keys import UNNAMED

MAX_RUNS, MAX_RECOVERIES, MAX_NOTES = 20, 2000, 2000  # the latest are shown
_OPEN_ROWS = 25
_PHASES = {"stop": "lost", "plan": "plan", "start": "member", "restore": "restore", "first step": "run"}
_HEAD = (
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
)


def render(runs: Sequence[RunSummary], notices: Sequence[str] = ()) -> str:
    """ASCII, so that it survives any transfer."""
    style = Markup(resources.files(__package__).joinpath("style.css").read_text())
    shown = runs[:MAX_RUNS]
    links = (tag("li", tag("a", f"{_name(run)}, {_date(run.start)}", href=f"#run{n}")) for n, run in enumerate(shown))
    contents = tag("nav", tag("b", some(len(runs), "run")), tag("ul", *links), _left_out(len(runs), MAX_RUNS))
    body = tag(
        "body",
        contents if len(runs) > 1 else "",
        *(_run(run, f"run{n}") for n, run in enumerate(shown)),
        tag("footer", *_rows([tag("p", notice) for notice in notices])) if notices else "",
    )
    head = tag("head", Markup(_HEAD), tag("title", f"Phalanx: {_name(runs[0])}"), tag("style", style))
    return "<!doctype html>" + tag("html", head, body, lang="en")


def _name(run: RunSummary) -> str:
    return "Unnamed job" if run.job == UNNAMED else run.job


def _run(run: RunSummary, anchor: str) -> Markup:
    verdict = run.verdict or "No verdict in these logs"
    colour = {"Succeeded": "run", "Failed": "lost"}.get(verdict, "wait")
    return tag(
        "section",
        tag("h1", _name(run)),
        tag("p", tag("span", kind=f"key {colour}"), tag("b", verdict), f": {run.reason}" * bool(run.reason)),
        tag("dl", *(tag("div", tag("dt", name), tag("dd", value)) for name, value in _facts(run))),
        tag("h2", "Timeline"),
        timeline(run, anchor),
        *_recoveries(run, anchor),
        *_notes(run),
        id=anchor,
    )


def _facts(run: RunSummary) -> Iterator[tuple[str, str]]:
    yield "Began", _date(run.start)
    yield "Lasted", duration(run.end - run.start)
    yield "Nodes", f"{len(run.nodes):,}"
    yield "Last RRP epoch", f"{run.epoch}, restart count {run.restarts}"
    if run.sealed_step is not None:
        yield "Last seal logged", f"step {run.sealed_step:,}"
    complete = [recovery for recovery in run.recoveries if recovery.complete]
    times = [recovery.seconds or 0 for recovery in complete]
    spread = f"; median {duration(statistics.median(times))}, longest {duration(max(times))}" if times[1:] else ""
    yield "Recoveries", f"{len(run.recoveries):,}{spread}"
    if known := [recovery.lost for recovery in complete if recovery.lost is not None]:
        yield "Steps lost", "at least " * (len(known) < len(complete)) + f"{sum(known):,}"
    if spent := run.effective:
        yield "Effective training time", effective_time(spent.elapsed, spent.kept, spent.ran)


def _recoveries(run: RunSummary, anchor: str) -> Iterator[Markup]:
    if shown := run.recoveries[-MAX_RECOVERIES:]:
        # One long wait for a node would leave the others too short to read.
        times = sorted(recovery.seconds or 0 for recovery in shown)
        scale = max(times[int(0.95 * len(times))], 0.001)
        yield tag("h2", "Recoveries")
        yield legend("Phases", ((colour, phase) for phase, colour in _PHASES.items()))
        yield _left_out(len(run.recoveries), MAX_RECOVERIES)
        yield from _rows([_recovery(recovery, run.start, scale, anchor) for recovery in shown])


def _recovery(recovery: RecoverySummary, origin: float, scale: float, anchor: str) -> Markup:
    outcome = "not seen to its end"
    if recovery.seconds is not None:
        outcome = "cut short after " * (not recovery.complete) + duration(recovery.seconds)
    if recovery.step is not None:
        lost = "an unknown number of steps" if recovery.lost is None else some(recovery.lost, "step")
        outcome += f", from {f'step {recovery.step:,}' if recovery.step else 'the start'}, {lost} lost"
    whole = max(scale, sum(recovery.phases.values()))
    parts = (
        tag("span", kind=_PHASES.get(phase, "unknown"), style=f"width:{100 * took / whole:.1f}%", title=phase)
        for phase, took in recovery.phases.items()
    )
    timings = ", ".join(f"{phase} {duration(took)}" for phase, took in recovery.phases.items())
    return tag(
        "div",
        tag("div", clock(recovery.start - origin), kind="when"),
        tag(
            "div",
            tag("p", tag("b", f"RRP epoch {recovery.epoch}"), f": {outcome}"),
            tag("p", tag("span", recovery.cause.fault, kind="kind"), str(recovery.cause)),
        ),
        tag("div", tag("div", *parts, kind="phases"), tag("p", f"{timings}; on {recovery.node}", kind="faint"))
        if timings
        else "",
        kind="row recovery",
        id=f"{anchor}-{recovery.epoch}",
    )


def _notes(run: RunSummary) -> Iterator[Markup]:
    def row(note: Note) -> Markup:
        said = tag("p", tag("span", note.kind, kind="kind"), tag("b", note.node), f": {note.text}" * bool(note.text))
        return tag("div", tag("div", clock(note.time - run.start), kind="when"), said, kind="row")

    if run.notes:
        yield tag("h2", "Moves, concerns and warnings")
        yield _left_out(len(run.notes), MAX_NOTES)
        yield from _rows([row(note) for note in run.notes[-MAX_NOTES:]])


def _rows(rows: list[Markup]) -> Iterator[Markup]:
    yield from rows[:_OPEN_ROWS]
    if rest := rows[_OPEN_ROWS:]:
        yield tag("details", tag("summary", f"{len(rest):,} more"), *rest)


def _left_out(count: int, limit: int) -> Markup:
    said = f"These are the latest {limit:,} of {count:,}; phalanx report --json has them all."
    return tag("p", said, kind="faint") if count > limit else Markup()


def _date(time: float) -> str:
    return f"{datetime.fromtimestamp(time, UTC):%Y-%m-%d %H:%M:%S} UTC"
