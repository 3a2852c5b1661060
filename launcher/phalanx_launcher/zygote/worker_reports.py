"""Where a warm worker leaves notes for its zygote. It is shared memory, so it outlasts a kill and takes no file."""

import mmap
import os
import signal

from phalanx_launcher.zygote import messages
from phalanx_launcher.zygote.messages import Note

_SIZE = 1 << 20
_RESERVE = 1 << 16  # kept for the note of a failure


class WorkerReports:
    def __init__(self) -> None:
        self._memory = mmap.mmap(-1, _SIZE)
        self._author = 0
        self.position = 0  # up to which this process has read

    def open(self) -> None:
        """From now on this process writes, and its forks do not."""
        self._author = os.getpid()

    @property
    def is_ours(self) -> bool:
        return os.getpid() == self._author

    def write(self, note: Note, urgent: bool = False) -> None:
        line = messages.encode(note)
        if self.is_ours and self._memory.tell() + len(line) <= _SIZE - (0 if urgent else _RESERVE):
            self._memory.write(line)
            if urgent:
                os.kill(os.getppid(), signal.SIGCHLD)  # which wakes the zygote

    def read(self) -> list[Note]:
        """The whole notes that have been added since the last time."""
        start = self.position
        blank = self._memory.find(b"\0", start)
        end = self._memory.rfind(b"\n", start, _SIZE if blank < 0 else blank)
        self.position = max(start, end + 1)
        return [messages.decode(line, Note) for line in self._memory[start : self.position].splitlines()]
