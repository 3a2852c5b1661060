"""A member's part in a planned move or a stop: it has its workers halt after the step that the engine names."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass

from phalanx_launcher.agent.shutdown import ShutdownHandler
from phalanx_train.checkpoint.epoch import EpochCheckpointer
from phalanx_train.engine.job_view import JobView
from phalanx_train.engine.reporter import Reporter
from phalanx_train.ipc.control import CLOSED, HOLD, OPEN, PASS, ControlPage
from phalanx_train.protocol.records import Checkpoint

log = logging.getLogger(__name__)

_SIGNAL_TIME = 1.0  # seconds for a signal to reach halted workers, before they may go on


@dataclass(eq=False)
class Handover:
    """Works the control page's gate, at which workers wait in `commit()`, for one epoch."""

    view: JobView
    reporter: Reporter
    page: ControlPage
    checkpoints: EpochCheckpointer
    shutdown: ShutdownHandler

    def __post_init__(self) -> None:
        self._notifier = self.view.notifier
        self._epoch = self.view.epoch

    async def run(self, has_state: Callable[[], bool]) -> None:
        """Wait for a planned move or a stop, and halt the workers for it."""
        async with asyncio.TaskGroup() as group:
            group.create_task(self._watch_for_stop())
            group.create_task(self._move(has_state))

    async def admit(self, halted: bool) -> bool:
        """Return when a worker may go on; or, with False, when it never will."""
        page = self.page
        await self._notifier.until(
            lambda: page.over >= self._epoch or (page.gate == OPEN if halted else page.gate != CLOSED)
        )
        return page.over < self._epoch

    def release_workers(self) -> None:
        """Let halted workers go on, since they are about to get a signal and their handlers must be able to run."""
        self.page.sigterm = PASS
        asyncio.get_running_loop().call_later(_SIGNAL_TIME, self._open)  # a relaunch would repeat any step they began

    async def _watch_for_stop(self) -> None:
        view, shutdown = self.view, self.shutdown
        await self._notifier.until(lambda: shutdown.signals or view.job.stop)
        self.page.sigterm = HOLD
        await self._notifier.until(lambda: view.job.stop)
        if view.job.spec.cold_every is None or not self.page.has_trained:  # there is nothing to save
            shutdown.stop_now()
        else:
            log.info("stopping after the current step, for %s; a second signal stops at once", view.job.stop)

    async def _move(self, has_state: Callable[[], bool]) -> None:
        view, page = self.view, self.page
        await self._notifier.until(lambda: view.job.move and not (view.is_over or self.shutdown.stopping))
        move = view.job.move
        assert move
        if not move.stop:
            log.info("handing over: %s: %s", move.node, move.detail)
        if has_state():
            # A worker that has found the gate open had written its step before, so none is past the bid.
            page.gate = CLOSED
            self.reporter.bid(Checkpoint(self._epoch, page.reached + 1))
            await self._notifier.until(self._named_step)
            page.gate = step = self._named_step()
            self.checkpoints.hurry()
            self._notifier.notify()
            if not (sealer := self.checkpoints.sealer):
                return
            sealer.halt_after(step)
            await self._notifier.until(lambda: sealer.has_settled(step))
        self.reporter.hand_over(move.node, move.detail)

    def _open(self) -> None:
        if self.view.epoch == self._epoch:
            self.page.gate = OPEN
            self._notifier.notify()

    def _named_step(self) -> int:
        job = self.view.job
        return (job.epoch == self._epoch and job.move and job.move.step) or 0
