"""A worker's side of `phalanx drill`: it logs a digest of each step, and waits at each commit for the drill's order.

Between commits it notes the files that the worker writes, and its forward and backward passes. A worker that stays has
a new hook in each epoch. The drill imports this module too, so it imports no torch.
"""

import atexit
import contextlib
import functools
import importlib
import os
import socket
import struct
import sys
import threading
import time
from collections.abc import Callable, Iterator
from enum import StrEnum
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import psutil
from msgspec import Struct

from phalanx_train.errors import StaleEpochError
from phalanx_train.ipc.link import EPOCH_VARIABLE, socket_address
from phalanx_train.worker import resets

DRILL_VARIABLE = "PHALANX_DRILL"
GENERATORS = "__random__/"  # begins the paths of the global generators, which a script need not use, or seed
WRITTEN = ".written"  # the suffix of the list, beside a trail, of the paths that the worker has written

Digests = dict[str, int | str]  # by path: a checksum, or a short value as it is written

_LENGTH = struct.Struct("<Q")


class Opened(Struct, tag=True):
    """A worker has made its `State`. The drill answers with the path of its trail: the file for its digests."""

    epoch: int
    rank: int
    step: int


class Committed(Struct, tag=True):
    """A worker has committed a step. The drill answers with a `DrillOrder` when the worker may go on."""

    step: int
    at: float  # on the machine's monotonic clock
    ends_pass: bool  # the step's batch was the last of its pass
    accumulating: bool  # gradients are pending
    backwards: int  # the backward passes since the commit before


class Reached(Struct, tag=True):
    """The worker stands at the `Stop` that it was given, and is to be killed there."""


class Place(StrEnum):
    """Where a leak is: in which kind of thing that a recovery does not put back."""

    OBJECT = "object"  # of another library
    ITEM = "item"  # far into a container
    NAME = "name"  # that the function has added to a module
    GLOBAL = "global"  # of a library


class Leak(Struct, frozen=True):
    """What a call of a `recoverable` function finds otherwise than the first call did."""

    variable: str
    place: Place
    is_likely: bool  # to matter. A library's private cache is not


class Leaked(Struct, tag=True):
    """A survivor is about to call its function again. It comes on a connection of its own, and has no answer."""

    rank: int
    leaks: list[Leak]


class Stop(StrEnum):
    """A place between two commits at which the drill can kill a worker."""

    FIRST_WORK = "first work"  # before the first forward pass or written file, as of an evaluation or a save
    SECOND_BACKWARD = "second backward"


class DrillOrder(Struct):
    """The drill's answer to a commit: whether to take a snapshot, and where to stop before the next commit."""

    snapshot: bool = False
    stop: Stop | None = None
    is_over: bool = False  # the epoch has ended while the worker was paused


class Footprint(NamedTuple):
    """One record of a trail: the digests of a rank's state at a step."""

    step: int | None  # None as the worker exits
    digests: Digests


class DrillHook:
    """A worker's connection to the drill. It writes the trail, and the list of files that the script writes."""

    def __init__(self, step: int, digest: Callable[[], Digests]) -> None:
        self.digest = digest
        self._pid = os.getpid()
        self._paths: list[str] = []
        self._socket = _connect()
        self._answers = self._socket.makefile("rb")
        answer = self._ask(Opened(int(os.environ[EPOCH_VARIABLE]), int(os.environ["RANK"]), step))
        trail = Path(os.fsdecode(bytes.fromhex(answer.decode())))
        self._trail = trail.open("ab", buffering=0)
        self._written = trail.with_suffix(WRITTEN).open("ab", buffering=0)
        self._backwards = 0
        self._stop: Stop | None = None
        self._remove_forward_hook: Callable[[], None] = lambda: None
        _watch_process()
        for file in psutil.Process().open_files():
            if file.mode != "r" and file.fd > 2:
                self.on_write(file.path)
        _attached.append(self)

    def close(self) -> None:
        """End the hook with its epoch."""
        self._remove_forward_hook()
        for each in (self._answers, self._socket, self._trail, self._written):
            each.close()

    def commit(self, step: int, *, ends_pass: bool, accumulating: bool) -> bool:
        """Record the step's digests, wait for the drill, and return whether a snapshot is due.

        All ranks get the same answer. Every step is digested, since none is known to be the last, and the first that
        differs says the most.
        """
        at, self._stop = time.monotonic(), None
        self._remove_forward_hook()
        self._record(step)
        order = self._wait(Committed(step, at, ends_pass, accumulating, self._backwards))
        self._backwards, self._stop = 0, order.stop
        if order.stop is Stop.FIRST_WORK:
            self._remove_forward_hook = _call_on_forward(lambda: self._arrive(Stop.FIRST_WORK))
        return order.snapshot

    def on_write(self, path: str) -> None:
        """Note a file that is written."""
        own = os.path.dirname(os.environ.get("TORCHELASTIC_ERROR_FILE", ""))
        if not (own and path.startswith(own + os.sep)) and not path.startswith(("/dev/null", "/proc/", "/sys/")):
            with contextlib.suppress(ValueError):  # another thread has just closed the hook
                self._written.write(os.fsencode(path) + b"\0")
            self._arrive(Stop.FIRST_WORK)

    def on_backward(self) -> None:
        """Note a backward pass."""
        self._backwards += 1
        if self._backwards == 2:
            self._arrive(Stop.SECOND_BACKWARD)

    def _arrive(self, stop: Stop) -> None:
        if self._stop is stop and os.getpid() == self._pid and threading.current_thread() is threading.main_thread():
            self._stop = None
            self._wait(Reached())

    def on_exit(self) -> None:
        """Record the state at exit, as the script may have changed its weights since its last commit.

        That may fail, since it may have taken apart what `state_dict` needs.
        """
        if os.getpid() == self._pid and not hasattr(sys, "last_value"):  # or else it is dying of an exception
            with contextlib.suppress(Exception):
                self._record(None)

    def _record(self, step: int | None) -> None:
        digests = self.digest()
        before, self._paths = self._paths, list(digests)
        record = msgspec.msgpack.encode((step, None if self._paths == before else self._paths, [*digests.values()]))
        with open(self._trail.fileno(), "ab", closefd=False) as trail:
            trail.write(_LENGTH.pack(len(record)) + record)

    def _wait(self, message: Committed | Reached) -> DrillOrder:
        answer = self._ask(message)
        order = msgspec.json.decode(answer, type=DrillOrder) if answer else DrillOrder()
        if order.is_over:
            raise StaleEpochError("the epoch has ended while the drill had paused this worker")
        return order

    def _ask(self, message: Opened | Committed | Reached) -> bytes:
        self._socket.sendall(msgspec.json.encode(message) + b"\n")
        return self._answers.readline()


_attached: list[DrillHook] = []


def attach(step: int, digest: Callable[[], Digests]) -> DrillHook:
    """This epoch's hook. A later `State`, as of a second `train()`, takes over the first one's."""
    hook = _attached[0] if _attached else DrillHook(step, digest)
    hook.digest = digest
    return hook


@resets.register
def _detach() -> None:
    while _attached:
        _attached.pop().close()


def tell_leaks(leaks: list[Leak]) -> None:
    """Tell the drill at once, since a leak may keep the function from coming to its `State`."""
    with _connect() as connection:
        connection.sendall(msgspec.json.encode(Leaked(int(os.environ["RANK"]), leaks)) + b"\n")


def read_trail(path: Path) -> Iterator[Footprint]:
    """The records of a trail, but for half of one that a killed worker may have left at the end."""
    paths: list[str] = []
    with path.open("rb") as trail:
        size = path.stat().st_size
        while len(header := trail.read(_LENGTH.size)) == _LENGTH.size:
            if (length := _LENGTH.unpack(header)[0]) > size - trail.tell():
                return
            step, new_paths, values = msgspec.msgpack.decode(trail.read(length))
            paths = paths if new_paths is None else new_paths
            yield Footprint(step, dict(zip(paths, values, strict=True)))


def _connect() -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    connection.settimeout(None)  # whatever default the script has set
    connection.connect(socket_address(os.environ[DRILL_VARIABLE]))
    return connection


@functools.cache
def _watch_process() -> None:
    """Pass the process's writes, backward passes and exit to the hook of the moment. This cannot be undone."""

    def tell(method: Callable[..., None], *arguments: str) -> None:
        for hook in _attached:
            method(hook, *arguments)

    _call_on_writes(functools.partial(tell, DrillHook.on_write))
    _call_on_backward(functools.partial(tell, DrillHook.on_backward))
    atexit.register(tell, DrillHook.on_exit)


def _call_on_writes(tell: Callable[[str], None]) -> None:
    """Call `tell` with the absolute path of each file that is about to be written."""
    from phalanx_train.compat import hooks

    def note(path: object) -> None:
        if isinstance(path, str | bytes | os.PathLike):
            with contextlib.suppress(FileNotFoundError):  # the working directory is gone
                tell(os.path.abspath(os.fsdecode(path)))

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR):
            note(arguments[0])
        elif event in ("os.rename", "os.link"):
            note(arguments[1])

    def noting(write: Callable[..., Any], place: int) -> Callable[..., Any]:
        @functools.wraps(write)
        def noted(*args: Any, **kwargs: Any) -> Any:
            note(args[place] if place < len(args) else kwargs.get("filename"))
            return write(*args, **kwargs)

        return noted

    # These two open their files in native code, which raises no audit event.
    hooks.wrap_zipfile_writer(lambda write: noting(write, 0))
    with contextlib.suppress(ImportError):
        importlib.import_module("safetensors")
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == "safetensors" and (write := vars(module).get("serialize_file")):
            vars(module)["serialize_file"] = noting(write, 1)
    sys.addaudithook(audit)


def _call_on_backward(tell: Callable[[], None]) -> None:
    """Call `tell` before each backward pass, but for those within another, as of activation checkpointing."""
    import torch

    backward, depth = torch.autograd.backward, 0

    @functools.wraps(backward)
    def counted(*args: Any, **kwargs: Any) -> None:
        nonlocal depth
        if not depth:
            tell()
        depth += 1
        try:
            backward(*args, **kwargs)
        finally:
            depth -= 1

    torch.autograd.backward = counted


def _call_on_forward(tell: Callable[[], None]) -> Callable[[], None]:
    """Call `tell` before each module's forward pass, until what this returns is called."""
    import torch

    def hook(*_: object) -> None:
        if not torch.compiler.is_compiling():
            tell()

    return torch.nn.modules.module.register_module_forward_pre_hook(hook).remove
