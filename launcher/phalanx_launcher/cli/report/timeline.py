"""The chart of a run: a lane for the job's phases, one for its recoveries, and one for each kind of node."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from phalanx_launcher.cli.report.markup import Markup, tag
from phalanx_launcher.cli.report.runs import Interval, NodeSummary, RunSummary
from phalanx_launcher.util.text import duration, some
from phalanx_train.topology import hostlist

_GRAIN = 400  # the parts of a lane; nothing is drawn finer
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


def clock(seconds: float) -> str:
    """Time since the run began."""
    minutes, rest = divmod(int(max(seconds, 0)), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}"


def timeline(run: RunSummary, anchor: str) -> Markup:
    span = max(run.end - run.start, 0.1)
    alike: defaultdict[object, list[tuple[NodeSummary, list[Bar]]]] = defaultdict(list)
    for node in run.nodes:
        bars = _bars(node.roles, run.start, span, least=1)
        history = tuple((start, stop, stretch.state) for start, stop, stretch in bars)
        alike[history if len(run.nodes) > _OWN_LANES else node.node].append((node, bars))
    groups = list(alike.values())
    if len(run.nodes) > _OWN_LANES:  # the uneventful first, and then in the order of their first changes
        groups.sort(key=lambda group: [start for start, _, _ in group[0][1][1:]])
    lanes = [_node_lane([node for node, _ in group], group[0][1], run.start) for group in groups]
    more = tag("details", tag("summary", f"{some(len(lanes) - _OPEN_LANES, 'more lane')}"), *lanes[_OPEN_LANES:])
    # True to scale: with many recoveries, a part for each would leave none for training.
    phases = [_draw(bar, run.start, detailed=True) for bar in _bars(run.phases, run.start, span, least=0)]
    return tag(
        "div",
        _lane("", _axis(span), "axis"),
        _lane("job", phases),
        _lane("recoveries", _marks(run, span, anchor), "marks") if run.recoveries else "",
        *lanes[:_OPEN_LANES],
        more if len(lanes) > _OPEN_LANES else "",
        _legend("Job", run.phases),
        _legend("Nodes", (stretch for node in run.nodes for stretch in node.roles)),
        kind="timeline",
    )


def _bars(stretches: Sequence[Interval], origin: float, span: float, least: int) -> list[Bar]:
    """Each stretch takes at least `least` parts, so that a short one can be seen; but none from a weightier one."""
    bars: list[Bar] = []
    for stretch in stretches:
        start = min(round((stretch.start - origin) / span * _GRAIN), _GRAIN - least)
        stop = max(round((stretch.end - origin) / span * _GRAIN), start + least)
        if bars and start < bars[-1][1]:
            last_start, last_stop, last = bars.pop()
            if _WEIGHT.get(stretch.state, 0) > _WEIGHT.get(last.state, 0):
                bars += [(last_start, start, last)] * (last_start < start)
            else:
                bars.append((last_start, last_stop, last))
                start = last_stop
        if start < stop:
            bars.append((start, stop, stretch))
    return bars


def _draw(bar: Bar, origin: float, detailed: bool) -> Markup:
    start, stop, stretch = bar
    colour, name = _STATES.get(stretch.state, ("unknown", stretch.state))
    detail = stretch.detail * detailed
    when = f"from {clock(stretch.start - origin)} for {duration(stretch.end - stretch.start)}"
    label = (detail if stretch.state in ("Run", "member", "ailing", "set aside") else "") or name
    return tag(
        "span",
        tag("i", label) if stop - start >= _GRAIN / 16 else "",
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
    label = tag("div", name, kind="name", title=about or name)
    return tag("div", label, tag("div", *children, kind="track"), kind=f"lane {kind}".strip())


def _marks(run: RunSummary, span: float, anchor: str) -> Iterator[Markup]:
    """Where recoveries are too close to tell apart, a mark's height shows how many it stands for."""
    crowds = defaultdict(list)
    for recovery in run.recoveries:
        crowds[min(int((recovery.start - run.start) / span * _GRAIN), _GRAIN - 1)].append(recovery)
    most = max(map(len, crowds.values()))
    for start, (first, *others) in sorted(crowds.items()):
        stop = min(start + max(round((first.seconds or 0) / span * _GRAIN), 1), _GRAIN)
        is_planned = all(recovery.cause.fault == "move" for recovery in (first, *others))
        yield tag(
            "a",
            kind="bar plan" if is_planned else "bar lost",
            style=f"{_place(start, stop)};height:{max(100 * (1 + len(others)) // most, 15)}%",
            href=f"#{anchor}-{first.epoch}",
            title=f"into RRP epoch {first.epoch}, after {first.cause}" + f"; and {len(others)} more" * bool(others),
        )


def _axis(span: float) -> Iterator[Markup]:
    step = next((tick for tick in _TICKS if span / tick <= 6), 86400 * (span // (6 * 86400) + 1))
    size, unit = next(each for each in ((86400, "d"), (3600, "h"), (60, "min"), (1, "s")) if each[0] <= max(step, 1))
    for count in range(int(0.92 * span / step) + 1):
        yield tag("span", f"{count * step / size:g} {unit}", style=f"left:{100 * count * step / span:.2f}%")


def _legend(name: str, stretches: Iterable[Interval]) -> Markup:
    present = {stretch.state for stretch in stretches}
    return legend(name, [look for state, look in _STATES.items() if state in present])


def legend(name: str, looks: Iterable[tuple[str, str]]) -> Markup:
    keys = (tag("span", tag("span", kind=f"key {colour}"), meaning) for colour, meaning in looks)
    return tag("p", tag("b", name), *keys, kind="legend")


def _place(start: int, stop: int) -> str:
    return f"left:{100 * start / _GRAIN:g}%;width:{100 * (stop - start) / _GRAIN:g}%"
