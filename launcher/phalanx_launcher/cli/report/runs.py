"""The summary of each run in the logs, as `phalanx report --json` prints it."""

from msgspec import Struct

from phalanx_launcher.observe.events import EndReason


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
