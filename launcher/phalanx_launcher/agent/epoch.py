"""One epoch in which this node has ranks: its workers, and all that watches and serves them."""

import asyncio
import contextlib
import logging
import time
from dataclasses import dataclass, field

from phalanx_launcher.agent.handover import Handover
from phalanx_launcher.agent.health.monitor import HealthMonitor
from phalanx_launcher.agent.shutdown import ShutdownHandler
from phalanx_launcher.agent.snapshot_timing import SnapshotHistory, SnapshotTimer
from phalanx_launcher.agent.stragglers import Stragglers
from phalanx_launcher.agent.watchdog import HangWatchdog
from phalanx_launcher.agent.worker_server import EpochContext, WorkerServer
from phalanx_launcher.config.options import Options
from phalanx_launcher.observe.observer import JobObserver
from phalanx_launcher.workers import failures
from phalanx_launcher.workers.group import Workers
from phalanx_launcher.workers.pool import ProcessPool
from phalanx_launcher.zygote.client import Zygote
from phalanx_launcher.zygote.source import makes_state
from phalanx_train.checkpoint.cold.ownership import Ownership
from phalanx_train.checkpoint.service import CheckpointService
from phalanx_train.engine.job_view import JobView
from phalanx_train.engine.rendezvous import Epoch
from phalanx_train.engine.reporter import Reporter
from phalanx_train.errors import StaleEpochError
from phalanx_train.ipc.control import ControlPage
from phalanx_train.protocol.lifecycle import StopWorkers, WorkersView
from phalanx_train.protocol.records import Failure, Fault
from phalanx_train.util.aio import Tasks

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class AgentParts:
    """The parts of an agent that outlast an epoch, and that each epoch uses."""

    options: Options
    view: JobView
    reporter: Reporter
    tasks: Tasks  # these end when the agent leaves
    page: ControlPage
    zygote: Zygote
    pool: ProcessPool
    worker_server: WorkerServer
    health: HealthMonitor
    shutdown: ShutdownHandler
    observer: JobObserver
    checkpoints: CheckpointService
    ownership: Ownership | None  # None without a cold tier
    stragglers: Stragglers


@dataclass
class EpochHistory:
    """What one epoch on this node leaves for the next."""

    attempts: int = 0  # how often workers were started. It numbers their log folders
    stopped: int = -1  # the last epoch whose workers were stopped here
    stop_began: float = 0.0
    stop_ended: float = 0.0
    snapshots: SnapshotHistory = field(default_factory=SnapshotHistory)
    told_of_replicas: bool = False


class RunningEpoch:
    """Starts, fences and stops one epoch's workers. When to do each is for `protocol.lifecycle` to say."""

    def __init__(self, parts: AgentParts, history: EpochHistory, epoch: Epoch) -> None:
        view, reporter, page, job = parts.view, parts.reporter, parts.page, epoch.job
        self._parts = parts
        self._history = history
        self._job = job
        self._is_fenced = False
        self._tasks = Tasks(reporter.fail)
        if history.stopped == job.epoch - 1:
            self._recovery = parts.observer.recovery(job, epoch.ranks, history.stop_began, history.stop_ended)
        else:
            self._recovery = parts.observer.recovery(job, epoch.ranks, view.seen.since, None)
        page.begin()
        self._checkpoints = checkpoints = parts.checkpoints.enter(job, page.record_effort)
        self._snapshot_timer = SnapshotTimer(view.notifier, page, checkpoints, job, len(epoch.ranks), history.snapshots)
        self._handover = Handover(view, reporter, page, checkpoints, parts.shutdown)
        self._workers = Workers(parts.options, epoch, parts.zygote, parts.pool, view.notifier, parts.health.gpu_fault)
        self._context = EpochContext(
            epoch=job.epoch,
            ranks=epoch.ranks,
            checkpoints=checkpoints,
            passed=self._recovery.passed,
            fatal=self._abort,
            crashed=self._on_crash,
            snapshot_timer=self._snapshot_timer,
            job=job,
            admit=self._handover.admit,
            raised=self._workers.on_cold_error,
        )
        self._recovery.first_step = lambda: self._context.first_step
        self._recovery.workers = lambda: parts.pool.starts(job.epoch, epoch.ranks)
        self._watchdog = HangWatchdog(
            view, reporter, parts.tasks, job, page, parts.zygote, self._has_state, parts.options.expects_state
        )

    @property
    def state(self) -> WorkersView:
        """What the lifecycle needs to know of the workers."""
        return WorkersView(
            stateful=self._is_stateful(),
            recoverable=self._parts.pool.is_recoverable and (self._is_stateful() or self._parts.options.expects_state),
            failed=self._workers.failed,
            raised=bool(self._parts.zygote.raised),
            member_accused=self._parts.view.has_accused_member,
            fenced=self._is_fenced,
        )

    def start(self) -> None:
        """Start the workers in the background, and watch them."""
        self._parts.worker_server.context = self._context
        self._tasks.spawn(self._supervise())
        self._tasks.spawn(self._handover.run(self._has_state))
        self._tasks.spawn(self._parts.stragglers.run(self._job))
        self._tasks.spawn(self._workers.watch_exits(self._is_stateful))
        if self._job.spec.snapshot_every is None:
            self._tasks.spawn(self._snapshot_timer.run())

    def fence(self) -> None:
        """Make the workers' next collective or `commit()` fail."""
        self._parts.page.fence(self._job.epoch)
        self._is_fenced = True

    async def stop(self, action: StopWorkers) -> None:
        """End the workers, and put in the agent's record how far they came and which failed first."""
        parts, history, shutdown = self._parts, self._history, self._parts.shutdown
        await self._tasks.close()
        began, stateful, marks = time.monotonic(), self._is_stateful(), self._watchdog.marks
        if action.fenced:
            if action.failed and (failure := self._workers.first_failure()):
                self._blame(failure)
            await self._watchdog.report_hang()
        else:
            self._handover.release_workers()
        await self._checkpoints.close()
        # A script with its own handler has the whole timeout, as under torchrun.
        may_save = action.signal is not None and parts.page.has_handler(action.signal)
        await self._workers.stop(
            action, lambda: shutdown.is_repeated if may_save else shutdown.in_a_hurry, self._blamed()
        )
        # The worker that failed first may be one that had not yet ended.
        if action.fenced and (failure := self._workers.first_failure()) and not failure.echo:
            self._blame(failure)
        parts.worker_server.context = None
        parts.reporter.workers_ended(parts.page.reached, marks, stateful)
        history.stopped, history.stop_began, history.stop_ended = self._job.epoch, began, time.monotonic()
        history.snapshots = self._snapshot_timer.history
        self._recovery.report(complete=parts.view.record.done == self._job.epoch)

    async def _supervise(self) -> None:
        """Start the workers, and report when the node is ready and when they have all succeeded."""
        parts, history, workers, notifier = self._parts, self._history, self._workers, self._parts.view.notifier
        if parts.ownership:
            await parts.ownership.confirmed(self._job)
        history.attempts += 1
        await workers.start(history.attempts - 1)
        watching = self._tasks.spawn(self._watchdog.run())
        self._recovery.spawned()
        await notifier.until(lambda: self._checkpoints.has_shards)
        if self._job.on_trial and not self._job.stateful:
            parts.reporter.expects_state(await asyncio.to_thread(makes_state, parts.options.command))
            self._tasks.spawn(self._look_for_state())
        parts.reporter.ready(self._job.epoch)
        if not history.told_of_replicas:
            await notifier.until(lambda: self._has_state() or workers.succeeded)
            history.told_of_replicas = True
            job = parts.view.job
            if self._has_state() and (agents := len(job.members) + len(job.keepers)) < job.spec.replicas:
                log.warning("each shard has %d of %d copies, until more agents join", agents, job.spec.replicas)
        await notifier.until(lambda: workers.succeeded)
        watching.cancel()
        steps = [parts.page.counters(index).mark[0] for index in range(len(self._context.ranks))]
        with contextlib.suppress(StaleEpochError):
            if problem := await self._checkpoints.drain(steps):
                self._abort(problem)
            else:
                parts.reporter.done(self._job.epoch)

    async def _look_for_state(self) -> None:
        """The source may show a `State` that is never made, or hide one that is."""
        reporter, notifier = self._parts.reporter, self._parts.view.notifier
        if not await notifier.until(self._has_state, self._job.spec.join_timeout):
            reporter.expects_state(False)
            await notifier.until(self._has_state)
        reporter.expects_state(True)

    def _has_state(self) -> bool:
        return bool(self._context.present)

    def _is_stateful(self) -> bool:
        return self._job.stateful or self._has_state()

    def _blamed(self) -> dict[int, str]:
        """By local rank: what a worker has done to end the epoch."""
        ranks, view = self._context.ranks, self._parts.view
        return {
            ranks.index(failure.rank): "it hung" if cause.fault is Fault.HANG else "its failure ended the epoch"
            for cause in (view.record.cause, view.job.cause)
            if cause and cause.epoch == self._job.epoch and (failure := cause.failure)
            if failure.rank in ranks and not failure.echo
        }

    def _blame(self, failure: Failure) -> None:
        self._parts.reporter.blame(self._watchdog.mark_overdue(failure), failures.describe(failure))

    def _abort(self, message: str) -> None:
        self._parts.reporter.propose(Fault.REFUSAL if self._parts.view.job.on_trial else Fault.ABORT, message)

    def _on_crash(self, rank: int, message: str) -> None:
        self._parts.reporter.blame(Failure(rank, 1, time.time(), message=message), f"rank {rank}: {message}")
