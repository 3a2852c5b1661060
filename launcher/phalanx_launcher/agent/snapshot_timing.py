"""`--snapshot-every auto`: the agents choose the step of each snapshot, by the clock.

The workers take no part, so no rank has a collective to match, and snapshots go on when steps slow down.
"""

import asyncio
import contextlib
import math

from phalanx_train.checkpoint.epoch import EpochCheckpointer
from phalanx_train.errors import StaleEpochError
from phalanx_train.ipc.control import CLOSED, OPEN, ControlPage
from phalanx_train.util.aio import Notifier

BUDGET = 0.015  # of training time. The rest of the 2% is for what cannot be timed, such as caches gone cold
FIRST_PAUSE = 1.0  # seconds, while the cost of a snapshot is unknown
_LEAST_PAUSE = 0.25
_VOTE_SECONDS = 0.05  # that a vote is allowed to take before a worker would have to wait for it
_MAX_LEAD = 4  # steps. These may all turn out to be slow ones


def pause_after(cost: float) -> float:
    """The seconds of training to leave between snapshots that each cost `cost` seconds."""
    return max(cost / BUDGET, _LEAST_PAUSE)


def lead_at(steps_a_second: float) -> int:
    """How many steps ahead of the current one to bid, so that the vote is over before the workers get there."""
    return min(math.floor(steps_a_second * _VOTE_SECONDS) + 1, _MAX_LEAD)


class SnapshotTimer:
    """Votes with the other members on the step of each snapshot, for one epoch. The highest bid wins.

    A resumed job waits a whole `pause` first, or a script that always fails at one step would always seal something.
    """

    def __init__(
        self, notifier: Notifier, page: ControlPage, checkpoints: EpochCheckpointer, workers: int, pause: float
    ) -> None:
        self.pause = pause
        self._notifier = notifier
        self._page = page
        self._checkpoints = checkpoints
        self._counters = [page.counters(index) for index in range(workers)]
        self._training = False

    def begin(self) -> None:
        """Start the clock, once a worker has committed its first step."""
        self._training = True
        self._notifier.notify()

    async def chosen(self) -> None:
        """Wait until no vote is under way."""
        await self._notifier.until(lambda: self._page.bid == OPEN)

    async def run(self) -> None:
        """Choose one snapshot after another, until the epoch ends."""
        await self._notifier.until(lambda: self._training)
        with contextlib.suppress(StaleEpochError):
            while True:
                step = await self._choose()
                await self._checkpoints.snapshot_settled(step, lambda: self._page.reached)
                self.pause = pause_after(max(counters.snapshot_cost for counters in self._counters))

    async def _choose(self) -> int:
        page, before = self._page, self._page.reached
        await asyncio.sleep(self.pause)
        lead = lead_at((page.reached - before) / self.pause)
        await self._checkpoints.greatest(0)  # no worker is held up until every member is ready to bid
        try:
            page.bid = CLOSED  # a worker writes its step before it reads this, so none is past the bid
            page.bid = page.reached + lead
            page.due = await self._checkpoints.greatest(page.bid)
        finally:
            page.bid = OPEN
            self._notifier.notify()
        return page.due
