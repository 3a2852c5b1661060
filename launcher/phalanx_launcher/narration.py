"""What an agent tells the user as its job goes along."""

import logging
import time
from collections import defaultdict
from collections.abc import Callable

from phalanx_train.engine.membership import Membership
from phalanx_train.protocol.records import START, Job, Phase

log = logging.getLogger(__name__)

_PATIENCE = 1.0  # seconds of waiting that are not worth a line


class Recovery:
    """Times one recovery on this node, and reports it in one line."""

    def __init__(self, job: Job, ranks: range, learnt_at: float, stopped_at: float | None) -> None:
        self.first_step: Callable[[], int] = lambda: 0
        self._job = job
        self._ranks = ranks
        self._started = learnt_at
        self._ends = {"stop": max(stopped_at or learnt_at, learnt_at), "plan": time.monotonic()}
        self._passed: defaultdict[str, set[int]] = defaultdict(set)
        self._reported = job.cause is None  # the first epoch of a run recovers from nothing

    def spawned(self) -> None:
        """A script without a State says nothing more, so this is as far as its recovery can be seen."""
        if not self._job.stateful:
            self._ends["start"] = time.monotonic()
            self.report("recovered in")

    def passed(self, rank: int, phase: str) -> None:
        self._passed[phase].add(rank)
        if len(self._passed[phase]) == len(self._ranks):
            self._ends[phase] = time.monotonic()
            if phase == "first step":
                self.report("recovered in")

    def report(self, outcome: str) -> None:
        if self._reported:
            return
        self._reported = True
        job, phases, last = self._job, [], self._started
        for phase, end in self._ends.items():
            phases.append(f"{phase} {end - last:.3f}")
            last = end
        step = job.restore.step or self.first_step()
        lost = "an unknown number of" if job.reached is None else max(job.reached - step, 0)
        origin = f"step {step}{' in the cold tier' * (job.restore == START)}" if step else "the start"
        state = f" from {origin}, {lost} step{'' if lost == 1 else 's'} lost" if job.stateful else ""
        log.warning(
            "%s %.2f s: epoch %d%s, restart count %d; cause: %s [%s]",
            *(outcome, time.monotonic() - self._started, job.epoch, state, job.restarts.count, job.cause),
            ", ".join(phases),
        )


async def narrate(membership: Membership) -> None:
    """Say what the job waits for, and when this node is a spare."""
    said = ""
    while True:
        job = membership.job
        news = ""
        if job.phase is Phase.WAITING:
            if await membership.bell.until(lambda: membership.job is not job, _PATIENCE):  # noqa: B023
                continue
            news = f"waiting: {job.reason}" + (f" (after {job.cause})" if job.cause else "")
        elif job.phase.active:
            news = job.placed and f"placed {job.placed}" if membership.me in job.members else "standing by as a spare"
        elif job.phase is Phase.PLAN:
            news = said
        if news and news != said:
            log.info("%s", news)
        said = news
        await membership.bell.until(lambda: membership.job is not job)  # noqa: B023
