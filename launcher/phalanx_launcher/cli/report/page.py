"""Runs as one HTML page, which loads nothing and runs nothing."""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime
from importlib import resources

from markupsafe import Markup

from phalanx_launcher.cli.report.fold import Interval, NodeSummary, Note, RecoverySummary, RunSummary
from phalanx_launcher.cli.report.workers import SURVIVOR
from phalanx_launcher.util.text import duration, effective_time, some
from phalanx_train.protocol.keys import UNNAMED
from phalanx_train.topology import hostlist
from phalanx_train.util.escaping import printable

MAX_RUNS, MAX_RECOVERIES, MAX_NOTES = 20, 2000, 2000  # the latest are shown
_OPEN_ROWS = 25
_MAX_GROUPS = 5  # of the workers that did not stay through one recovery
_MAX_TEXT = 2000  # characters of one name or message; --json has the rest
_PHASES = {"stop": "lost", "plan": "plan", "start": "member", "restore": "restore", "first step": "run"}
_HEAD = (
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
)

_PARTS = 400  # the parts of a lane; nothing is drawn finer
_OWN_LANES = 24  # with more nodes than this, those with the same history share a lane
_OPEN_LANES = _OWN_LANES
_TICKS = (0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200, 86400)

# A state's colour, and its name in the legend. Where several fall in one part of a lane, the last of these is drawn.
_STATES = {
    "Run": ("run", "training"),
    "Succeeded": ("done", "succeeded"),
    "Restore": ("restore", "starting"),
    "Plan": ("plan", "planning"),
    "Waiting": ("wait", "waiting"),
    "Failed": ("lost", "failed"),
    "Stopped": ("done", "stopped"),
    "member": ("member", "member"),
    "waiting": ("wait", "waiting"),
    "spare": ("spare", "spare"),
    "unknown": ("unknown", "no log"),
    "set aside": ("aside", "set aside"),
    "ailing": ("ailing", "member, with a concern"),
    "lost": ("lost", "lost"),
}
_WEIGHT = {state: weight for weight, state in enumerate(_STATES)}

Bar = tuple[int, int, Interval]  # from one part up to another


def render(runs: Sequence[RunSummary], notices: Sequence[str] = ()) -> str:
    """The whole page, to be written as UTF-8."""
    style = Markup(resources.files(__package__).joinpath("style.css").read_text())
    shown = runs[:MAX_RUNS]
    links = (_tag("li", _tag("a", f"{_name(run)}, {_date(run.start)}", href=f"#run{n}")) for n, run in enumerate(shown))
    contents = _tag("nav", _tag("b", some(len(runs), "run")), _tag("ul", *links), _left_out(len(runs), MAX_RUNS))
    body = _tag(
        "body",
        contents if len(runs) > 1 else "",
        *(_run(run, f"run{n}") for n, run in enumerate(shown)),
        _tag("footer", *_rows([_tag("p", notice) for notice in notices])) if notices else "",
    )
    head = _tag("head", Markup(_HEAD), _tag("title", f"Phalanx: {_name(runs[0])}"), _tag("style", style))
    return f"<!doctype html>{_tag('html', head, body, lang='en')}"


def _tag(name: str, *children: str, kind: str = "", **attributes: str) -> Markup:
    """An element whose class is `kind`. Its attributes, and each child that is not `Markup`, are escaped as text."""
    pairs = {"class": kind, **attributes}.items()
    given = Markup().join(Markup(' {}="{}"').format(key, _shown(value)) for key, value in pairs if value)
    inside = Markup().join(child if isinstance(child, Markup) else _shown(child) for child in children)
    return Markup("<{0}{1}>{2}</{0}>").format(name, given, inside)


def _shown(text: str) -> str:
    return printable(text if len(text) <= _MAX_TEXT else text[:_MAX_TEXT] + "…")


def _name(run: RunSummary) -> str:
    return "Unnamed job" if run.job == UNNAMED else run.job


def _run(run: RunSummary, anchor: str) -> Markup:
    verdict = run.verdict or "No verdict in these logs"
    colour = {"Succeeded": "run", "Failed": "lost"}.get(verdict, "wait")
    return _tag(
        "section",
        _tag("h1", _name(run)),
        _tag("p", _tag("span", kind=f"key {colour}"), _tag("b", verdict), f": {run.reason}" if run.reason else ""),
        _tag("dl", *(_tag("div", _tag("dt", name), _tag("dd", value)) for name, value in _facts(run))),
        _tag("h2", "Timeline"),
        _timeline(run, anchor),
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
        yield "Steps lost", f"at least {sum(known):,}" if len(known) < len(complete) else f"{sum(known):,}"
    if spent := run.effective:
        yield "Effective training time", effective_time(spent.elapsed, spent.kept, spent.ran)


def _recoveries(run: RunSummary, anchor: str) -> Iterator[Markup]:
    if shown := run.recoveries[-MAX_RECOVERIES:]:
        # One long wait for a node would leave the others too short to read.
        times = sorted(recovery.seconds or 0 for recovery in shown)
        scale = max(times[int(0.95 * len(times))], 0.001)
        yield _tag("h2", "Recoveries")
        yield _legend("Phases", ((colour, phase) for phase, colour in _PHASES.items()))
        yield _left_out(len(run.recoveries), MAX_RECOVERIES)
        yield from _rows([_recovery(recovery, run.start, scale, anchor) for recovery in shown])


def _recovery(recovery: RecoverySummary, origin: float, scale: float, anchor: str) -> Markup:
    outcome = "not seen to its end"
    if recovery.seconds is not None:
        outcome = ("" if recovery.complete else "cut short after ") + duration(recovery.seconds)
    if recovery.step is not None:
        lost = "an unknown number of steps" if recovery.lost is None else some(recovery.lost, "step")
        outcome += f", from {f'step {recovery.step:,}' if recovery.step else 'the start'}, {lost} lost"
    whole = max(scale, sum(recovery.phases.values()))
    parts = (
        _tag("span", kind=_PHASES.get(phase, "unknown"), style=f"width:{100 * took / whole:.1f}%", title=phase)
        for phase, took in recovery.phases.items()
    )
    timings = ", ".join(f"{phase} {duration(took)}" for phase, took in recovery.phases.items())
    return _tag(
        "div",
        _tag("div", _clock(recovery.start - origin), kind="when"),
        _tag(
            "div",
            _tag("p", _tag("b", f"RRP epoch {recovery.epoch}"), f": {outcome}"),
            _tag("p", _tag("span", recovery.cause.fault, kind="kind"), str(recovery.cause)),
            *_workers(recovery),
        ),
        _tag("div", _tag("div", *parts, kind="phases"), _tag("p", f"{timings}; on {recovery.node}", kind="faint"))
        if timings
        else "",
        kind="row recovery",
        id=f"{anchor}-{recovery.epoch}",
    )


def _workers(recovery: RecoverySummary) -> Iterator[Markup]:
    if logged := sum(group.size for group in recovery.workers):
        others = [group for group in recovery.workers if group.origin != SURVIVOR]
        stayed, unlogged = logged - sum(group.size for group in others), (recovery.world_size or 0) - logged
        rest = f"; these logs say nothing of {unlogged:,} more" if unlogged > 0 else ""
        yield _tag("p", f"{stayed:,} of {some(logged, 'worker')} stayed{rest}")
        yield from (_tag("p", str(group), kind="faint") for group in others[:_MAX_GROUPS])
        if left := sum(group.size for group in others[_MAX_GROUPS:]):
            yield _tag("p", f"phalanx report --json has the reasons of {left:,} more", kind="faint")


def _notes(run: RunSummary) -> Iterator[Markup]:
    def row(note: Note) -> Markup:
        said = _tag(
            "p", _tag("span", note.kind, kind="kind"), _tag("b", note.node), f": {note.text}" if note.text else ""
        )
        return _tag("div", _tag("div", _clock(note.time - run.start), kind="when"), said, kind="row")

    if run.notes:
        yield _tag("h2", "Moves, concerns and warnings")
        yield _left_out(len(run.notes), MAX_NOTES)
        yield from _rows([row(note) for note in run.notes[-MAX_NOTES:]])


def _rows(rows: list[Markup]) -> Iterator[Markup]:
    yield from rows[:_OPEN_ROWS]
    if rest := rows[_OPEN_ROWS:]:
        yield _tag("details", _tag("summary", f"{len(rest):,} more"), *rest)


def _left_out(count: int, limit: int) -> Markup:
    said = f"These are the latest {limit:,} of {count:,}; phalanx report --json has them all."
    return _tag("p", said, kind="faint") if count > limit else Markup()


def _date(time: float) -> str:
    return f"{datetime.fromtimestamp(time, UTC):%Y-%m-%d %H:%M:%S} UTC"


def _clock(seconds: float) -> str:
    """Time since the run began."""
    minutes, rest = divmod(int(max(seconds, 0)), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}"


def _timeline(run: RunSummary, anchor: str) -> Markup:
    """The chart of a run: a lane for the job's phases, one for its recoveries, and one for each kind of node."""
    span = max(run.end - run.start, 0.1)
    alike: defaultdict[object, list[tuple[NodeSummary, list[Bar]]]] = defaultdict(list)
    for node in run.nodes:
        bars = _bars(node.roles, run.start, span, least=1)
        history = tuple((start, stop, interval.state) for start, stop, interval in bars)
        alike[history if len(run.nodes) > _OWN_LANES else node.node].append((node, bars))
    groups = list(alike.values())
    if len(run.nodes) > _OWN_LANES:  # the uneventful first, and then in the order of their first changes
        groups.sort(key=lambda group: [start for start, _, _ in group[0][1][1:]])
    lanes = [_node_lane([node for node, _ in group], group[0][1], run.start) for group in groups]
    more = _tag("details", _tag("summary", f"{some(len(lanes) - _OPEN_LANES, 'more lane')}"), *lanes[_OPEN_LANES:])
    # True to scale: with many recoveries, a part for each would leave none for training.
    phases = [_draw(bar, run.start, detailed=True) for bar in _bars(run.phases, run.start, span, least=0)]
    return _tag(
        "div",
        _lane("", _axis(span), "axis"),
        _lane("job", phases),
        _lane("recoveries", _marks(run, span, anchor), "marks") if run.recoveries else "",
        *lanes[:_OPEN_LANES],
        more if len(lanes) > _OPEN_LANES else "",
        _state_legend("Job", run.phases),
        _state_legend("Nodes", (interval for node in run.nodes for interval in node.roles)),
        kind="timeline",
    )


def _bars(intervals: Sequence[Interval], origin: float, span: float, least: int) -> list[Bar]:
    """A lane's intervals as bars, each at least `least` parts wide so that a short one can be seen.

    Where two overlap, the state that comes later in `_STATES` keeps the parts.
    """
    bars: list[Bar] = []
    for interval in intervals:
        start = min(round((interval.start - origin) / span * _PARTS), _PARTS - least)
        stop = max(round((interval.end - origin) / span * _PARTS), start + least)
        if bars and start < bars[-1][1]:
            last_start, last_stop, last = bars.pop()
            if _WEIGHT.get(interval.state, 0) > _WEIGHT.get(last.state, 0):
                if last_start < start:
                    bars.append((last_start, start, last))
            else:
                bars.append((last_start, last_stop, last))
                start = last_stop
        if start < stop:
            bars.append((start, stop, interval))
    return bars


def _draw(bar: Bar, origin: float, detailed: bool) -> Markup:
    start, stop, interval = bar
    colour, name = _STATES.get(interval.state, ("unknown", interval.state))
    detail = interval.detail if detailed else ""
    when = f"from {_clock(interval.start - origin)} for {duration(interval.end - interval.start)}"
    label = (detail if interval.state in ("Run", "member", "ailing", "set aside") else "") or name
    return _tag(
        "span",
        _tag("i", label) if stop - start >= _PARTS / 16 else "",
        kind=f"bar {colour}",
        style=_place(start, stop),
        title=", ".join(filter(None, (name, when, detail))),
    )


def _node_lane(nodes: list[NodeSummary], bars: list[Bar], origin: float) -> Markup:
    drawn = [_draw(bar, origin, detailed=len(nodes) == 1) for bar in bars]
    if len(nodes) > 1:
        names = hostlist.compress([node.node for node in nodes])
        return _lane(f"{len(nodes):,} nodes: {names}", drawn)
    (node,) = nodes
    return _lane(node.node, drawn, about=", ".join(filter(None, (node.node, node.host, "/".join(node.path)))))


def _lane(name: str, children: Iterable[Markup], kind: str = "", about: str = "") -> Markup:
    label = _tag("div", name, kind="name", title=about or name)
    return _tag("div", label, _tag("div", *children, kind="track"), kind=f"lane {kind}".strip())


def _marks(run: RunSummary, span: float, anchor: str) -> Iterator[Markup]:
    """A mark for each recovery. Where several are too close to tell apart, one mark's height shows how many."""
    by_part = defaultdict(list)
    for recovery in run.recoveries:
        by_part[min(int((recovery.start - run.start) / span * _PARTS), _PARTS - 1)].append(recovery)
    most = max(map(len, by_part.values()))
    for start, (first, *others) in sorted(by_part.items()):
        stop = min(start + max(round((first.seconds or 0) / span * _PARTS), 1), _PARTS)
        is_planned = all(recovery.cause.fault == "move" for recovery in (first, *others))
        yield _tag(
            "a",
            kind="bar plan" if is_planned else "bar lost",
            style=f"{_place(start, stop)};height:{max(100 * (1 + len(others)) // most, 15)}%",
            href=f"#{anchor}-{first.epoch}",
            title=f"into RRP epoch {first.epoch}, after {first.cause}"
            + (f"; and {len(others)} more" if others else ""),
        )


def _axis(span: float) -> Iterator[Markup]:
    step = next((tick for tick in _TICKS if span / tick <= 6), 86400 * (span // (6 * 86400) + 1))
    size, unit = next(each for each in ((86400, "d"), (3600, "h"), (60, "min"), (1, "s")) if each[0] <= max(step, 1))
    for count in range(int(0.92 * span / step) + 1):
        yield _tag("span", f"{count * step / size:g} {unit}", style=f"left:{100 * count * step / span:.2f}%")


def _state_legend(name: str, intervals: Iterable[Interval]) -> Markup:
    present = {interval.state for interval in intervals}
    return _legend(name, [look for state, look in _STATES.items() if state in present])


def _legend(name: str, looks: Iterable[tuple[str, str]]) -> Markup:
    keys = (_tag("span", _tag("span", kind=f"key {colour}"), meaning) for colour, meaning in looks)
    return _tag("p", _tag("b", name), *keys, kind="legend")


def _place(start: int, stop: int) -> str:
    return f"left:{100 * start / _PARTS:g}%;width:{100 * (stop - start) / _PARTS:g}%"
