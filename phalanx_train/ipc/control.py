"""The few words of memory that an agent shares with its workers, so that the hot paths make no call."""

import atexit
import faulthandler
import mmap
import os
import signal

from phalanx_train.compat import linux

MAX_WORKERS_PER_NODE = 1024
OPEN, CLOSED = 0, -1  # the gate's states, besides the step after which workers halt
HOLD, PASS = 1, 2  # what a worker does with SIGTERM: goes on, or dies. While it is OPEN, the worker waits to hear
STACK_SIGNAL = signal.SIGRTMIN + 11 if hasattr(signal, "SIGRTMIN") else 0

_OVER, _EFFORT, _GATE, _BID, _DUE, _SIGTERM, _HANDLED = range(7)
_STEP, _ISSUED, _EXCHANGED, _REDUCED, _PID, _OUTSIDE, _EXITING, _COST = range(8)
_LAST_STEP, _LAST_ISSUED, _RUNS_AHEAD, _TIMEOUT = range(8, 12)
_LINE = 16  # words: each worker writes cache lines of its own
_WORDS_SIZE = 8 * _LINE * (1 + MAX_WORKERS_PER_NODE)
SLOTS = 1024  # for each worker, after the words: as many collectives as its host can be seen to be ahead of its GPU
_SLOTS_SIZE = max(8 * SLOTS, mmap.PAGESIZE)
_SLOTS_START = -(-_WORDS_SIZE // mmap.PAGESIZE) * mmap.PAGESIZE
_SIZE = _SLOTS_START + _SLOTS_SIZE * MAX_WORKERS_PER_NODE  # only the pages that are used take memory
_MAX_STACKS_BYTES = 1 << 16


class WorkerCounters:
    """One worker's words."""

    def __init__(self, words: memoryview, slots: memoryview) -> None:
        self._words = words
        # Pairs, for the collectives that its GPU has yet to come to: `last_issued` before each, as (count + 1, step).
        self.slots = slots

    @property
    def mark(self) -> tuple[int, int]:
        """Its last committed step, and the collectives that it has issued since."""
        return self._words[_STEP], self._words[_ISSUED]

    @property
    def last_issued(self) -> tuple[int, int]:
        """Its mark just after its last collective, send or receive."""
        return self._words[_LAST_STEP], self._words[_LAST_ISSUED]

    @property
    def arrived(self) -> tuple[int, int]:
        """The mark by which ranks compare. On a GPU it is that of the last collective before one that is not reached.

        Later commits do not count there, since a host that reads a result stops before them, and one that does not
        goes on.
        """
        if not self.runs_ahead:
            return self.mark
        pairs = zip(self.slots[: 2 * SLOTS : 2], self.slots[1 : 2 * SLOTS : 2], strict=True)
        return min(((step, count - 1) for count, step in pairs if count), default=self.last_issued)

    @property
    def runs_ahead(self) -> bool:
        """Whether it trains on a GPU."""
        return bool(self._words[_RUNS_AHEAD])

    @runs_ahead.setter
    def runs_ahead(self, it_does: bool) -> None:
        self._words[_RUNS_AHEAD] = it_does

    @property
    def timeout(self) -> float:
        """The seconds after which a collective may give up, in its least patient group; 0 if that is not known."""
        return self._words[_TIMEOUT] / 1e3

    @timeout.setter
    def timeout(self, seconds: float) -> None:
        self._words[_TIMEOUT] = int(seconds * 1e3)

    @property
    def progress(self) -> tuple[int, ...]:
        return *self.mark, self._words[_EXCHANGED]

    @property
    def has_reduced(self) -> bool:
        """Whether it has issued what training does and setting up seldom does: a reduction, a send or a receive."""
        return bool(self._words[_REDUCED] or self._words[_EXCHANGED])

    @property
    def pid(self) -> int:
        """0 unless it can show its stack."""
        return self._words[_PID]

    @property
    def is_exiting(self) -> bool:
        """The script has ended, and its interpreter is being taken down."""
        return bool(self._words[_EXITING])

    @property
    def outside(self) -> float:
        """The seconds of a step that it spends outside collectives; 0 until that is known."""
        return self._words[_OUTSIDE] / 1e9

    @outside.setter
    def outside(self, seconds: float) -> None:
        self._words[_OUTSIDE] = int(seconds * 1e9)

    @property
    def snapshot_cost(self) -> float:
        """The seconds that its last snapshot took from training."""
        return self._words[_COST] / 1e9

    @snapshot_cost.setter
    def snapshot_cost(self, seconds: float) -> None:
        self._words[_COST] = int(seconds * 1e9)

    def advance(self, step: int) -> None:
        self._words[_STEP], self._words[_ISSUED] = step, 0

    def count_collective(self, reduces: bool) -> None:
        words = self._words
        words[_LAST_STEP] = words[_STEP]
        words[_LAST_ISSUED] = words[_ISSUED] = words[_ISSUED] + 1
        words[_REDUCED] |= reduces

    def count_exchange(self) -> None:
        self._words[_LAST_STEP], self._words[_LAST_ISSUED] = self.mark
        self._words[_EXCHANGED] += 1

    def sign(self) -> None:
        self._words[_PID], self._words[_EXITING] = os.getpid(), False  # a wrapper may have run another before it
        atexit.register(self._sign_off)

    def _sign_off(self) -> None:
        self._words[_EXITING] |= self.pid == os.getpid()


class ControlPage:
    def __init__(self, fd: int) -> None:
        self.fd = fd
        self._memory = memoryview(mmap.mmap(fd, _SIZE))
        self._words = self._memory[:_WORDS_SIZE].cast("q")

    @classmethod
    def create(cls) -> "ControlPage":
        fd = linux.memfd_create("phalanx-control")
        os.ftruncate(fd, _SIZE)
        return cls(fd)

    @property
    def over(self) -> int:
        """The newest epoch that is over: the fence."""
        return self._words[_OVER]

    @property
    def effort(self) -> float:
        """The CPU seconds that the agent spent on the node's last snapshot."""
        return self._words[_EFFORT] / 1e9

    @property
    def bid(self) -> int:
        """While the agents choose the step of a snapshot: the step at which a worker must wait for their choice."""
        return self._words[_BID]

    @bid.setter
    def bid(self, step: int) -> None:
        self._words[_BID] = step

    @property
    def due(self) -> int:
        """The step that the agents have last chosen for a snapshot."""
        return self._words[_DUE]

    @due.setter
    def due(self, step: int) -> None:
        self._words[_DUE] = step

    @property
    def reached(self) -> int:
        """The furthest step that any worker of the node has committed in this epoch."""
        return max(self._words[_LINE + _STEP :: _LINE])

    @property
    def gate(self) -> int:
        """What `commit()` heeds in a planned move. A worker reads it after it has written its step."""
        return self._words[_GATE]

    @gate.setter
    def gate(self, state: int) -> None:
        self._words[_GATE] = state

    @property
    def sigterm(self) -> int:
        """`OPEN`, `HOLD` or `PASS`."""
        return self._words[_SIGTERM]

    @sigterm.setter
    def sigterm(self, state: int) -> None:
        self._words[_SIGTERM] = state

    def note_handler(self, number: int) -> None:
        self._words[_HANDLED] |= 1 << number

    def has_handler(self, number: int) -> bool:
        """Whether the script has had its own handler for the signal at a `commit()`, in any worker of the node."""
        return bool(self._words[_HANDLED] >> number & 1)

    def counters(self, local_rank: int) -> WorkerCounters:
        slots = self._memory[_SLOTS_START + _SLOTS_SIZE * local_rank :][:_SLOTS_SIZE].cast("I")
        return WorkerCounters(self._words[_LINE * (1 + local_rank) : _LINE * (2 + local_rank)], slots)

    def fence(self, epoch: int) -> None:
        self._words[_OVER] = epoch

    def record_effort(self, seconds: float) -> None:
        self._words[_EFFORT] = int(seconds * 1e9)

    def advance(self, local_rank: int, step: int) -> None:
        self.counters(local_rank).advance(step)

    def begin(self) -> None:
        rest = self._words[_EFFORT:].cast("B")
        rest[:] = bytes(len(rest))
        os.ftruncate(self.fd, _SLOTS_START)  # which clears the slots and the stacks
        os.ftruncate(self.fd, _SIZE)

    def offer_stacks(self, local_rank: int) -> None:
        """Have `STACK_SIGNAL` write this process's stacks after the words. That needs neither the GIL nor a thread."""
        faulthandler.register(STACK_SIGNAL, os.open(f"/proc/self/fd/{self.fd}", os.O_WRONLY | os.O_APPEND))
        self.counters(local_rank).sign()

    def stacks(self) -> str:
        return os.pread(self.fd, _MAX_STACKS_BYTES, _SIZE).decode(errors="replace")
