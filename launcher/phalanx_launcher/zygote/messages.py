"""The messages between an agent, its zygote and a warm worker, one JSON line each."""

import json
from typing import Any

import msgspec
from msgspec import Struct

MAX_MESSAGE = 500  # characters of a worker's error that go into the job's record
MAX_TRACE = 4000  # and of its traceback


class ZygoteConfig(Struct, frozen=True):
    """A zygote's settings, which are the first message that it receives."""

    warm: bool
    fence: bool
    omp_threads: str | None
    prologue: dict[str, str]  # the variables that the script sets before its imports


class WorkerLaunch(Struct):
    """How to start one worker."""

    command: list[str]
    env: dict[str, str]  # on top of the zygote's own
    stdout: str  # a file, or "" for the agent's own stream
    stderr: str
    handled: list[int]  # the signals that the agent handles
    cpus: list[int]  # none for any
    watched: bool = False  # for hangs, even if it makes no State


class Import(Struct, frozen=True, array_like=True, tag="import"):
    """Trace entry: the worker imported this module."""

    name: str


class ChangedVariable(Struct, frozen=True, array_like=True, tag="variable"):
    """Trace entry: from here on, this environment variable differed from the zygote's."""

    name: str


class ForeignPackage(Struct, frozen=True, array_like=True, tag="foreign"):
    """Trace entry: the worker found this package in a folder that is not on the zygote's `sys.path`."""

    name: str


TraceEntry = Import | ChangedVariable | ForeignPackage
"""An import trace is a list of these, in the order in which they happened in a warm worker."""


class Spawn(Struct, tag=True):
    """Command: start an epoch's workers. Answered by `Spawned`."""

    epoch: int
    workers: list[WorkerLaunch]  # by local rank
    adopted: list[int]  # by local rank: the pid of the survivor or standby that takes it, or 0 for a new process


class StandBy(Struct, tag=True):
    """Command: start a process that has no rank yet. Answered by `StandingBy`."""

    launch: WorkerLaunch


class Signal(Struct, tag=True):
    """Command: send a signal to each worker's process group."""

    number: int


class Forward(Struct, tag=True):
    """Command: send a signal that is not meant to stop anything, only to the workers that handle it."""

    number: int


class Sweep(Struct, tag=True):
    """Command: kill the workers and all that they have started. Answered by `Swept`."""

    keep: list[int]  # the pids of survivors and standbys, which are spared with all that they have started


class Preload(Struct, tag=True):
    """Command: import those modules of the trace that are safe to fork. Answered by `Preloaded`."""

    import_trace: list[TraceEntry]


class Ready(Struct, tag=True):
    """Event: the zygote has done its first imports, and takes commands."""


class Spawned(Struct, tag=True):
    """Event: the workers have been forked. `pids` is by local rank."""

    pids: list[int]
    cold_because: str | None


class StandingBy(Struct, tag=True):
    """Event: the standby has been forked."""

    pid: int  # 0 if the zygote is busy with an import


class Exited(Struct, tag=True):
    """Event: a worker's process has ended."""

    local_rank: int
    code: int  # negative for a signal
    at: float


class Swept(Struct, tag=True):
    """Event: the workers and all that they started are dead."""


class Refusal(Struct):
    """Why a package is not preloaded."""

    module: str  # the first of its package that is not preloaded
    why: str
    in_part: bool = False  # other modules of the package are preloaded


class Preloaded(Struct, tag=True):
    """Event: the modules of an import trace that are now preloaded, and the packages that are not."""

    length: int  # of the import trace
    modules: list[str]
    refused: dict[str, Refusal]  # by package


class ImportsSeen(Struct, tag=True):
    """Report: further entries of the import trace."""

    entries: list[TraceEntry]


class Mismatch(Struct, tag=True):
    """Report: at its first preloaded import, a worker's environment or `sys.path` differed from the zygote's."""

    reason: str
    started_again: bool


class Raised(Struct, tag=True):
    """Report: a worker's script has failed, though its process may not have ended yet."""

    at: float
    code: int
    message: str
    trace: str


Report = ImportsSeen | Mismatch | Raised


class Reported(Struct, tag=True):
    """Event: what a warm worker has reported since the last such event."""

    local_rank: int | None  # None for a standby
    reports: list[Report]


class MonitorState(Struct):
    """What the monitor (see monitor.py) returns to its zygote once the import has ended."""

    workers: list[tuple[int, int]]  # the pid and local rank of each whose end has not been reported
    positions: list[tuple[int, int]]  # for each pid, how far its reports have been read
    pending: str  # the start of a command
    deferred_spawn: Spawn | None
    cold_because: str | None
    swept: bool  # it has killed every worker, and kept none


Command = Spawn | StandBy | Signal | Forward | Sweep | Preload
Event = Ready | Spawned | StandingBy | Exited | Swept | Preloaded | Reported

# Bound now, since a worker's script may replace what is in `json`. Unlike msgspec, it carries lone surrogates.
_dumps = json.JSONEncoder().encode


def encode(message: Struct) -> bytes:
    """Return a message as one line of JSON."""
    return _dumps(msgspec.to_builtins(message)).encode() + b"\n"


def decode(line: bytes, kind: Any) -> Any:
    """Parse a line as `kind`, which is a struct or a union of structs."""
    return msgspec.convert(json.loads(line), kind)
