"""Fault traces in the InfiniteHBD format: a JSON list of `fault_start` and `fault_end` events, timed in days."""

import json
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec

from phalanx_train.errors import UsageError
from phalanx_train.sim.ettr import DAY

MAX_BYTES = 64 << 20
MAX_VALUES = 5_000_000  # as told from the punctuation, before any is built
MAX_DAYS = 36_500  # which also catches a trace timed in Unix seconds


class Outage(NamedTuple):
    """A time for which a node is down, in seconds."""

    node: str
    start: float
    end: float


@dataclass(frozen=True)
class Trace:
    """The outages of a cluster's nodes over a period."""

    outages: list[Outage]  # those of one node do not overlap
    duration: float  # from time 0

    @property
    def nodes(self) -> list[str]:
        """The sorted names of the nodes that have an outage."""
        return sorted({outage.node for outage in self.outages})


class _Event(msgspec.Struct):
    node_id: str | int
    event_time: Annotated[float, msgspec.Meta(ge=0)]
    event_type: str


class _Edge(NamedTuple):
    """The start or the end of a fault. Sorted by these fields, a fault of no length starts before it ends."""

    day: float
    ends: bool
    node: str
    number: int


def read_trace(path: Path) -> Trace:
    """Read a trace file. Faults that overlap on a node are one outage; one that never ends lasts to the last event."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise ValueError(f"a trace may have {MAX_BYTES >> 20} MiB at most")
        if sum(map(content.count, (b",", b"[", b"{"))) > MAX_VALUES:
            raise ValueError(f"a trace may have {MAX_VALUES:,} commas and opening brackets at most")
        return _pair(sorted(_edge(number, event) for number, event in enumerate(_events(content), 1)))
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}") from None
    except ValueError as error:
        raise UsageError(f"{path}: {error}") from None


def _events(content: bytes) -> list[object]:
    try:
        events = json.loads(content)  # which, given bytes, reads a byte-order mark and UTF-16 too
    except json.JSONDecodeError as error:
        raise ValueError(f"line {error.lineno}: not JSON ({error.msg})") from None
    except UnicodeDecodeError as error:
        raise ValueError(f"byte {error.start} is not {error.encoding} text; save the file as UTF-8") from None
    except RecursionError:
        raise ValueError("the JSON is nested too deeply") from None
    if not isinstance(events, list) or not events:
        raise ValueError("expected a list of events, each with a node_id, an event_time and an event_type")
    return events


def _edge(number: int, given: object) -> _Edge:
    try:
        event = msgspec.convert(given, _Event, strict=False)
    except msgspec.ValidationError as error:
        raise ValueError(f"event {number}: {error}") from None
    node, kind = str(event.node_id).strip(), event.event_type.strip().lower()
    if not node:
        raise ValueError(f"event {number}: node_id is blank")
    if kind not in ("fault_start", "fault_end"):
        raise ValueError(f"event {number}: event_type is {kind[:40]!r}, and must be fault_start or fault_end")
    if event.event_time > MAX_DAYS:
        raise ValueError(f"event {number}: event_time is {event.event_time:g}, and must be in days, up to {MAX_DAYS:,}")
    return _Edge(event.event_time, kind == "fault_end", node, number)


def _pair(edges: list[_Edge]) -> Trace:
    faults: Counter[str] = Counter()
    down_since: dict[str, float] = {}
    outages = []
    for day, ends, node, number in edges:
        faults[node] += -1 if ends else 1
        if faults[node] < 0:
            raise ValueError(f"event {number}: a fault of {node[:60]!r} ends on day {day:g}, and none had started")
        if faults[node]:
            down_since.setdefault(node, day * DAY)
        else:
            outages.append(Outage(node, down_since.pop(node), day * DAY))
    if not (duration := edges[-1].day * DAY):
        raise ValueError("every event is at time 0")
    return Trace(outages + [Outage(node, start, duration) for node, start in down_since.items()], duration)
