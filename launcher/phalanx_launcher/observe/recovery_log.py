"""What an agent tells the user as its job goes along."""

import logging
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from phalanx_train.engine.job_view import JobView
from phalanx_train.protocol.records import START, Job, Phase

log = logging.getLogger(__name__)

_TIMEOUT = 1.0  # seconds of waiting that are not worth a line
HAS_EVENT = "phalanx_has_event"  # marks a log record whose news the event log has in a form of its own


@dataclass(frozen=True)
class Timing:
    """One recovery, as this node saw it."""

    job: Job
    complete: bool
    seconds: float
    phases: dict[str, float]  # seconds, in order
    step: int | None  # that was restored; None without a State
    lost: int | None  # steps; None if that is unknown


class RecoveryTimer:
    """Times one recovery on this node, and reports it in one line."""

    def __init__(self, job: Job, ranks: range, learnt_at: float, stopped_at: float | None) -> None:
        self.first_step: Callable[[], int] = lambda: 0
        self.on_phase: Callable[[str], None] = lambda _: None  # "spawn", or one that every rank here has passed
        self.on_report: Callable[[Timing], None] = lambda _: None
        self._job = job
        self._ranks = ranks
        self._started = learnt_at
        self._ends = {"stop": max(stopped_at or learnt_at, learnt_at), "plan": time.monotonic()}
        self._passed: defaultdict[str, set[int]] = defaultdict(set)
        self._reported = job.cause is None  # the first epoch of a run recovers from nothing

    @property
    def step(self) -> int:
        """That the epoch restores."""
        return self._job.restore.step or self.first_step()

    def spawned(self) -> None:
        """A script without a State says nothing more, so this is as far as its recovery can be seen."""
        self.on_phase("spawn")
        if not self._job.stateful:
            self._ends["start"] = time.monotonic()
            self.report(complete=True)

    def passed(self, rank: int, phase: str) -> None:
        self._passed[phase].add(rank)
        if len(self._passed[phase]) == len(self._ranks):
            self._ends[phase] = time.monotonic()
            self.on_phase(phase)
            if phase == "first step":
                self.report(complete=True)

    def report(self, *, complete: bool) -> None:
        if self._reported:
            return
        self._reported = True
        job, step, phases, last = self._job, self.step, {}, self._started
        seconds = time.monotonic() - self._started
        for phase, end in self._ends.items():
            phases[phase], last = end - last, end
        lost = None if job.reached is None or not job.stateful else max(job.reached - step, 0)
        origin = f"step {step}{' in the cold tier' * (job.restore == START)}" if step else "the start"
        loss = f"{'an unknown number of' if lost is None else lost} step{'' if lost == 1 else 's'} lost"
        outcome = "recovered in" if complete else "recovery cut short after"
        log.warning(
            "%s %.2f s: RRP epoch %d%s, restart count %d; cause: %s [%s]",
            *(outcome, seconds, job.epoch, f" from {origin}, {loss}" * job.stateful, job.restarts.count, job.cause),
            ", ".join(f"{phase} {took:.3f}" for phase, took in phases.items()),
            extra={HAS_EVENT: True},
        )
        self.on_report(Timing(job, complete, seconds, phases, step if job.stateful else None, lost))


def headline(job: Job, reached: int = 0) -> str:
    """A job's verdict, in one line. `reached` is the last step that is known to have been committed."""
    if job.phase is Phase.STOPPED:
        unsaved = f" at step {reached}, which is not saved: there is no --cold-dir"
        return f"the job was {job.reason}" + (unsaved if reached and job.spec.cold_every is None else "")
    when = f"in RRP epoch {job.epoch}, restart count {job.restarts.count}"
    return f"the job succeeded {when}" if job.phase is Phase.SUCCEEDED else f"the job failed {when}: {job.reason}"


async def log_status(view: JobView) -> None:
    """Say what the job waits for, and when this node is a spare."""
    said = ""
    while True:
        job = view.job
        news = ""
        if job.phase is Phase.WAITING:
            if await view.changed(job, _TIMEOUT):
                continue
            news = f"waiting: {job.reason}" + (f" (after {job.cause})" if job.cause else "")
        elif job.phase.active:
            news = job.placed and f"placed {job.placed}" if view.me in job.members else "standing by as a spare"
        elif job.phase is Phase.PLAN:
            news = said
        if news and news != said:
            log.info("%s", news)
        said = news
        await view.changed(job)
