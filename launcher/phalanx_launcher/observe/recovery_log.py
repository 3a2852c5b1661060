"""The agent's log lines about its job: recoveries, what it waits for, and the verdict."""

import logging
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal

from phalanx_launcher.observe.events import WorkerStart
from phalanx_train.engine.job_view import JobView
from phalanx_train.protocol.records import START, Job, Phase

log = logging.getLogger(__name__)

_TIMEOUT = 1.0  # seconds of waiting that are not worth a line
HAS_EVENT = "phalanx_has_event"  # marks a log record that the event log must not copy

_SLOW_SET_UP = 3.0  # seconds of a recovery, from which on the decorator is worth a line
_ORIGINS = {"survivor": "stayed", "standby": "came from a standby", "new": "started anew"}

Milestone = Literal["spawn", "start", "restore", "first step"]
"""How far a worker has come: it is forked, has begun to make its State, has restored it, or has committed a step."""


@dataclass(frozen=True)
class Timing:
    """One recovery, as this node saw it."""

    job: Job
    complete: bool
    seconds: float
    phases: dict[str, float]  # seconds, in order
    step: int | None  # that was restored; None without a State
    lost: int | None  # steps; None if that is unknown
    workers: tuple[WorkerStart, ...] = ()  # none unless the script has a `recoverable` function

    @property
    def advice(self) -> str:
        """A line that suggests the decorator, if the script's set-up took most of the recovery; or else ""."""
        set_up = self.phases.get("start", 0.0)
        if self.workers or self.step is None or not self.complete or set_up < max(self.seconds / 2, _SLOW_SET_UP):
            return ""
        return (
            f"the script's set-up took {set_up:.1f} s of that recovery. To run it only once, put the code from "
            "init_process_group on in a function under @phalanx.recoverable"
        )


class RecoveryTimer:
    """Times one recovery on this node, and reports it in one line."""

    def __init__(self, job: Job, ranks: range, learnt_at: float, stopped_at: float | None) -> None:
        self.first_step: Callable[[], int] = lambda: 0
        self.on_phase: Callable[[Milestone], None] = lambda _: None  # once every rank here has passed it
        self.on_report: Callable[[Timing], None] = lambda _: None
        self.workers: Callable[[], tuple[WorkerStart, ...]] = tuple
        self._job = job
        self._ranks = ranks
        self._started = learnt_at
        self._ends = {"stop": max(stopped_at or learnt_at, learnt_at), "plan": time.monotonic()}
        self._passed: defaultdict[str, set[int]] = defaultdict(set)
        self._reported = job.cause is None  # the first epoch of a run recovers from nothing

    @property
    def step(self) -> int:
        """The step that the epoch restores."""
        return self._job.restore.step or self.first_step()

    def spawned(self) -> None:
        """Note that the workers are forked.

        That ends the recovery of a script without a State, which reports no more.
        """
        self.on_phase("spawn")
        if not self._job.stateful:
            self._ends["start"] = time.monotonic()
            self.report(complete=True)

    def passed(self, rank: int, phase: Milestone) -> None:
        """Note that a rank has finished a phase. The phase ends when all of this node's ranks have."""
        self._passed[phase].add(rank)
        if len(self._passed[phase]) == len(self._ranks):
            self._ends[phase] = time.monotonic()
            self.on_phase(phase)
            if phase == "first step":
                self.report(complete=True)

    def report(self, *, complete: bool) -> None:
        """Log the recovery and call `on_report`, once. It is not `complete` if the epoch ended first."""
        if self._reported:
            return
        self._reported = True
        job, step, phases, last = self._job, self.step, {}, self._started
        seconds = time.monotonic() - self._started
        for phase, end in self._ends.items():
            phases[phase], last = end - last, end
        lost = None if job.reached is None or not job.stateful else max(job.reached - step, 0)
        tier = " in the cold tier" if job.restore == START else ""
        origin = f"step {step}{tier}" if step else "the start"
        loss = f"{'an unknown number of' if lost is None else lost} step{'' if lost == 1 else 's'} lost"
        restored = f" from {origin}, {loss}" if job.stateful else ""
        outcome = "recovered in" if complete else "recovery cut short after"
        log.warning(
            "%s %.2f s: RRP epoch %d%s, restart count %d; cause: %s [%s]%s",
            *(outcome, seconds, job.epoch, restored, job.restarts.count, job.cause),
            ", ".join(f"{phase} {took:.3f}" for phase, took in phases.items()),
            "".join(f"; {each}" for each in describe_workers(self.workers())),
            extra={HAS_EVENT: True},
        )
        self.on_report(Timing(job, complete, seconds, phases, step if job.stateful else None, lost, self.workers()))


def describe_workers(workers: Iterable[WorkerStart]) -> list[str]:
    """Which ranks stayed, and why the others did not: one phrase for each set of ranks that fared alike."""
    alike = defaultdict(list)
    for each in workers:
        alike[each.origin, each.why].append(str(each.rank))
    return [f"rank{'s' * (len(ranks) > 1)} {', '.join(ranks)} {fate(*key)}" for key, ranks in alike.items()]


def fate(origin: str, why: str) -> str:
    """Where a rank's worker came from, and why the one before it did not stay."""
    return _ORIGINS.get(origin, origin) + (why and f", since {why}")


def headline(job: Job, reached: int = 0) -> str:
    """A job's verdict, in one line. `reached` is the last step that is known to have been committed."""
    if job.phase is Phase.STOPPED:
        unsaved = f" at step {reached}, which is not saved: there is no --cold-dir"
        return f"the job was {job.reason}" + (unsaved if reached and job.spec.cold_every is None else "")
    when = f"in RRP epoch {job.epoch}, restart count {job.restarts.count}"
    return f"the job succeeded {when}" if job.phase is Phase.SUCCEEDED else f"the job failed {when}: {job.reason}"


async def log_status(view: JobView) -> None:
    """Say what the job waits for, and when this node is a spare."""
    last_line = ""
    while True:
        job = view.job
        line = ""
        if job.phase is Phase.WAITING:
            if await view.changed(job, _TIMEOUT):
                continue
            line = f"waiting: {job.reason}" + (f" (after {job.cause})" if job.cause else "")
        elif job.phase.active:
            line = job.placed and f"placed {job.placed}" if view.me in job.members else "standing by as a spare"
        elif job.phase is Phase.PLAN:
            line = last_line
        if line and line != last_line:
            log.info("%s", line)
        last_line = line
        await view.changed(job)
