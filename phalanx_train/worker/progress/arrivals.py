"""Shows the agent which collectives a GPU has yet to come to. The host runs ahead, so its own count does not tell.

Before each collective the host fills a slot of the control page, and queues a write that clears it. Nothing is ever
queried, so this needs no thread, cannot disturb a graph's capture, and holds when the process is stuck or dead.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from phalanx_train.compat.streams import StreamWriter
from phalanx_train.ipc.control import SLOTS, WorkerCounters


class Arrivals:
    """Marks each collective in the control page until the GPU's stream reaches it."""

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
