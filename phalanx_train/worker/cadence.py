"""At which steps a snapshot is taken. Every rank comes to the same answer."""

import math
import time
from collections.abc import Callable

import torch
import torch.distributed as dist

from phalanx_train.worker.contents import Contents

BUDGET = 0.015  # of training time. The rest of the 2% is for what cannot be timed, such as caches gone cold
_FIRST_INTERVAL = 10  # steps, while the cost of a snapshot is unknown
_LONE_INTERVAL = 100  # steps, for ranks that have no process group to agree through


class Every:
    def __init__(self, steps: int) -> None:
        self._steps = steps

    def run(self, step: int, snapshot: Callable[[int], float]) -> None:
        if step % self._steps == 0:
            snapshot(step)


class Auto:
    """At each snapshot the ranks agree on the step of the next. None waits for a seal: all skip instead."""

    def __init__(
        self,
        world_size: int,
        contents: Contents,
        restored: int,
        busy: Callable[[], bool],
        aftermath: Callable[[], float],
    ) -> None:
        """`aftermath` is the seconds that the last snapshot took from training once it had returned."""
        self._aftermath = aftermath
        self._alone = world_size == 1
        self._contents = contents
        self._device = contents.device
        self._busy = busy
        # A resumed job keeps to its plan, or a script that always fails at one step would always seal something first.
        self._next = restored + contents.interval
        self._cost = 0.0  # of the last snapshot, in seconds
        self._since: tuple[int, float] | None = None  # the step and time at which it ended

    def run(self, step: int, snapshot: Callable[[int], float]) -> None:
        if step < self._next:
            return
        if not self._alone and not dist.is_initialized():
            Every(_LONE_INTERVAL).run(step, snapshot)
            return
        busy, interval = self._agree([int(self._busy()), self._interval(step, time.perf_counter())])
        self._next, self._contents.interval = step + interval, interval
        if not busy:
            # The agreement is left out of the cost: it is mostly the wait for the slowest rank,
            # which the next step's first collective would have had instead.
            self._cost = snapshot(step)
            self._since = step, time.perf_counter()

    def _interval(self, step: int, now: float) -> int:
        if self._since is None:
            return self._contents.interval or _FIRST_INTERVAL
        step_time = (now - self._since[1]) / (step - self._since[0])
        return max(1, math.ceil((self._cost + self._aftermath()) / (BUDGET * max(step_time, 1e-9))))

    def _agree(self, values: list[int]) -> list[int]:
        if self._alone:
            return values
        greatest = torch.tensor(values, device="cpu" if "cpu:" in dist.get_backend_config() else self._device)
        dist.all_reduce(greatest, dist.ReduceOp.MAX)
        return greatest.tolist()
