"""A worker's side of `phalanx drill`: it leaves a trail of digests, and waits at each commit for the drill's word.

The drill reads this module too, so it imports no torch.
"""

import atexit
import contextlib
import os
import socket
import struct
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec import Struct

from phalanx_train.worker.link import EPOCH_VARIABLE, socket_address

DRILL_VARIABLE = "PHALANX_DRILL"
GENERATORS = "__random__/"  # begins the paths of the global generators, which a script need not use, or seed
SNAPSHOT = b"snapshot"

Digests = dict[str, int | str]  # by path: a checksum, or a short value as it is written

_LENGTH = struct.Struct("<Q")


class Opened(Struct, tag=True):
    """Answered with the path of the worker's trail."""

    epoch: int
    rank: int
    step: int


class Committed(Struct, tag=True):
    """Answered when the worker may go on, with `SNAPSHOT` if it is to take one first."""

    step: int
    at: float  # on the machine's monotonic clock
    ends_pass: bool = False  # the step's batch was the last of its pass
    accumulating: bool = False  # gradients are pending


class Footprint(NamedTuple):
    step: int | None  # None as the worker exits
    digests: Digests


class Hook:
    def __init__(self, step: int, digest: Callable[[], Digests]) -> None:
        self._digest = digest
        self._pid = os.getpid()
        self._paths: list[str] = []
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.settimeout(None)  # whatever default the script has set
        self._socket.connect(socket_address(os.environ[DRILL_VARIABLE]))
        self._answers = self._socket.makefile("rb")
        answer = self._ask(Opened(int(os.environ[EPOCH_VARIABLE]), int(os.environ["RANK"]), step))
        self._trail = os.open(bytes.fromhex(answer.decode()), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        atexit.register(self._on_exit)

    def commit(self, step: int, *, ends_pass: bool = False, accumulating: bool = False) -> bool:
        """Whether a snapshot of this step is due, as if by the cadence. All ranks get the same answer.

        Every step is digested, since none is known to be the last, and the first that differs says the most.
        """
        at = time.monotonic()
        self._leave(step)
        return self._ask(Committed(step, at, ends_pass, accumulating)).strip() == SNAPSHOT

    def _on_exit(self) -> None:
        """The script may have changed its weights since, or have taken apart what `state_dict` needs."""
        if os.getpid() == self._pid and not hasattr(sys, "last_value"):  # or else it is dying of an exception
            with contextlib.suppress(Exception):
                self._leave(None)

    def _leave(self, step: int | None) -> None:
        digests = self._digest()
        before, self._paths = self._paths, list(digests)
        record = msgspec.msgpack.encode((step, None if self._paths == before else self._paths, [*digests.values()]))
        with open(self._trail, "ab", closefd=False) as trail:
            trail.write(_LENGTH.pack(len(record)) + record)

    def _ask(self, message: Opened | Committed) -> bytes:
        self._socket.sendall(msgspec.json.encode(message) + b"\n")
        return self._answers.readline()


def read_trail(path: Path) -> Iterator[Footprint]:
    """A worker that was killed may have left half a record at the end."""
    paths: list[str] = []
    with path.open("rb") as trail:
        size = path.stat().st_size
        while len(header := trail.read(_LENGTH.size)) == _LENGTH.size:
            if (length := _LENGTH.unpack(header)[0]) > size - trail.tell():
                return
            step, new_paths, values = msgspec.msgpack.decode(trail.read(length))
            paths = paths if new_paths is None else new_paths
            yield Footprint(step, dict(zip(paths, values, strict=True)))
