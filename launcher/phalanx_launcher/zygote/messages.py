"""What an agent, its zygote and a warm worker say to each other, one JSON line at a time."""

import json
from typing import Any

import msgspec
from msgspec import Struct

MAX_MESSAGE = 500  # characters of a worker's error that go into the job's record
MAX_TRACE = 4000  # and of its traceback


class ZygoteConfig(Struct, frozen=True):
    """How a zygote is to start: the first thing that it is told."""

    warm: bool
    fence: bool
    omp_threads: str | None
    prologue: dict[str, str]  # the variables that the script sets before its imports


class WorkerLaunch(Struct):
    command: list[str]
    env: dict[str, str]  # on top of the zygote's own
    stdout: str  # a file, or "" for the agent's own stream
    stderr: str
    handled: list[int]  # the signals that the agent handles
    cpus: list[int]  # none for any
    watched: bool = False  # for hangs, even if it makes no State


class Spawn(Struct, tag=True):
    epoch: int
    workers: list[WorkerLaunch]  # by local rank


class Signal(Struct, tag=True):
    number: int


class Forward(Struct, tag=True):
    """Send a signal that is not meant to stop anything, to the workers that have a handler for it."""

    number: int


class Sweep(Struct, tag=True):
    """Kill the workers and all that they have started. Answered by `Swept`."""


class Preload(Struct, tag=True):
    """Preload what can be of a lesson, which trial_import.py describes. Answered by `Preloaded`."""

    import_trace: list[str]


class Ready(Struct, tag=True):
    pass


class Spawned(Struct, tag=True):
    pids: list[int]
    cold_because: str | None


class Exited(Struct, tag=True):
    local_rank: int
    code: int  # negative for a signal
    at: float


class Swept(Struct, tag=True):
    pass


class Refusal(Struct):
    module: str  # the first of its package that is not preloaded
    why: str
    in_part: bool = False  # other modules of the package are preloaded


class Preloaded(Struct, tag=True):
    length: int  # of the lesson
    modules: list[str]
    refused: dict[str, Refusal]  # by package


class ImportsSeen(Struct, tag=True):
    """More of a lesson."""

    entries: list[str]


class Mismatch(Struct, tag=True):
    """A warm worker came to its first preloaded import in another state than the zygote had been in."""

    reason: str
    started_again: bool


class Raised(Struct, tag=True):
    """A warm worker's script has failed."""

    at: float
    code: int
    message: str
    trace: str


Note = ImportsSeen | Mismatch | Raised


class Noted(Struct, tag=True):
    local_rank: int
    notes: list[Note]


class Handback(Struct):
    """From the monitor to its zygote, when an import has ended: what has changed meanwhile."""

    workers: list[tuple[int, int]]  # the pid and local rank of each whose end has not been reported
    positions: list[int]  # up to which each notebook has been read
    pending: str  # the start of a command
    due: Spawn | None
    cold_because: str | None
    swept: bool


Command = Spawn | Signal | Forward | Sweep | Preload
Event = Ready | Spawned | Exited | Swept | Preloaded | Noted

# Bound now, since a worker's script may replace what is in `json`. It alone carries text that is not valid UTF-8.
_dumps = json.JSONEncoder().encode


def encode(message: Struct) -> bytes:
    return _dumps(msgspec.to_builtins(message)).encode() + b"\n"


def decode(line: bytes, kind: Any) -> Any:
    return msgspec.convert(json.loads(line), kind)
