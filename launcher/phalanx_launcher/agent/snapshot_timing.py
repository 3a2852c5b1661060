"""`--snapshot-every auto`: the agents choose the step of each snapshot, by the clock.

The workers take no part, so no rank has a collective to match, and snapshots go on when steps slow down.
"""

import asyncio
import contextlib
import math
import time
from typing import NamedTuple

from phalanx_train.checkpoint.epoch import EpochCheckpointer
from phalanx_train.errors import StaleEpochError
from phalanx_train.ipc.control import CLOSED, OPEN, ControlPage
from phalanx_train.protocol.records import Fault, Job
from phalanx_train.util.aio import Notifier

BUDGET = 0.015  # of training time. The rest of the 2% is for what cannot be timed, such as caches gone cold
FIRST_PAUSE = 1.0  # seconds, while the cost of a snapshot is unknown
_LEAST_PAUSE = 0.25
_REMEMBERED = 4  # faults. The pause goes with the root of their mean gap, so a rough mean is enough
_VOTE_SECONDS = 0.05  # that a vote is allowed to take before a worker would have to wait for it
_MAX_LEAD = 4  # steps. These may all turn out to be slow ones


class SnapshotHistory(NamedTuple):
    """What `auto` has learnt of the job. Members vote on it, so the order of the fields matters."""

    epoch: int = 0  # in which the members last agreed on it; 0 on a spare
    cost: float = 0.0  # seconds that the last snapshot took from training; 0 until one has been taken
    quiet: float = 0.0  # seconds of training since the last fault, or the start
    furthest: int = 0  # the step that the job had reached at that fault
    gaps: tuple[float, ...] = ()  # seconds of training before each of the latest faults


def resumed(history: SnapshotHistory, job: Job) -> SnapshotHistory:
    """The history with the fault, if it was one, that ended the epoch before this.

    A fault counts only if the job got further than at the last. Or else a script that always fails at one step would
    shorten the pause at each restart, and seal something new each time.
    """
    if not job.cause or job.cause.fault is Fault.MOVE or not job.reached or job.reached <= history.furthest:
        return history
    return history._replace(quiet=0.0, furthest=job.reached, gaps=(*history.gaps, history.quiet)[-_REMEMBERED:])


def pause_after(history: SnapshotHistory) -> float:
    """The seconds of training to leave before the next snapshot.

    It is the least that the budget allows, or Young's interval if that is shorter: the one at which snapshots and
    repeated steps together lose least. That grows for as long as no fault comes.
    """
    if not history.cost:
        return FIRST_PAUSE
    between_faults = (sum(history.gaps) + history.quiet) / len(history.gaps) if history.gaps else math.inf
    return max(min(history.cost / BUDGET, math.sqrt(2 * history.cost * between_faults)), _LEAST_PAUSE)


def lead_at(steps_a_second: float) -> int:
    """How many steps ahead of the current one to bid, so that the vote is over before the workers get there."""
    return min(math.floor(steps_a_second * _VOTE_SECONDS) + 1, _MAX_LEAD)


class SnapshotTimer:
    """Votes with the other members on the step of each snapshot, for one epoch. The highest bid wins.

    A resumed job waits a whole pause first, or a script that always fails at one step would always seal something.
    """

    def __init__(
        self,
        notifier: Notifier,
        page: ControlPage,
        checkpoints: EpochCheckpointer,
        job: Job,
        workers: int,
        history: SnapshotHistory,
    ) -> None:
        self._notifier = notifier
        self._page = page
        self._checkpoints = checkpoints
        self._epoch = job.epoch
        self._counters = [page.counters(index) for index in range(workers)]
        self._history = resumed(history, job)  # its `quiet` is as of the epoch's first step
        self._began: float | None = None

    @property
    def history(self) -> SnapshotHistory:
        """What is known by now, for the next epoch's timer."""
        trained = time.monotonic() - self._began if self._began else 0.0
        return self._history._replace(quiet=self._history.quiet + trained)

    def begin(self) -> None:
        """Start the clock, once a worker has committed its first step."""
        self._began = self._began or time.monotonic()
        self._notifier.notify()

    async def chosen(self) -> None:
        """Wait until no vote is under way."""
        await self._notifier.until(lambda: self._page.bid == OPEN)

    async def run(self) -> None:
        """Choose one snapshot after another, until the epoch ends."""
        await self._notifier.until(lambda: self._began)
        with contextlib.suppress(StaleEpochError):
            await self._agree()
            while True:
                step = await self._choose()
                await self._checkpoints.snapshot_settled(step, lambda: self._page.reached)
                self._history = self._history._replace(cost=max(each.snapshot_cost for each in self._counters))

    async def _agree(self) -> None:
        """Take the newest history that any member has. The slowest timer decides, so a spare's own would delay all."""
        mine = self._history
        _, cost, quiet, furthest, *gaps = await self._checkpoints.greatest(*mine[:-1], *mine.gaps)
        self._history = SnapshotHistory(self._epoch, cost, quiet, int(furthest), tuple(gaps))

    async def _choose(self) -> int:
        page, before, pause = self._page, self._page.reached, pause_after(self.history)
        await asyncio.sleep(pause)
        lead = lead_at((page.reached - before) / pause)
        await self._checkpoints.greatest()  # no worker is held up until every member is ready to bid
        try:
            page.bid = CLOSED  # a worker writes its step before it reads this, so none is past the bid
            page.bid = page.reached + lead
            page.due = int((await self._checkpoints.greatest(page.bid))[0])
        finally:
            page.bid = OPEN
            self._notifier.notify()
        return page.due
