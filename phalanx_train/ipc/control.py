"""The control page: memory that an agent shares with its workers, so that their hot paths make no system call."""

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
_LAST_STEP, _LAST_ISSUED, _RUNS_AHEAD, _TIMEOUT, _TRAINED = range(8, 13)
_LINE = 16  # 64-bit fields, for the node and for each worker, so that no two workers share a cache line
_FIELDS_SIZE = 8 * _LINE * (1 + MAX_WORKERS_PER_NODE)
SLOTS = 1024  # for each worker, after the fields: the most collectives by which its CPU can be seen to lead its GPU
_SLOTS_SIZE = max(8 * SLOTS, mmap.PAGESIZE)
_SLOTS_START = -(-_FIELDS_SIZE // mmap.PAGESIZE) * mmap.PAGESIZE
_SIZE = _SLOTS_START + _SLOTS_SIZE * MAX_WORKERS_PER_NODE  # only the pages that are used take memory
_MAX_STACKS_BYTES = 1 << 16


class WorkerCounters:
    """One worker's part of the control page. The worker writes it, and the agent reads it."""

    def __init__(self, fields: memoryview, slots: memoryview) -> None:
        self._fields = fields
        # For each collective that its GPU has not reached: `last_issued` before it, as the pair (count + 1, step).
        self.slots = slots

    @property
    def mark(self) -> tuple[int, int]:
        """Its last committed step, and the collectives that it has issued since."""
        return self._fields[_STEP], self._fields[_ISSUED]

    @property
    def last_issued(self) -> tuple[int, int]:
        """Its mark just after its last collective, send or receive."""
        return self._fields[_LAST_STEP], self._fields[_LAST_ISSUED]

    @property
    def arrived(self) -> tuple[int, int]:
        """The mark by which ranks are compared, to find the one that the others wait for.

        On a GPU it is the mark just before the first collective that the GPU has not reached. Later commits do not
        count there, since a CPU that reads a result stops before them, and one that does not goes on.
        """
        if not self.runs_ahead:
            return self.mark
        pairs = zip(self.slots[: 2 * SLOTS : 2], self.slots[1 : 2 * SLOTS : 2], strict=True)
        return min(((step, count - 1) for count, step in pairs if count), default=self.last_issued)

    @property
    def runs_ahead(self) -> bool:
        """Whether it trains on a GPU."""
        return bool(self._fields[_RUNS_AHEAD])

    @runs_ahead.setter
    def runs_ahead(self, value: bool) -> None:
        self._fields[_RUNS_AHEAD] = value

    @property
    def timeout(self) -> float:
        """The shortest timeout of its process groups, in seconds; 0 if that is not known."""
        return self._fields[_TIMEOUT] / 1e3

    @timeout.setter
    def timeout(self, seconds: float) -> None:
        self._fields[_TIMEOUT] = int(seconds * 1e3)

    @property
    def progress(self) -> tuple[int, ...]:
        """A value that changes with every commit, collective, send and receive, and each counted optimizer step."""
        return *self.mark, self._fields[_EXCHANGED], self._fields[_TRAINED]

    @property
    def has_reduced(self) -> bool:
        """Whether it has issued what training does and setting up seldom does: a reduction, a send or a receive."""
        return bool(self._fields[_REDUCED] or self._fields[_EXCHANGED])

    @property
    def pid(self) -> int:
        """Its process id; 0 until it can dump its stacks."""
        return self._fields[_PID]

    @property
    def is_exiting(self) -> bool:
        """Whether the script has ended, and its interpreter is shutting down."""
        return bool(self._fields[_EXITING])

    @property
    def outside(self) -> float:
        """The seconds of a step that it spends outside collectives; 0 until that is known."""
        return self._fields[_OUTSIDE] / 1e9

    @outside.setter
    def outside(self, seconds: float) -> None:
        self._fields[_OUTSIDE] = int(seconds * 1e9)

    @property
    def snapshot_cost(self) -> float:
        """The seconds that its last snapshot took from training."""
        return self._fields[_COST] / 1e9

    @snapshot_cost.setter
    def snapshot_cost(self, seconds: float) -> None:
        self._fields[_COST] = int(seconds * 1e9)

    def advance(self, step: int) -> None:
        """Record that `step` is committed."""
        self._fields[_STEP], self._fields[_ISSUED] = step, 0

    def count_optimizer_step(self) -> None:
        """Record an optimizer's step, in a script that may commit only every so many."""
        self._fields[_TRAINED] += 1

    def count_collective(self, reduces: bool) -> None:
        """Record that a collective is issued."""
        fields = self._fields
        fields[_LAST_STEP] = fields[_STEP]
        fields[_LAST_ISSUED] = fields[_ISSUED] = fields[_ISSUED] + 1
        fields[_REDUCED] |= reduces

    def count_exchange(self) -> None:
        """Record that a send or a receive is issued."""
        self._fields[_LAST_STEP], self._fields[_LAST_ISSUED] = self.mark
        self._fields[_EXCHANGED] += 1

    def register(self) -> None:
        """Record this process as the worker."""
        self._fields[_PID], self._fields[_EXITING] = os.getpid(), False  # a wrapper may have run another before it

    def mark_exiting(self) -> None:
        """Set `is_exiting`, if this process is the worker."""
        self._fields[_EXITING] |= self.pid == os.getpid()


class ControlPage:
    """The shared memory: the node's fields, each worker's `WorkerCounters`, and then any stack dumps."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self._memory = memoryview(mmap.mmap(fd, _SIZE))
        self._fields = self._memory[:_FIELDS_SIZE].cast("q")
        self._own: WorkerCounters | None = None  # in a worker that offers its stacks

    @classmethod
    def create(cls) -> "ControlPage":
        """A new page, for the agent. Workers map it from its descriptor."""
        fd = linux.memfd_create("phalanx-control")
        os.ftruncate(fd, _SIZE)
        return cls(fd)

    @property
    def over(self) -> int:
        """The newest epoch that is over: the fence."""
        return self._fields[_OVER]

    @property
    def effort(self) -> float:
        """The CPU seconds that the agent spent on the node's last snapshot."""
        return self._fields[_EFFORT] / 1e9

    @property
    def bid(self) -> int:
        """While the agents choose the step of a snapshot: the step at which a worker must wait for their choice."""
        return self._fields[_BID]

    @bid.setter
    def bid(self, step: int) -> None:
        self._fields[_BID] = step

    @property
    def due(self) -> int:
        """The step that the agents have last chosen for a snapshot."""
        return self._fields[_DUE]

    @due.setter
    def due(self, step: int) -> None:
        self._fields[_DUE] = step

    @property
    def reached(self) -> int:
        """The furthest step that any worker of the node has committed in this epoch."""
        return max(self._fields[_LINE + _STEP :: _LINE])

    @property
    def has_trained(self) -> bool:
        """Whether any worker of the node has committed a step in this epoch, or has counted an optimizer's."""
        return bool(self.reached) or any(self._fields[_LINE + _TRAINED :: _LINE])

    @property
    def gate(self) -> int:
        """What `commit()` obeys in a planned move: `OPEN`, `CLOSED`, or the step after which to halt.

        A worker reads it after it has written its step.
        """
        return self._fields[_GATE]

    @gate.setter
    def gate(self, state: int) -> None:
        self._fields[_GATE] = state

    @property
    def sigterm(self) -> int:
        """What a worker does with SIGTERM: `OPEN`, `HOLD` or `PASS`."""
        return self._fields[_SIGTERM]

    @sigterm.setter
    def sigterm(self, state: int) -> None:
        self._fields[_SIGTERM] = state

    def note_handler(self, number: int) -> None:
        """Record that the script has its own handler for a signal."""
        self._fields[_HANDLED] |= 1 << number

    def has_handler(self, number: int) -> bool:
        """Whether the script has had its own handler for the signal at a `commit()`, in any worker of the node."""
        return bool(self._fields[_HANDLED] >> number & 1)

    def counters(self, local_rank: int) -> WorkerCounters:
        """One worker's part of the page."""
        slots = self._memory[_SLOTS_START + _SLOTS_SIZE * local_rank :][:_SLOTS_SIZE].cast("I")
        return WorkerCounters(self._fields[_LINE * (1 + local_rank) : _LINE * (2 + local_rank)], slots)

    def fence(self, epoch: int) -> None:
        """End `epoch`: its workers' next collective or `commit()` fails."""
        self._fields[_OVER] = epoch

    def record_effort(self, seconds: float) -> None:
        """Set `effort`."""
        self._fields[_EFFORT] = int(seconds * 1e9)

    def begin(self) -> None:
        """Clear all but the fence, for a new epoch."""
        on_gpus = [index for index, each in enumerate(self._fields[_LINE + _RUNS_AHEAD :: _LINE]) if each]
        # The slots keep their pages, which a survivor's GPU has mapped.
        for part in (self._fields[_EFFORT:], *(self.counters(index).slots for index in on_gpus)):
            part.cast("B")[:] = bytes(part.nbytes)
        os.ftruncate(self.fd, _SIZE)  # which clears the stacks

    def offer_stacks(self, local_rank: int) -> None:
        """Have `STACK_SIGNAL` append this process's stacks to the page. That needs no GIL and no thread."""
        if not self._own:
            faulthandler.register(STACK_SIGNAL, os.open(f"/proc/self/fd/{self.fd}", os.O_WRONLY | os.O_APPEND))
            atexit.register(lambda: self._own.mark_exiting() if self._own else None)
        self._own = self.counters(local_rank)
        self._own.register()

    def stacks(self) -> str:
        """The stacks that workers have dumped in this epoch."""
        return os.pread(self.fd, _MAX_STACKS_BYTES, _SIZE).decode(errors="replace")


_mapped: list[ControlPage] = []


def agents_page(fd: int) -> ControlPage:
    """The page whose descriptor a worker has been sent. It is the same in every epoch, and is mapped once."""
    if _mapped:
        os.close(fd)
    else:
        _mapped.append(ControlPage(fd))
    return _mapped[0]
