"""Folds events into runs. Neither their order nor their repetition makes a difference."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import accumulate, groupby, pairwise
from typing import TypeVar

from phalanx_launcher.cli.report.runs import EffectiveSummary, Interval, NodeSummary, Note, RecoverySummary, RunSummary
from phalanx_launcher.observe import events
from phalanx_launcher.observe.events import AnyEvent

K = TypeVar("K")
E = TypeVar("E", bound=events.LogEvent)

Turn = tuple[float, int, str, str]  # from this time on, a state with its detail; of two at once, the higher number wins
_GONE = ""
_PHASES = ("stop", "plan", "start", "restore", "first step")
_LAG = 2.0  # seconds by which a live agent's log may be behind the others'


def fold(found: Iterable[AnyEvent]) -> list[RunSummary]:
    """The newest first."""
    logs: defaultdict[tuple[str, str], _Logs] = defaultdict(_Logs)
    early: list[AnyEvent] = []  # from before their agents joined
    for event in found:
        if event.launch:
            logs[event.job, event.launch].add(event)
        else:
            early.append(event)
    homes = {agent: each for each in logs.values() for agent in each.last}
    for event in early:
        if event.agent in homes:
            homes[event.agent].add(event)
    runs = (each.run(*name) for name, each in logs.items())
    return sorted(runs, key=lambda run: (run.start, run.launch), reverse=True)


class _Logs:
    """Of one run. What every agent says of the job is kept once, from the first to say it."""

    def __init__(self) -> None:
        self.last: dict[str, tuple[float, str]] = {}  # by agent: when it last spoke, and its node
        self._start = float("inf")
        self._heard: dict[str, int] = {}  # by agent that has logged a phase: the last revision
        self._exited: set[str] = set()
        self._starts: dict[str, events.StartEvent] = {}
        self._phases: dict[int, events.PhaseEvent] = {}
        self._epochs: dict[int, events.EpochEvent] = {}
        self._members: dict[int, tuple[str, ...]] = {}
        self._timings: dict[int, events.RecoveryEvent] = {}
        self._turns: defaultdict[str, set[Turn]] = defaultdict(set)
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
                self._heard[event.agent] = max(self._heard.get(event.agent, 0), event.revision)
            case events.EpochEvent():
                _keep_first(self._epochs, event.epoch, event)
                if event.members:
                    self._members[event.epoch] = event.members
            case events.RoleEvent():
                self._turns[event.node].add((event.time, event.epoch, *_role(event)))
            case events.RecoveryEvent():
                rivals = (event, self._timings.get(event.epoch, event))
                self._timings[event.epoch] = max(rivals, key=lambda one: (one.complete, one.seconds, one.node))
            case events.SealEvent():
                self._seal = max(self._seal, (event.epoch, event.step))
            case events.EffectiveEvent() if event.elapsed:
                self._effective = max(event, self._effective or event, key=lambda one: (one.time, one.elapsed))
            case events.VerdictEvent():
                self._verdict = event
            case events.ExitEvent():
                self._exited.add(event.agent)
                self._turns[event.node].add((event.time, 2**63, _GONE, ""))
            case events.MessageEvent():
                self._notes.add(Note(event.time, event.node, event.level, event.message))
            case events.MoveEvent():
                step = f", after step {event.step}" * (event.step is not None)
                self._notes.add(Note(event.time, event.about, "move", event.detail + step))
            case events.ConcernEvent():
                self._notes.add(Note(event.time, event.about, event.standing, event.detail))
            case events.ClearedEvent():
                self._notes.add(Note(event.time, event.about, "cleared", f"no longer {event.standing}"))

    def run(self, job: str, launch: str) -> RunSummary:
        end, verdict, spent = max(self.last.values())[0], self._verdict, self._effective
        phases = [self._phases[revision] for revision in sorted(self._phases)]
        times = accumulate((phase.time for phase in phases), max)  # clocks differ, and revisions do not
        turns = ((time, 0, phase.phase, _phase_detail(phase)) for time, phase in zip(times, phases, strict=True))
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
            phases=_stretches(turns, end),
            nodes=tuple(self._nodes(phases, end)),
            recoveries=tuple(self._recoveries(phases)),
            notes=tuple(_once(self._notes)),
        )

    def _recoveries(self, phases: list[events.PhaseEvent]) -> Iterator[RecoverySummary]:
        detected = _detections(phases)
        for epoch in sorted({*self._epochs, *self._timings}):
            timing, commit = self._timings.get(epoch), self._epochs.get(epoch)
            if timing and timing.cause:
                measured = timing.node, timing.seconds, _in_order(timing.phases), timing.step, timing.lost
                start = max(timing.time - timing.seconds, self._start)
                yield RecoverySummary(epoch, start, timing.cause, timing.complete, *measured)
            elif commit and commit.cause:
                yield RecoverySummary(epoch, detected.get(epoch - 1, commit.time), commit.cause, complete=False)

    def _nodes(self, phases: list[events.PhaseEvent], end: float) -> Iterator[NodeSummary]:
        turns = defaultdict(list, {node: list(own) for node, own in self._turns.items()})
        for node, turn in (*self._hearsay(), *self._losses(phases), *self._silences(phases, end)):
            turns[node].append(turn)
        places: dict[str, int] = {}
        for epoch in sorted(self._members):
            for node in self._members[epoch]:
                places.setdefault(node, len(places))
        for node in sorted(turns, key=lambda node: (places.get(node, len(places)), node)):
            start = self._starts.get(node)
            roles = _stretches(_lost_but_once(sorted(turns[node])), end)
            yield NodeSummary(node, start.host if start else None, start.path if start else (), roles)

    def _hearsay(self) -> Iterator[tuple[str, Turn]]:
        """What others say of the members whose own logs are missing."""
        before: set[str] = set()
        for epoch in sorted(self._members):
            now, time = set(self._members[epoch]) - self._turns.keys(), self._epochs[epoch].time
            yield from ((node, (time, epoch, "member", "")) for node in now)
            yield from ((node, (time, epoch, "unknown", "")) for node in before - now)
            before = now

    def _losses(self, phases: list[events.PhaseEvent]) -> Iterator[tuple[str, Turn]]:
        """A node that dies cannot say so."""
        detected = _detections(phases)
        told: list[events.PhaseEvent | events.EpochEvent] = [*phases, *self._epochs.values()]
        for event in told:
            if (why := event.cause) and why.fault == "loss":
                yield why.node, (detected.get(why.epoch, event.time), why.epoch, "lost", why.detail)

    def _silences(self, phases: list[events.PhaseEvent], end: float) -> Iterator[tuple[str, Turn]]:
        """Nor does a spare's death end an epoch. Its log just stops, while the others' go on."""
        newest = {node: agent for agent, (_, node) in sorted(self.last.items(), key=lambda item: item[1])}
        for node, agent in newest.items():
            if agent not in self._exited and agent in self._heard:
                missed = next((phase for phase in phases if phase.revision > self._heard[agent]), None)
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
    """A tool that the log went through may have sorted them."""
    return {phase: phases[phase] for phase in _PHASES if phase in phases} | phases


def _phase_detail(event: events.PhaseEvent) -> str:
    return f"RRP epoch {event.epoch}" + f": {event.reason}" * bool(event.reason)


def _detections(phases: list[events.PhaseEvent]) -> dict[int, float]:
    """When each epoch was first seen to be over."""
    return {phase.epoch: phase.time for phase in reversed(phases) if phase.cause}


def _lost_but_once(turns: list[Turn]) -> Iterator[Turn]:
    """That a lost node's log ends is no news."""
    state = ""
    for turn in turns:
        if (state, turn[2]) != ("lost", "unknown"):
            state = turn[2]
            yield turn


def _stretches(turns: Iterable[Turn], end: float) -> tuple[Interval, ...]:
    changes = [(next(alike)[0], state) for state, alike in groupby(turns, key=lambda turn: turn[2:])]
    spans = pairwise([*changes, (end, (_GONE, ""))])
    return tuple(Interval(start, stop, *state) for (start, state), (stop, _) in spans if state[0] != _GONE)


def _once(notes: set[Note]) -> Iterator[Note]:
    """Every agent tells of a move or a bar, each at its own moment."""
    said: dict[tuple[str, str, str], float] = {}
    for note in sorted(notes):
        news = note.node, note.kind, note.text
        if note.time > said.get(news, 0) + _LAG:
            yield note
        said[news] = note.time
