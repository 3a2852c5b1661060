"""A worker's side of `phalanx drill`: it logs a digest of each step, and waits at each commit for the drill's order.

Between commits it notes the files that the worker writes, and its forward and backward passes.
The drill imports this module too, so it imports no torch.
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

from phalanx_train.ipc.link import EPOCH_VARIABLE, socket_address

DRILL_VARIABLE = "PHALANX_DRILL"
GENERATORS = "__random__/"  # begins the paths of the global generators, which a script need not use, or seed
WRITTEN = ".written"  # the suffix of the list, beside a trail, of the paths that the worker has written

Digests = dict[str, int | str]  # by path: a checksum, or a short value as it is written

_APPEND = os.O_WRONLY | os.O_CREAT | os.O_APPEND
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


class Stop(StrEnum):
    """A place between two commits at which the drill can kill a worker."""

    FIRST_WORK = "first work"  # before the first forward pass or written file, as of an evaluation or a save
    SECOND_BACKWARD = "second backward"


class DrillOrder(Struct):
    """The drill's answer to a commit: whether to take a snapshot, and where to stop before the next commit."""

    snapshot: bool = False
    stop: Stop | None = None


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
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.settimeout(None)  # whatever default the script has set
        self._socket.connect(socket_address(os.environ[DRILL_VARIABLE]))
        self._answers = self._socket.makefile("rb")
        answer = self._ask(Opened(int(os.environ[EPOCH_VARIABLE]), int(os.environ["RANK"]), step))
        trail = Path(os.fsdecode(bytes.fromhex(answer.decode())))
        self._trail = os.open(trail, _APPEND, 0o666)
        self._written = os.open(trail.with_suffix(WRITTEN), _APPEND, 0o666)
        self._backwards = 0
        self._stop: Stop | None = None
        self._remove_forward_hook: Callable[[], None] = lambda: None
        _call_on_writes(self._on_write)
        _call_on_backward(self._on_backward)
        atexit.register(self._on_exit)

    def commit(self, step: int, *, ends_pass: bool, accumulating: bool) -> bool:
        """Record the step's digests, wait for the drill, and return whether a snapshot is due.

        All ranks get the same answer. Every step is digested, since none is known to be the last, and the first that
        differs says the most.
        """
        at, self._stop = time.monotonic(), None
        self._remove_forward_hook()
        self._record(step)
        answer = self._ask(Committed(step, at, ends_pass, accumulating, self._backwards))
        order = msgspec.json.decode(answer, type=DrillOrder) if answer else DrillOrder()
        self._backwards, self._stop = 0, order.stop
        if order.stop is Stop.FIRST_WORK:
            self._remove_forward_hook = _call_on_forward(lambda: self._arrive(Stop.FIRST_WORK))
        return order.snapshot

    def _on_write(self, path: str) -> None:
        own = os.path.dirname(os.environ.get("TORCHELASTIC_ERROR_FILE", ""))
        if not (own and path.startswith(own + os.sep)) and not path.startswith(("/dev/null", "/proc/", "/sys/")):
            os.write(self._written, os.fsencode(path) + b"\0")
            self._arrive(Stop.FIRST_WORK)

    def _on_backward(self) -> None:
        self._backwards += 1
        if self._backwards == 2:
            self._arrive(Stop.SECOND_BACKWARD)

    def _arrive(self, stop: Stop) -> None:
        if self._stop is stop and os.getpid() == self._pid and threading.current_thread() is threading.main_thread():
            self._stop = None
            self._ask(Reached())

    def _on_exit(self) -> None:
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
        with open(self._trail, "ab", closefd=False) as trail:
            trail.write(_LENGTH.pack(len(record)) + record)

    def _ask(self, message: Opened | Committed | Reached) -> bytes:
        self._socket.sendall(msgspec.json.encode(message) + b"\n")
        return self._answers.readline()


_attached: list[DrillHook] = []


def attach(step: int, digest: Callable[[], Digests]) -> DrillHook:
    """This process's hook. A later `State`, as of a second `train()`, takes over the first one's."""
    if not _attached:
        _attached.append(DrillHook(step, digest))
    _attached[0].digest = digest
    return _attached[0]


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


def _call_on_writes(tell: Callable[[str], None]) -> None:
    """Call `tell` with the absolute path of each file that is about to be written, or that is open for that now."""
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
    for file in psutil.Process().open_files():
        if file.mode != "r" and file.fd > 2:
            note(file.path)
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
