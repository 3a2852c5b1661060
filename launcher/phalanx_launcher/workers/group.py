"""One epoch's workers on this node: how they are started and stopped, and which of them failed first."""

import asyncio
import contextlib
import logging
import math
import os
import tempfile
import time
import uuid
from collections.abc import Callable, Coroutine, Mapping
from dataclasses import dataclass

import psutil
from msgspec.structs import replace

from phalanx_launcher.config.options import Options
from phalanx_launcher.observe import elastic_events
from phalanx_launcher.util.processes import names_of
from phalanx_launcher.workers import failures
from phalanx_launcher.workers.environment import environment, gloo_interface, launch_of, nccl_error_handling
from phalanx_launcher.workers.logs import Logs
from phalanx_launcher.workers.pool import ProcessPool
from phalanx_launcher.zygote.client import Zygote
from phalanx_launcher.zygote.messages import Raised
from phalanx_train.compat.torchrun import TimerServer
from phalanx_train.engine.rendezvous import Epoch
from phalanx_train.protocol.lifecycle import StopWorkers
from phalanx_train.protocol.records import Failure
from phalanx_train.util.aio import Notifier

log = logging.getLogger(__name__)

_TIMER_FILE = "TORCHELASTIC_TIMER_FILE"
_EXIT_TIMEOUT = 5.0  # seconds for a failed worker that has a State to end, while the job could be recovering


@dataclass(eq=False)
class Workers:
    """The worker processes of one epoch on this node."""

    options: Options
    epoch: Epoch
    zygote: Zygote
    pool: ProcessPool
    notifier: Notifier
    gpu_fault: Callable[[], Coroutine[None, None, str]]

    def __post_init__(self) -> None:
        self._logs: Logs | None = None
        self._timers: TimerServer | None = None
        self._stopped_at = math.inf
        self._cold_errors: dict[int, Raised] = {}  # by local rank, while the process that had the error lives
        self._stuck: dict[int, Raised] = {}  # the failures of workers that have not ended in time
        self.zygote.forget_workers()

    async def start(self, attempt: int) -> None:
        """Fork the workers, with their environments and log files. `attempt` numbers the log folder."""
        options, job, place, count = self.options, self.epoch.job, self.epoch.rank, len(self.epoch.ranks)
        extra = await asyncio.to_thread(gloo_interface, job, job.members[place]) | self._serve_timers()
        extra |= nccl_error_handling(job.stateful or options.expects_state)
        envs = {index: environment(options, job, place, index, count) | extra for index in range(count)}
        self._logs = Logs(options.torchrun, envs, attempt)
        paths = self._logs.paths
        await self.pool.start(
            job, [launch_of(options, job, i, envs[i], paths.stdouts[i], paths.stderrs[i]) for i in envs]
        )

    @property
    def succeeded(self) -> bool:
        """Whether every worker has exited 0."""
        return len(self.zygote.exits) == len(self.epoch.ranks) and not self.failed

    @property
    def failed(self) -> bool:
        """Whether a worker has exited with an error, or has not ended in time after its script failed."""
        return bool(self._stuck) or any(exited.code for exited in self.zygote.exits.values())

    def on_cold_error(self, index: int, message: str | None) -> None:
        """Note an error of a worker that was started cold; or, with None, that its process has ended.

        From then on the worker's exit code decides, since the worker may be a shell script that goes on.
        """
        if message is None:
            self._cold_errors.pop(index, None)
        else:
            self._cold_errors[index] = Raised(time.time(), 1, message, "")
        self.notifier.notify()

    async def watch_exits(self, is_stateful: Callable[[], bool]) -> None:
        """Count a worker as failed if its script has failed, and a thread or an exit handler keeps it from ending."""
        while not self._stuck:
            await self.notifier.until(self._exiting)
            index, raised = min(self._exiting().items(), key=lambda item: item[1].at)
            timeout = max(self.options.torchrun.shutdown_timeout, 1.0)
            timeout = min(timeout, _EXIT_TIMEOUT) if is_stateful() else timeout
            if not await self.notifier.until(lambda: self._exiting().get(index) != raised, timeout):  # noqa: B023
                rank = self.epoch.ranks[index]
                log.warning("rank %d has not ended %g s after its script failed, and counts as failed", rank, timeout)
                self._stuck[index] = raised
                self.notifier.notify()

    def _exiting(self) -> dict[int, Raised]:
        errors = self._cold_errors | self.zygote.raised
        return {index: raised for index, raised in errors.items() if index not in self.zygote.exits}

    def first_failure(self) -> Failure | None:
        """The root cause among the failures that came before `stop`.

        After `stop`, this also knows of workers that were still on their way out.
        """
        found = (self._failure(index) for index in range(len(self.epoch.ranks)))
        return min(filter(None, found), key=lambda failure: failure.order, default=None)

    async def stop(self, action: StopWorkers, hurry: Callable[[], object], blamed: Mapping[int, str]) -> None:
        """Send the action's signal, if any, and allow the shutdown timeout unless in a `hurry`. Then kill.

        Workers that may stay are asked to leave their function instead, but for those in `blamed`, by local rank.
        """
        self._stopped_at, first, fenced = time.time(), action.signal, action.fenced
        if action.may_stay:
            first, stuck = None, dict.fromkeys(self._stuck, "it raised the exception that ended the epoch")
            await self.pool.ask_to_leave({**stuck, **blamed}, hurry)
        else:
            self.pool.give_up()
        if first is not None and self.zygote.running:
            self.zygote.signal(first)
            await self.notifier.until(
                lambda: not self.zygote.running or hurry(), self.options.torchrun.shutdown_timeout
            )
        if first is not None and self.succeeded and not fenced:
            await self._wait_for_leftovers(hurry)
        await self.zygote.sweep(self.gpu_fault, keep=self.pool.pids)
        if self._logs:
            await self._logs.close()
            self._emit_events()
        if self._timers:
            with contextlib.suppress(OSError):
                await asyncio.to_thread(self._timers.stop)

    async def _wait_for_leftovers(self, hurry: Callable[[], object]) -> None:
        """Wait for processes that the workers started. Under torchrun they live on, and may be uploading the result."""
        began, timeout, told = time.monotonic(), self.options.torchrun.shutdown_timeout, False
        while left := self.zygote.worker_processes():
            waited = time.monotonic() - began
            if hurry() or waited > timeout:
                log.warning("killing what the workers left running: %s", names_of(left))
                return
            if waited > 1 and not told:
                told = True
                log.info("waiting up to %g s for what the workers left running: %s", timeout, names_of(left))
            await asyncio.to_thread(psutil.wait_procs, left, 0.2)

    def _failure(self, index: int) -> Failure | None:
        raised, exited = self._stuck.get(index, self.zygote.raised.get(index)), self.zygote.exits.get(index)
        if exited and exited.code == 0 and index not in self._stuck:
            return None
        if self._logs:
            raised = failures.recorded(self._logs.paths.error_files[index]) or raised
        if exited and exited.at < self._stopped_at:
            raised = replace(raised or Raised(exited.at, 0, "", ""), code=exited.code)
        if not raised or raised.at >= self._stopped_at:
            return None
        return failures.failure_of(self.epoch.ranks[index], raised)

    def _emit_events(self) -> None:
        for index, rank in enumerate(self.epoch.ranks):
            code = exited.code if (exited := self.zygote.exits.get(index)) else None
            state = "SUCCEEDED" if code == 0 else "FAILED" if self._failure(index) else "TERMINATED"
            elastic_events.emit(self.options, self.epoch.job, state, rank, code)

    def _serve_timers(self) -> dict[str, str]:
        if os.environ.get("TORCHELASTIC_ENABLE_FILE_TIMER") != "1":
            return {}
        path = os.environ.get(_TIMER_FILE) or os.path.join(tempfile.gettempdir(), f"watchdog_timer_{uuid.uuid4()}")
        self._timers = TimerServer(path, self.options.settings.job_id, max_interval=0.1)
        self._timers.start()
        return {_TIMER_FILE: path}
