"""The event log's file. A thread writes it, so that no disk or mount can hold up the agent."""

import contextlib
import fcntl
import logging
import os
import queue
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from phalanx_launcher.observe.recovery_log import HAS_EVENT
from phalanx_train.errors import UsageError

log = logging.getLogger(__name__)

_BACKLOG = 10_000  # lines, beyond which new ones are dropped
_LOCK_TIMEOUT = 0.2  # seconds; the holder may be frozen
_CLOSE_TIMEOUT = 2.0


class EventLogWriter:
    """Appends lines to a file that other agents may share."""

    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            # Without O_NONBLOCK, a pipe that nobody reads would hang the start.
            self._fd = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK, 0o666)
        except OSError as error:
            raise UsageError(f"cannot write events to {path}: {error.strerror}") from None
        os.set_blocking(self._fd, True)
        self._lines: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._drain, name="event log", daemon=True)
        self._thread.start()

    def append(self, line: bytes) -> None:
        """Queue a line, or drop it if the backlog is full. This never blocks."""
        if self._lines.qsize() < _BACKLOG:
            self._lines.put(line)

    def close(self) -> None:
        """Write what is queued, waiting only briefly for it."""
        self._lines.put(None)
        self._thread.join(_CLOSE_TIMEOUT)

    def _drain(self) -> None:
        whole, warned = False, False  # whether the file is known to end with a whole line
        while (line := self._lines.get()) is not None:
            try:
                with self._locked():
                    rest = (b"\n" if not whole and self._is_torn() else b"") + line + b"\n"
                    while rest:
                        rest = rest[os.write(self._fd, rest) :]
                whole = True
            except OSError as error:
                if not warned:
                    problem = f"cannot write events to {self._path}: {error.strerror}"
                    log.warning("%s; the job goes on, and events are dropped meanwhile", problem, extra={HAS_EVENT: 1})
                whole, warned = False, True
        with contextlib.suppress(OSError):
            os.close(self._fd)

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        """Lock the file if that can be done soon. O_APPEND alone is enough on a local disk, but not on NFS."""
        deadline = time.monotonic() + _LOCK_TIMEOUT
        with contextlib.suppress(OSError):
            while not self._try_lock() and time.monotonic() < deadline:
                time.sleep(0.005)
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                fcntl.flock(self._fd, fcntl.LOCK_UN)

    def _try_lock(self) -> bool:
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        return False

    def _is_torn(self) -> bool:
        with contextlib.suppress(OSError):
            if size := os.fstat(self._fd).st_size:
                with self._path.open("rb") as file:
                    return os.pread(file.fileno(), 1, size - 1) != b"\n"
        return False
