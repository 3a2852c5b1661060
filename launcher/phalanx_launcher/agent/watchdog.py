"""Watches one epoch's workers for a stop or a stall, and takes the stack of a rank that has hung."""

import asyncio
import contextlib
import logging
import os
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import psutil
from msgspec.structs import replace

import phalanx_launcher.zygote
from phalanx_launcher.util.processes import is_stopped, kill_all
from phalanx_launcher.workers.failures import may_be_timeout
from phalanx_launcher.zygote.client import Zygote
from phalanx_launcher.zygote.messages import MAX_TRACE
from phalanx_train.engine.job_view import JobView
from phalanx_train.engine.reporter import Reporter
from phalanx_train.ipc.control import STACK_SIGNAL, ControlPage
from phalanx_train.protocol.hangs import DEFAULT_TIMEOUT
from phalanx_train.protocol.records import Failure, Fault, Job, Stall
from phalanx_train.util.aio import Tasks

log = logging.getLogger(__name__)

START_ALLOWANCE = 10  # hang timeouts, until training has begun, and for the interpreter's exit
_POLLS_PER_TTL, _POLLS_STOPPED = 6, 3
_STACK_TIMEOUT, _STACK_POLL = 1.0, 0.01
_ZYGOTE = os.path.dirname(phalanx_launcher.zygote.__file__)
# A timeout runs from when its collective was issued, and the worker may have gone on to issue others.
_OVERDUE_SHARE = 0.5
# Aborting a communicator lets a host that was waiting go on for a moment, before the watchdog ends the process.
_LAST_MOVES = 2


class Silence(NamedTuple):
    """How long a worker has made no progress, and so whether a collective may have timed out."""

    progress: object = None
    seconds: float = 0.0  # for which that has not changed
    moves: int | None = None  # the polls that have seen it change, since it last stood still for a whole timeout

    def after(self, pause: float, progress: object, timeout: float) -> "Silence":
        """The silence after one more poll, `pause` seconds after the last."""
        if progress != self.progress:
            return Silence(progress, 0.0, None if self.moves is None else self.moves + 1)
        return Silence(progress, self.seconds + pause, 0 if 0 < timeout <= self.seconds + pause else self.moves)

    def is_overdue(self, timeout: float) -> bool:
        """Whether a collective with this timeout may have timed out by now. 0 is no timeout."""
        return 0 < timeout * _OVERDUE_SHARE <= self.seconds or (self.moves is not None and self.moves <= _LAST_MOVES)


@dataclass(eq=False)
class HangWatchdog:
    """Reports workers that are stopped or make no progress.

    It counts its own polls and not the clock, so time in which the whole node was suspended is no stall.
    """

    view: JobView
    reporter: Reporter
    tasks: Tasks
    job: Job
    page: ControlPage
    zygote: Zygote
    has_state: Callable[[], bool]
    expects_state: bool

    def __post_init__(self) -> None:
        self._ranks = self.job.ranks(self.view.me)
        self._counters = [self.page.counters(index) for index in range(len(self._ranks))]
        self._silences = [Silence() for _ in self._ranks]
        self._has_explicit_timeout = self.job.spec.hang_timeout is not None
        self._timeout = DEFAULT_TIMEOUT if self.job.spec.hang_timeout is None else self.job.spec.hang_timeout
        self._warned_of_no_progress = False

    async def run(self) -> None:
        """Poll the workers until cancelled."""
        interval = self.job.spec.lease_ttl / _POLLS_PER_TTL
        pause = min(interval, max(self._timeout / 4, 0.05)) if self._timeout else interval
        await asyncio.gather(self._find_stopped(interval), self._find_stall(pause), self._time_silences(interval))

    @property
    def marks(self) -> Stall:
        """How far each worker has come: its step, and its count of collectives since."""
        alone = self.job.world_size == 1
        return Stall(self.job.epoch, tuple(counters.mark if alone else counters.arrived for counters in self._counters))

    def mark_overdue(self, failure: Failure) -> Failure:
        """Set `overdue` if the failure may be a collective's timeout, by its error and its worker's silence."""
        return replace(failure, overdue=may_be_timeout(failure) and self._is_overdue(self._ranks.index(failure.rank)))

    async def report_hang(self) -> None:
        """If the epoch has ended in a hang on this node, log the rank's stack, and kill it with SIGKILL."""
        view = self.view
        causes = (view.record.cause, view.job.cause)
        ours = (Fault.HANG, self.job.epoch, view.me.node)
        if not (cause := next((c for c in causes if c and (c.fault, c.epoch, c.node) == ours), None)):
            if any(c and (c.fault, c.epoch) == (Fault.CRASH, self.job.epoch) for c in causes):
                await self._keep_laggard_stack()
            return
        rank = cause.failure.rank if cause.failure else self._ranks[0]
        log.warning("%s", cause.detail)
        processes = self._processes(self._ranks.index(rank))
        stacks = await self._stacks(self._ranks.index(rank), processes)
        _log_stacks(rank, stacks)
        if cause.failure:
            self.reporter.blame(replace(cause.failure, trace=stacks[:MAX_TRACE]), cause.detail, Fault.HANG)
            kill_all(processes)

    async def _keep_laggard_stack(self) -> None:
        """Take the stack of the worker that is furthest behind, in case the crash was a timeout.

        Which rank it waited for is known only once every node's workers are dead.
        """
        marks = self.marks.marks
        index = marks.index(min(marks))
        if self._is_overdue(index) and (stacks := await self._stacks(index, self._processes(index))):
            self.tasks.spawn(self._log_if_blamed(self._ranks[index], stacks))

    async def _log_if_blamed(self, rank: int, stacks: str) -> None:
        view, epoch = self.view, self.job.epoch
        await view.notifier.until(lambda: view.job.epoch > epoch or view.job.phase.final)
        cause = view.job.cause
        if cause and cause.failure and (cause.fault, cause.epoch, cause.failure.rank) == (Fault.HANG, epoch, rank):
            _log_stacks(rank, stacks)

    def _is_overdue(self, index: int) -> bool:
        silence, counters = self._silences[index], self._counters[index]
        return silence.after(0.0, counters.progress, counters.timeout).is_overdue(counters.timeout)

    async def _time_silences(self, longest_pause: float) -> None:
        while True:
            pauses = (max(counters.timeout / 8, 0.05) for counters in self._counters if counters.timeout)
            await asyncio.sleep(pause := min([longest_pause, *pauses]))
            self._silences = [
                silence.after(pause, counters.progress, counters.timeout)
                for silence, counters in zip(self._silences, self._counters, strict=True)
            ]

    async def _find_stopped(self, pause: float) -> None:
        """A worker that makes progress between two stops, as in a node that is suspended in turns, is left alone."""
        polls = [0] * len(self._ranks)
        last: list[object] = [None] * len(self._ranks)
        while max(polls) < _POLLS_STOPPED:
            await asyncio.sleep(pause)
            for index, counters in enumerate(self._counters):
                stopped, progress = any(map(is_stopped, self._pids(index))), counters.progress
                polls[index] = (polls[index] + 1 if progress == last[index] else 1) if stopped else 0
                last[index] = progress
        rank = self._ranks[polls.index(max(polls))]
        detail = f"rank {rank} is stopped, as by SIGSTOP"
        self.reporter.blame(Failure(rank, 1, time.time(), message=detail), detail, Fault.HANG)

    async def _find_stall(self, pause: float) -> None:
        last, idle = None, 0.0
        while self._timeout:
            await asyncio.sleep(pause)
            marks = self.marks
            progress = [counters.progress for counters in self._counters], marks, len(self.zygote.exits)
            last, idle = progress, idle + pause if progress == last else 0.0
            stalled = idle >= self._timeout and self._is_hang(idle)
            stall = marks if stalled else None
            if stall != self.view.record.stall:
                self.reporter.stall(stall)

    def _is_hang(self, idle: float) -> bool:
        if self.zygote.exits and not self._has_explicit_timeout:  # the last ranks may be saving
            return False
        if all(counters.is_exiting for counters in self._counters):
            return self._has_explicit_timeout and idle >= START_ALLOWANCE * self._timeout
        if self.page.has_trained:
            return True
        if self.has_state() or self.job.stateful:
            return (self._has_explicit_timeout or self.job.stateful) and idle >= START_ALLOWANCE * self._timeout
        if not self._has_explicit_timeout:
            return False
        if not self.expects_state and any(counters.has_reduced for counters in self._counters):
            return True
        if idle < START_ALLOWANCE * self._timeout:
            return False
        if not (seen := any(any(counters.progress) for counters in self._counters)) and not self._warned_of_no_progress:
            self._warned_of_no_progress = True
            log.warning(
                "--hang-timeout has nothing to go by so far: it needs commit(), or fenced collectives in a Python "
                "that has Phalanx installed"
            )
        return seen

    def _pids(self, index: int) -> set[int]:
        """The process that was started, and the one that trains if that is a wrapper."""
        if index in self.zygote.exits:
            return set()
        return {*self.zygote.pids[index : index + 1], self._counters[index].pid} - {0}

    def _processes(self, index: int) -> list[psutil.Process]:
        return [process for process in self.zygote.worker_processes() if process.pid in self._pids(index)]

    async def _stacks(self, index: int, processes: list[psutil.Process]) -> str:
        """Have a worker write its threads' stacks, and read them; "" if it does not in time."""
        stacks, deadline = "", time.monotonic() + _STACK_TIMEOUT
        for process in processes:
            if process.pid == self._counters[index].pid:
                with contextlib.suppress(psutil.Error):
                    process.send_signal(STACK_SIGNAL)
                    process.send_signal(signal.SIGCONT)
                # A signal handler cannot say that it has finished.
                while (stacks != (stacks := self.page.stacks()) or not stacks) and time.monotonic() < deadline:
                    await asyncio.sleep(_STACK_POLL)
        return _tidy(stacks)


def _log_stacks(rank: int, stacks: str) -> None:
    for line in stacks.splitlines():
        log.warning("rank %d | %s", rank, line)


def _tidy(stacks: str) -> str:
    """The main thread first, and without the frames by which the zygote runs a script."""
    threads = stacks.strip().split("\n\n")[::-1]
    threads[0] = threads[0].partition(f'\n  File "{_ZYGOTE}')[0]
    return "\n".join(threads)
