"""A member's part in a planned move: it has its workers halt after the step that the engine names."""

import logging
from collections.abc import Callable

from phalanx_train.checkpoint.epoch import EpochPlane
from phalanx_train.engine.membership import Membership
from phalanx_train.protocol.records import Checkpoint
from phalanx_train.worker.control import CLOSED, OPEN, ControlPage

log = logging.getLogger(__name__)


class Handover:
    def __init__(self, membership: Membership, page: ControlPage, plane: EpochPlane) -> None:
        self._membership = membership
        self._bell = membership.bell
        self._epoch = membership.epoch
        self._page = page
        self._plane = plane

    async def run(self, has_state: Callable[[], bool]) -> None:
        membership, page = self._membership, self._page
        await self._bell.until(lambda: membership.job.move and not membership.is_over)
        move = membership.job.move
        assert move
        log.info("handing over: %s: %s", move.node, move.detail)
        if has_state():
            # A worker that has found the gate open had written its step before, so none is past the bid.
            page.gate = CLOSED
            membership.presence.update(bid=Checkpoint(self._epoch, page.reached + 1))
            await self._bell.until(self._named_step)
            page.gate = step = self._named_step()
            self._plane.hurry()
            self._bell.ring()
            if not (sealer := self._plane.sealer):
                return
            sealer.last_step = step
            await self._bell.until(lambda: sealer.has_settled(step))
        membership.hand_over(move.node, move.detail)

    async def admit(self, halted: bool) -> bool:
        """Return when a worker may go on; or, with False, when it never will."""
        page = self._page
        await self._bell.until(
            lambda: page.over >= self._epoch or (page.gate == OPEN if halted else page.gate != CLOSED)
        )
        return page.over < self._epoch

    def call_off(self) -> None:
        """The job is stopping, and its workers' handlers must be able to run."""
        self._page.gate = OPEN
        self._bell.ring()

    def _named_step(self) -> int:
        job = self._membership.job
        return (job.epoch == self._epoch and job.move and job.move.step) or 0
