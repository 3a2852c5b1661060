"""The few words of memory that an agent shares with its workers, so that the hot paths make no call."""

import mmap
import os

MAX_WORKERS_PER_NODE = 1024
_OVER, _SETTLED, _EFFORT, _PROGRESS = range(4)


class ControlPage:
    def __init__(self, fd: int) -> None:
        self.fd = fd
        self._words = memoryview(mmap.mmap(fd, 0)).cast("q")

    @classmethod
    def create(cls) -> "ControlPage":
        fd = os.memfd_create("phalanx-control")
        os.ftruncate(fd, 8 * (_PROGRESS + MAX_WORKERS_PER_NODE))
        return cls(fd)

    @property
    def over(self) -> int:
        """The newest epoch that is over: the fence."""
        return self._words[_OVER]

    @property
    def settled(self) -> int:
        """The step of the node's last snapshot that needs no more waiting for."""
        return self._words[_SETTLED]

    @property
    def effort(self) -> float:
        """The CPU seconds that the agent spent on that snapshot."""
        return self._words[_EFFORT] / 1e9

    @property
    def reached(self) -> int:
        """The furthest step that any worker of the node has committed in this epoch."""
        return max(self._words[_PROGRESS:])

    def fence(self, epoch: int) -> None:
        self._words[_OVER] = epoch

    def settle(self, step: int, effort: float) -> None:
        self._words[_EFFORT] = int(effort * 1e9)
        self._words[_SETTLED] = step

    def advance(self, local_rank: int, step: int) -> None:
        self._words[_PROGRESS + local_rank] = step

    def begin(self) -> None:
        for word in range(_SETTLED, len(self._words)):
            self._words[word] = 0
