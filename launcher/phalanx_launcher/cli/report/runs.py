"""What the logs say of each run. It is what `phalanx report --json` prints."""

from msgspec import Struct

from phalanx_launcher.observe.events import EndReason


class Interval(Struct, frozen=True):
    """Of the job in one phase, or of a node in one role."""

    start: float
    end: float
    state: str
    detail: str = ""


class NodeSummary(Struct, frozen=True):
    node: str
    host: str | None  # None if its own log is missing
    path: tuple[str, ...]
    roles: tuple[Interval, ...]


class RecoverySummary(Struct, frozen=True):
    """The way into one epoch, as its slowest member timed it."""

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
    time: float
    node: str
    kind: str
    text: str


class EffectiveSummary(Struct, frozen=True):
    share: float | None
    kept: float | None
    ran: float | None
    elapsed: float


class RunSummary(Struct, frozen=True):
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
