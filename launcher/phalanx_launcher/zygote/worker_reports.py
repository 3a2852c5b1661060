"""The buffer in which a warm worker leaves reports for its zygote."""

import mmap
import os
import signal

from phalanx_launcher.zygote import messages
from phalanx_launcher.zygote.messages import Report

_SIZE = 2 << 20
_RESERVE = 1 << 16  # kept for the report of a failure


class WorkerReports:
    """An append-only buffer in shared memory, so that it outlasts a kill and takes no file descriptor."""

    def __init__(self) -> None:
        self._memory = mmap.mmap(-1, _SIZE)
        self._writer_pid = 0
        self.position = 0  # up to which this process has read

    def open(self) -> None:
        """Make this process the writer. What its forks write is dropped."""
        self._writer_pid = os.getpid()

    @property
    def is_ours(self) -> bool:
        """Whether this process is the writer."""
        return os.getpid() == self._writer_pid

    def write(self, report: Report, urgent: bool = False) -> None:
        """Append a report if there is room. An `urgent` one may use the reserve, and wakes the zygote."""
        line = messages.encode(report)
        if self.is_ours and self._memory.tell() + len(line) <= _SIZE - (0 if urgent else _RESERVE):
            self._memory.write(line)
            if urgent:
                os.kill(os.getppid(), signal.SIGCHLD)  # which wakes the zygote

    def read(self) -> list[Report]:
        """The complete reports that have been added since the last read."""
        start = self.position
        blank = self._memory.find(b"\0", start)
        end = self._memory.rfind(b"\n", start, _SIZE if blank < 0 else blank)
        self.position = max(start, end + 1)
        return [messages.decode(line, Report) for line in self._memory[start : self.position].splitlines()]
