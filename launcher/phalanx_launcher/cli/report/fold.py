"""Folds events into a summary of each run, as `phalanx report --json` prints it.

Neither the events' order nor their repetition makes a difference.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import accumulate, groupby, pairwise
from typing import TypeVar

from msgspec import Struct

from phalanx_launcher.cli.report.workers import WorkerGroup, Workers
from phalanx_launcher.observe import events
from phalanx_launcher.observe.events import AnyEvent, EndReason

K = TypeVar("K")
E = TypeVar("E", bound=events.LogEvent)

# A time, a priority, and the state that begins then with its detail. Of two at one time, the higher priority wins.
Transition = tuple[float, int, str, str]
_GONE = ""
_PHASES = ("stop", "plan", "start", "restore", "first step")
_LAG = 2.0  # seconds by which a live agent's log may be behind the others'


class Interval(Struct, frozen=True):
    """A stretch of time that the job spent in one phase, or a node in one role."""

    start: float
    end: float
    state: str
    detail: str = ""


class NodeSummary(Struct, frozen=True):
    """A node of a run, and its roles over time."""

    node: str
    host: str | None  # None if its own log is missing
    path: tuple[str, ...]
    roles: tuple[Interval, ...]


class RecoverySummary(Struct, frozen=True):
    """The recovery that led to one RRP epoch, as its slowest member timed it."""

    epoch: int
    start: float
    cause: EndReason
    complete: bool
    node: str | None = None  # that timed it; None if no log has its end
    seconds: float | None = None
    phases: dict[str, float] = {}
    step: int | None = None
    lost: int | None = None
    workers: tuple[WorkerGroup, ...] = ()  # of all members; none unless the script has a `recoverable` function
    world_size: int | None = None


class Note(Struct, frozen=True, order=True):
    """A warning, a move or a concern about a node."""

    time: float
    node: str
    kind: str
    text: str


class EffectiveSummary(Struct, frozen=True):
    """A run's effective training time. `share` is `kept` over `elapsed`; the other fields are seconds."""

    share: float | None
    kept: float | None
    ran: float | None
    elapsed: float


class RunSummary(Struct, frozen=True):
    """One launch of a job, from its first event to its last."""

    job: str
    launch: str
    start: float
    end: float
    verdict: str | None  # None if the logs end first
    reason: str
    exit_code: int | None
    epoch: int
    restarts: int
    sealed_step: int | None
    effective: EffectiveSummary | None
    phases: tuple[Interval, ...]
    nodes: tuple[NodeSummary, ...]
    recoveries: tuple[RecoverySummary, ...]
    notes: tuple[Note, ...]


def fold(found: Iterable[AnyEvent]) -> list[RunSummary]:
    """A summary of each run in these events, the newest first."""
    logs: defaultdict[tuple[str, str], _Logs] = defaultdict(_Logs)
    early: list[AnyEvent] = []  # from before their agents joined
    for event in found:
        if event.launch:
            logs[event.job, event.launch].add(event)
        else:
            early.append(event)
    by_agent = {agent: each for each in logs.values() for agent in each.last}
    for event in early:
        if event.agent in by_agent:
            by_agent[event.agent].add(event)
    runs = (each.run(*name) for name, each in logs.items())
    return sorted(runs, key=lambda run: (run.start, run.launch), reverse=True)


class _Logs:
    """The events of one run. An event about the job, which every agent logs, is kept from the first to log it."""

    def __init__(self) -> None:
        self.last: dict[str, tuple[float, str]] = {}  # by agent: the time of its last event, and its node
        self._start = float("inf")
        self._last_revision: dict[str, int] = {}  # by agent that has logged a phase: the last revision
        self._exited: set[str] = set()
        self._starts: dict[str, events.StartEvent] = {}
        self._phases: dict[int, events.PhaseEvent] = {}
        self._epochs: dict[int, events.EpochEvent] = {}
        self._members: dict[int, tuple[str, ...]] = {}
        self._timings: dict[int, events.RecoveryEvent] = {}
        self._workers: defaultdict[int, Workers] = defaultdict(Workers)
        self._transitions: defaultdict[str, set[Transition]] = defaultdict(set)
        self._notes: set[Note] = set()
        self._verdict: events.VerdictEvent | None = None
        self._seal = -1, 0
        self._effective: events.EffectiveEvent | None = None

    def add(self, event: AnyEvent) -> None:
        self.last[event.agent] = max(self.last.get(event.agent, (0.0, "")), (event.time, event.node))
        self._start = min(self._start, event.time)
        match event:
            case events.StartEvent():
                _keep_first(self._starts, event.node, event)
            case events.PhaseEvent():
                _keep_first(self._phases, event.revision, event)
                self._last_revision[event.agent] = max(self._last_revision.get(event.agent, 0), event.revision)
            case events.EpochEvent():
                _keep_first(self._epochs, event.epoch, event)
                if event.members:
                    self._members[event.epoch] = event.members
            case events.RoleEvent():
                self._transitions[event.node].add((event.time, event.epoch, *_role(event)))
            case events.RecoveryEvent():
                candidates = (event, self._timings.get(event.epoch, event))
                self._timings[event.epoch] = max(candidates, key=lambda one: (one.complete, one.seconds, one.node))
                self._workers[event.epoch].add(event.workers)
            case events.SealEvent():
                self._seal = max(self._seal, (event.epoch, event.step))
            case events.EffectiveEvent() if event.elapsed:
                self._effective = max(event, self._effective or event, key=lambda one: (one.time, one.elapsed))
            case events.VerdictEvent():
                self._verdict = event
            case events.ExitEvent():
                self._exited.add(event.agent)
                self._transitions[event.node].add((event.time, 2**63, _GONE, ""))
            case events.MessageEvent():
                self._notes.add(Note(event.time, event.node, event.level, event.message))
            case events.MoveEvent():
                step = "" if event.step is None else f", after step {event.step}"
                self._notes.add(Note(event.time, event.about, "move", event.detail + step))
            case events.ConcernEvent():
                self._notes.add(Note(event.time, event.about, event.standing, event.detail))
            case events.ClearedEvent():
                self._notes.add(Note(event.time, event.about, "cleared", f"no longer {event.standing}"))

    def run(self, job: str, launch: str) -> RunSummary:
        end, verdict, spent = max(self.last.values())[0], self._verdict, self._effective
        phases = [self._phases[revision] for revision in sorted(self._phases)]
        times = accumulate((phase.time for phase in phases), max)  # clocks differ, and revisions do not
        transitions = ((time, 0, phase.phase, _phase_detail(phase)) for time, phase in zip(times, phases, strict=True))
        share = spent.kept / spent.elapsed if spent and spent.kept is not None else None
        return RunSummary(
            job=job,
            launch=launch,
            start=self._start,
            end=end,
            verdict=verdict.phase if verdict else None,
            reason=verdict.reason if verdict else "",
            exit_code=verdict.exit_code if verdict else None,
            epoch=max((*self._epochs, *(phase.epoch for phase in phases)), default=0),
            restarts=max((one.restarts for one in (verdict, *self._epochs.values()) if one), default=0),
            sealed_step=self._seal[1] if self._seal[0] >= 0 else None,
            effective=EffectiveSummary(share, spent.kept, spent.ran, spent.elapsed) if spent else None,
            phases=_intervals(transitions, end),
            nodes=tuple(self._nodes(phases, end)),
            recoveries=tuple(self._recoveries(phases)),
            notes=tuple(_without_repeats(self._notes)),
        )

    def _recoveries(self, phases: list[events.PhaseEvent]) -> Iterator[RecoverySummary]:
        detected = _detections(phases)
        for epoch in sorted({*self._epochs, *self._timings}):
            timing, commit = self._timings.get(epoch), self._epochs.get(epoch)
            if timing and timing.cause:
                start = max(timing.time - timing.seconds, self._start)
                yield RecoverySummary(
                    epoch,
                    start,
                    timing.cause,
                    timing.complete,
                    node=timing.node,
                    seconds=timing.seconds,
                    phases=_in_order(timing.phases),
                    step=timing.step,
                    lost=timing.lost,
                    workers=self._workers[epoch].groups(),
                    world_size=commit.world_size if commit else None,
                )
            elif commit and commit.cause:
                yield RecoverySummary(epoch, detected.get(epoch - 1, commit.time), commit.cause, complete=False)

    def _nodes(self, phases: list[events.PhaseEvent], end: float) -> Iterator[NodeSummary]:
        transitions = defaultdict(list, {node: list(own) for node, own in self._transitions.items()})
        for node, transition in (*self._unlogged_members(), *self._losses(phases), *self._ended_logs(phases, end)):
            transitions[node].append(transition)
        places: dict[str, int] = {}
        for epoch in sorted(self._members):
            for node in self._members[epoch]:
                places.setdefault(node, len(places))
        for node in sorted(transitions, key=lambda node: (places.get(node, len(places)), node)):
            start = self._starts.get(node)
            roles = _intervals(_without_unknown_after_lost(sorted(transitions[node])), end)
            yield NodeSummary(node, start.host if start else None, start.path if start else (), roles)

    def _unlogged_members(self) -> Iterator[tuple[str, Transition]]:
        """The roles of members whose own logs are missing, from the other nodes' lists of members."""
        before: set[str] = set()
        for epoch in sorted(self._members):
            now, time = set(self._members[epoch]) - self._transitions.keys(), self._epochs[epoch].time
            yield from ((node, (time, epoch, "member", "")) for node in now)
            yield from ((node, (time, epoch, "unknown", "")) for node in before - now)
            before = now

    def _losses(self, phases: list[events.PhaseEvent]) -> Iterator[tuple[str, Transition]]:
        """When each node was lost, from the other nodes' logs, since a node that dies logs nothing."""
        detected = _detections(phases)
        told: list[events.PhaseEvent | events.EpochEvent] = [*phases, *self._epochs.values()]
        for event in told:
            if (why := event.cause) and why.fault == "loss":
                yield why.node, (detected.get(why.epoch, event.time), why.epoch, "lost", why.detail)

    def _ended_logs(self, phases: list[events.PhaseEvent], end: float) -> Iterator[tuple[str, Transition]]:
        """Where a node's log stops while the others go on. A spare's death ends no epoch, so nothing else shows it."""
        newest = {node: agent for agent, (_, node) in sorted(self.last.items(), key=lambda item: item[1])}
        for node, agent in newest.items():
            if agent not in self._exited and agent in self._last_revision:
                missed = next((phase for phase in phases if phase.revision > self._last_revision[agent]), None)
                if missed and (self._verdict or missed.time + _LAG < end):
                    yield node, (max(missed.time, self.last[agent][0]), 2**63, "unknown", "its log ends")


def _keep_first(kept: dict[K, E], key: K, event: E) -> None:
    if key not in kept or (event.time, event.agent) < (kept[key].time, kept[key].agent):
        kept[key] = event


def _role(event: events.RoleEvent) -> tuple[str, str]:
    if event.ranks is None:
        return ("set aside", event.standing) if event.standing else (event.role, "")
    first, last = event.ranks
    ranks = f"rank {first}" if first == last else f"ranks {first}-{last}"
    return ("ailing", f"{ranks}, {event.standing}") if event.standing else (event.role, ranks)


def _in_order(phases: dict[str, float]) -> dict[str, float]:
    """A recovery's phases in the order in which they happen, since a tool such as jq may have sorted the keys."""
    return {phase: phases[phase] for phase in _PHASES if phase in phases} | phases


def _phase_detail(event: events.PhaseEvent) -> str:
    return f"RRP epoch {event.epoch}" + (f": {event.reason}" if event.reason else "")


def _detections(phases: list[events.PhaseEvent]) -> dict[int, float]:
    """When each epoch was first seen to be over."""
    return {phase.epoch: phase.time for phase in reversed(phases) if phase.cause}


def _without_unknown_after_lost(transitions: list[Transition]) -> Iterator[Transition]:
    """Drop a change from "lost" to "unknown": a lost node's log is expected to end."""
    state = ""
    for transition in transitions:
        if (state, transition[2]) != ("lost", "unknown"):
            state = transition[2]
            yield transition


def _intervals(transitions: Iterable[Transition], end: float) -> tuple[Interval, ...]:
    changes = [(next(alike)[0], state) for state, alike in groupby(transitions, key=lambda transition: transition[2:])]
    spans = pairwise([*changes, (end, (_GONE, ""))])
    return tuple(Interval(start, stop, *state) for (start, state), (stop, _) in spans if state[0] != _GONE)


def _without_repeats(notes: set[Note]) -> Iterator[Note]:
    """The notes in order, without repeats: every agent logs a move or a concern, each at a slightly different time."""
    last_logged: dict[tuple[str, str, str], float] = {}
    for note in sorted(notes):
        key = note.node, note.kind, note.text
        if note.time > last_logged.get(key, 0) + _LAG:
            yield note
        last_logged[key] = note.time
