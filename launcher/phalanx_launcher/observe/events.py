"""The lines of the event log. Agents write them, and `phalanx report` reads them."""

from typing import Annotated

from msgspec import Meta, Struct

FORMAT = 1

Time = Annotated[float, Meta(ge=0, le=1e11)]  # seconds: since 1970, or that something took
Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]


class LogEvent(Struct, frozen=True, kw_only=True, tag_field="event"):
    """The fields that every line has. Each subclass gives its own `tag`, which is its name in stored logs."""

    format: int = FORMAT
    time: Time = 0.0
    job: str = ""
    launch: str = ""  # tells one run of the job's id from the next; empty until the agent has joined
    node: str = ""
    agent: str = ""  # tells one start of the node's agent from the next


class EndReason(Struct, frozen=True):
    """Why an epoch ended."""

    fault: str
    epoch: Count
    node: str
    detail: str

    def __str__(self) -> str:
        return f"{self.node}: {self.detail}"


class WorkerStart(Struct, frozen=True):
    """Where a worker of a script with a `recoverable` function came from."""

    rank: Count
    origin: str  # survivor, standby or new
    why: str = ""  # the worker before it did not stay


class StartEvent(LogEvent, frozen=True, kw_only=True, tag="start"):
    """The agent has started."""

    host: str
    pid: int
    version: str
    workers: Count
    path: tuple[str, ...]


class PhaseEvent(LogEvent, frozen=True, kw_only=True, tag="phase"):
    """The job has entered a phase, or its reason for being there has changed."""

    phase: str
    epoch: Count
    revision: Count  # of the job's record: it orders the phases of all agents, whatever their clocks say
    reason: str = ""
    cause: EndReason | None = None


class EpochEvent(LogEvent, frozen=True, kw_only=True, tag="epoch"):
    """An epoch has been planned, with its members."""

    epoch: Count
    nodes: Count
    world_size: Count
    restarts: Count
    placed: str = ""
    cause: EndReason | None = None
    members: tuple[str, ...] | None = None  # in rank order; of a large gang, only a few agents list them


class RoleEvent(LogEvent, frozen=True, kw_only=True, tag="role"):
    """This node's role, ranks or standing have changed."""

    role: str  # waiting, member or spare
    epoch: Count
    ranks: tuple[Count, Count] | None = None  # the first and the last
    standing: str = ""


class MoveEvent(LogEvent, frozen=True, kw_only=True, tag="move"):
    """The job is to end its epoch after an agreed step, because of the node `about`."""

    about: str
    detail: str
    step: Count | None = None


class ConcernEvent(LogEvent, frozen=True, kw_only=True, tag="concern"):
    """The node `about` has a standing, such as suspect or drained, or its detail has changed."""

    about: str
    standing: str
    detail: str = ""
    barred: bool = False  # the job's record says so, and not the node's own agent


class ClearedEvent(LogEvent, frozen=True, kw_only=True, tag="cleared"):
    """The node `about` no longer has this standing."""

    about: str
    standing: str
    barred: bool = False


class RecoveryEvent(LogEvent, frozen=True, kw_only=True, tag="recovery"):
    """One recovery as this node timed it. It is not `complete` if the epoch ended first."""

    epoch: Count
    complete: bool
    seconds: Time
    phases: dict[str, Time]
    step: Count | None = None
    lost: Count | None = None
    cause: EndReason | None = None
    workers: tuple[WorkerStart, ...] = ()


class SealEvent(LogEvent, frozen=True, kw_only=True, tag="seal"):
    """The newest sealed checkpoint. Not every seal is logged."""

    epoch: Count
    step: Count


class EffectiveEvent(LogEvent, frozen=True, kw_only=True, tag="effective"):
    """The run's effective training time so far."""

    elapsed: Time
    kept: Time | None = None
    ran: Time | None = None


class MessageEvent(LogEvent, frozen=True, kw_only=True, tag="log"):
    """A warning or an error from the agent's log."""

    level: str
    message: str


class VerdictEvent(LogEvent, frozen=True, kw_only=True, tag="verdict"):
    """The job has ended."""

    phase: str
    epoch: Count
    exit_code: int
    restarts: Count
    reason: str = ""


class ExitEvent(LogEvent, frozen=True, kw_only=True, tag="exit"):
    """The agent is about to exit."""

    exit_code: int


AnyEvent = (
    StartEvent
    | PhaseEvent
    | EpochEvent
    | RoleEvent
    | MoveEvent
    | ConcernEvent
    | ClearedEvent
    | RecoveryEvent
    | SealEvent
    | EffectiveEvent
    | MessageEvent
    | VerdictEvent
    | ExitEvent
)
