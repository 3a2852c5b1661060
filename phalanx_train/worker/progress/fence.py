"""The fence on every collective, those that DDP and FSDP issue from C++ included.

Each `c10d` operator gets a kernel on the BackendSelect dispatch key, which reads one word of shared
memory, counts the call there, and passes it on.
"""

import itertools
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from phalanx_train.compat import features, groups, hooks
from phalanx_train.compat.streams import StreamWriter
from phalanx_train.errors import StaleEpochError
from phalanx_train.ipc.control import SLOTS, ControlPage, WorkerCounters
from phalanx_train.worker import resets
from phalanx_train.worker.progress.stopwatch import Stopwatch

_NOT_COLLECTIVES = {"check_for_nan"}
_EXCHANGES = ("send", "recv")  # in which ranks need not keep step
_TIMEOUTS_INTERVAL = 1.0  # seconds between readings, since a script may change a group's timeout


class Arrivals:
    """Marks each collective in the control page until the GPU's stream reaches it.

    That shows the agent which collectives a GPU has yet to come to: the host runs ahead, so its count does not tell.
    Before each one the host fills a slot of the page, and queues a write that clears it. Nothing is ever queried, so
    this needs no thread, cannot disturb a graph's capture, and holds when the process is stuck or dead.
    """

    def __init__(self, counters: WorkerCounters) -> None:
        self._counters = counters
        self._slots = counters.slots
        self._turns = itertools.cycle(range(SLOTS))
        self._writers: dict[int, StreamWriter] = {}
        self._is_refused = False

    def expect(self, gpu: int) -> None:
        """Mark the collective that is about to be issued on this GPU. Call it before the collective is counted."""
        self._counters.runs_ahead = True
        slots, turn = self._slots, next(self._turns)
        if self._is_refused or slots[2 * turn]:  # keep the older mark, which the GPU has still to reach
            return
        step, issued = self._counters.last_issued
        slots[2 * turn + 1], slots[2 * turn] = step & 0xFFFFFFFF, issued % 0xFFFFFFFF + 1
        is_queued = False
        try:
            if gpu not in self._writers:
                self._writers[gpu] = StreamWriter(gpu, slots)
            is_queued = self._writers[gpu].clear(2 * turn * slots.itemsize)
        except OSError:  # not NVIDIA's driver, or one that cannot do it
            self._is_refused = True
        finally:
            if not is_queued:
                slots[2 * turn] = 0


def gpu_of(arguments: Sequence[Any]) -> int | None:
    """The GPU that a `c10d` operator's tensors are on; None if they are on none.

    Its first arguments are tensors or nested lists of them, which may be empty.
    """
    if torch.cuda.is_initialized():
        for argument in arguments[:2]:
            while isinstance(argument, list) and argument:
                argument = argument[0]
            if isinstance(argument, torch.Tensor):
                return argument.get_device() if argument.is_cuda else None
    return None


class _Timeouts:
    """Keeps the agent told of how soon a collective may give up, so that it can tell that from a crash."""

    def __init__(self, counters: WorkerCounters) -> None:
        self._counters = counters
        self._groups, self._due = 0, 0.0
        self._can_read = not features.GROUP_TIMEOUTS.missing

    def refresh(self, own: float = 0.0) -> None:
        """Publish the timeout if it may have changed. `own` is that of the next collective, if it has its own."""
        if self._can_read and (own or groups.count() != self._groups or time.monotonic() >= self._due):
            self._groups, self._due = groups.count(), 0.0 if own else time.monotonic() + _TIMEOUTS_INTERVAL
            self._counters.timeout = own or groups.shortest_timeout()


_library: torch.library.Library | None = None
_armed: tuple[ControlPage, int, WorkerCounters, Arrivals, _Timeouts] | None = None
_stopwatch: Stopwatch | None = None


def stale(epoch: int) -> StaleEpochError:
    """The error for a worker whose epoch is over."""
    return StaleEpochError(f"RRP epoch {epoch} is over, and the job goes on without this worker")


def collectives() -> list[str]:
    """The names of the `c10d` operators that are fenced."""
    return [name for name in hooks.c10d_operators() if name not in _NOT_COLLECTIVES]


def install() -> None:
    """Put the kernels in place. They do nothing until `arm`, so a zygote can do this before it forks."""
    global _library
    if _library is None and not features.FENCE.missing:
        _library = torch.library.Library("c10d", "IMPL")
        for name in collectives():
            hooks.register_kernel(_library, name, _kernel(name))


def arm(page: ControlPage, epoch: int, local_rank: int) -> None:
    """From now on, this process's collectives raise `StaleEpochError` once `epoch` is over."""
    global _armed
    install()
    counters = page.counters(local_rank)
    _armed = page, epoch, counters, Arrivals(counters), _Timeouts(counters)


def check() -> None:
    """Raise `StaleEpochError` if the epoch is over, for a wait on other ranks that is no collective."""
    if _armed and _armed[0].over >= _armed[1]:
        raise stale(_armed[1])


def time_with(stopwatch: Stopwatch) -> None:
    """From now on, tell the stopwatch of each collective while it is running."""
    global _stopwatch
    _stopwatch = stopwatch


@resets.register
def _disarm() -> None:
    global _armed, _stopwatch
    _armed = _stopwatch = None


def _kernel(name: str) -> Callable[..., Any]:
    family, _, overload = name.partition(".")
    operator = getattr(getattr(torch.ops.c10d, family), overload or "default")
    below = hooks.keys_below()
    exchanges, reduces = name.startswith(_EXCHANGES), "reduce" in name
    has_own_timeout = name == "monitored_barrier_"  # in milliseconds, as its fourth argument

    def check_then_run(keyset: Any, *args: Any, **kwargs: Any) -> Any:
        if _armed:
            page, epoch, counters, arrivals, limits = _armed
            if page.over >= epoch:
                raise stale(epoch)
            limits.refresh(max(args[3], 0) / 1e3 if has_own_timeout else 0.0)
            if (gpu := gpu_of(args)) is not None:
                arrivals.expect(gpu)
            if exchanges:
                counters.count_exchange()
            else:
                counters.count_collective(reduces)
        span = _stopwatch.begin_collective() if _stopwatch and _stopwatch.running else None
        result = operator.redispatch(keyset & below, *args, **kwargs)
        if _stopwatch and span:
            _stopwatch.follow(span, result)
        return result

    return check_then_run
