"""Starts the standbys that run a script's set-up themselves, and gives standbys up when they are in the way."""

import asyncio
import logging
import os
from dataclasses import dataclass

from phalanx_launcher.config.options import Options
from phalanx_launcher.util.processes import is_alive
from phalanx_launcher.workers.environment import environment, launch_of
from phalanx_launcher.workers.pool import Pooled, ProcessPool
from phalanx_train.checkpoint.vault import memory_room
from phalanx_train.compat import linux
from phalanx_train.engine.job_view import JobView
from phalanx_train.ipc.control import ControlPage
from phalanx_train.ipc.link import OF_SIZE
from phalanx_train.protocol.records import Phase
from phalanx_train.protocol.survivors import MEMORY_SHARE

log = logging.getLogger(__name__)

_INTERVAL = 0.5  # seconds between looks
_LAST_OUTPUT = 300  # bytes of a failed standby's output that are shown


@dataclass(eq=False)
class Standbys:
    """Keeps a standby for each local rank of a spare, and one on a member whose workers cannot fork their own."""

    options: Options
    view: JobView
    pool: ProcessPool
    page: ControlPage

    def __post_init__(self) -> None:
        self._outputs: dict[Pooled, int] = {}  # of each standby that is in its set-up
        self._given_up_in = 0  # the last epoch in which a standby failed, or memory ran short
        self._were_ready = False

    async def run(self) -> None:
        """Start and end standbys until cancelled."""
        view, pool = self.view, self.pool
        await view.notifier.until(lambda: pool.is_recoverable)
        while True:
            await asyncio.sleep(_INTERVAL)
            if view.job.phase is Phase.RUN and view.is_member == bool(pool.workers):
                self._follow_set_ups()
                pool.refresh(view.job)
                if self._is_unwanted() or self._is_short_of_memory():
                    for each in self._waiting():
                        pool.dismiss(each)
                elif self._given_up_in != view.job.epoch:
                    if self.page.has_trained or not view.is_member:
                        pool.fork_ahead()
                    if self.options.is_recoverable:
                        await self._start_missing()

    def _waiting(self) -> list[Pooled]:
        return [each for each in self.pool.processes.values() if not each.has_rank]

    def _is_unwanted(self) -> bool:
        """Whether this is a spare that the job will not use, whose GPUs should be free."""
        view, record = self.view, self.view.record
        is_barred = any(each.node == view.me.node for each in view.job.barred)
        return not view.is_member and bool(is_barred or record.cordoned or record.suspect or record.leaving)

    def _is_short_of_memory(self) -> bool:
        sizes = [each.waiting.private_bytes for each in self._waiting() if each.waiting]
        if is_short := self.view.is_member and bool(sizes) and memory_room(0) < max(sizes):
            self._given_up_in = self.view.job.epoch
            log.warning("ending this node's standbys, since memory is short")
        return is_short

    async def _start_missing(self) -> None:
        view, waiting = self.view, self._waiting()
        if view.is_member:
            if not waiting and self.page.has_trained and all(map(self._can_be_any, self.pool.workers)):
                await self._start(None)
            return
        for local_rank in set(range(view.me.workers)) - {each.state.local_rank for each in waiting}:
            await self._start(local_rank)
        are_ready = len(waiting) >= view.me.workers and all(each.waiting for each in waiting)
        if are_ready and not self._were_ready:
            log.info("standbys have run the set-up")
        self._were_ready = are_ready

    def _can_be_any(self, worker: Pooled) -> bool:
        """Whether a standby that has run this worker's set-up could take any rank, and there is memory for one."""
        options, waiting = self.options, worker.waiting
        is_local = options.cpus or options.devices or worker.launch.command != list(options.command)
        if not (waiting and worker.connection) or is_local or waiting.is_bound or waiting.has_started_cuda:
            return False
        return worker.state.assumed.keys() <= set(OF_SIZE) and waiting.private_bytes <= memory_room(0) * MEMORY_SHARE

    async def _start(self, local_rank: int | None) -> None:
        """Its variables are placeholders: the last node's, lest a program that it starts take itself for rank 0."""
        options, job, pool, index = self.options, self.view.job, self.pool, local_rank or 0
        env = environment(options, job, len(job.members) - 1, index, self.view.me.workers)
        output = linux.memfd_create("phalanx-standby")
        launch = launch_of(options, job, index, env, *[f"/proc/{os.getpid()}/fd/{output}"] * 2)
        with pool.spawning():
            pid = await pool.zygote.stand_by(launch)
            if pid and (standby := pool.add(pid, launch, local_rank, has_rank=False)):
                self._outputs[standby] = output
                standby.set_idle(True)
                if self.view.job.generation != job.generation:
                    pool.dismiss(standby)
            else:
                os.close(output)

    def _follow_set_ups(self) -> None:
        for standby, output in list(self._outputs.items()):
            is_kept = self.pool.processes.get(standby.state.pid) is standby
            has_failed = is_kept and not standby.has_rank and not standby.waiting and not is_alive(standby.process)
            if has_failed:
                self._given_up_in = self.view.job.epoch
                last = os.pread(output, _LAST_OUTPUT, max(os.fstat(output).st_size - _LAST_OUTPUT, 0))
                line = last.decode(errors="replace").strip().rpartition("\n")[2]
                log.warning("a standby ended in the script's set-up%s", line and f": {line!r}")
            if has_failed or standby.waiting or not is_kept:
                os.close(self._outputs.pop(standby))
