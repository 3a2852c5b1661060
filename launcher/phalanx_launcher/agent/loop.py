"""The agent: it meets the job's other agents, runs this node's workers in each epoch, and stops them."""

import asyncio
import contextlib
import itertools
import logging
import os
import signal
import time
from dataclasses import dataclass

from phalanx_launcher.agent.handover import Handover
from phalanx_launcher.agent.health.monitor import HealthMonitor
from phalanx_launcher.agent.preloader import Preloader
from phalanx_launcher.agent.relay import Relay
from phalanx_launcher.agent.shutdown import HandedOverError, ShutdownHandler
from phalanx_launcher.agent.snapshot_timing import FIRST_PAUSE, SnapshotTimer
from phalanx_launcher.agent.stragglers import Stragglers
from phalanx_launcher.agent.watchdog import HangWatchdog
from phalanx_launcher.agent.worker_server import EpochContext, WorkerServer
from phalanx_launcher.config.options import Options
from phalanx_launcher.observe import elastic_events
from phalanx_launcher.observe.observer import JobObserver, Observer
from phalanx_launcher.observe.recovery_log import RecoveryTimer, headline, log_status
from phalanx_launcher.workers import failures
from phalanx_launcher.workers.group import Workers
from phalanx_launcher.zygote.client import Zygote
from phalanx_launcher.zygote.messages import ZygoteConfig
from phalanx_launcher.zygote.source import ScriptSource
from phalanx_launcher.zygote.starter import Starter
from phalanx_launcher.zygote.worker import can_interpret
from phalanx_train.checkpoint.cold.ownership import Ownership
from phalanx_train.checkpoint.service import CheckpointService
from phalanx_train.checkpoint.vault import Vault
from phalanx_train.engine.client import JobClient
from phalanx_train.engine.job_view import JobView
from phalanx_train.engine.membership import Membership
from phalanx_train.engine.rendezvous import Epoch
from phalanx_train.engine.reporter import Reporter
from phalanx_train.errors import ExitCode, PhalanxError, StaleEpochError, SupersededError, UnfitError
from phalanx_train.ipc.control import ControlPage
from phalanx_train.net.address import is_loopback
from phalanx_train.net.peers import PeerServer
from phalanx_train.protocol.records import Failure, Fault, Job
from phalanx_train.util.aio import Tasks

log = logging.getLogger(__name__)


def run_agent(options: Options, starter: Starter) -> ExitCode:
    async def main() -> ExitCode:
        return await Agent(options, starter).run()

    return asyncio.run(main())


class Agent:
    """The agent's whole life: what it sets up before it joins its job, and how it leaves."""

    def __init__(self, options: Options, starter: Starter) -> None:
        settings = options.settings
        self._options = options
        vault, health = Vault(), HealthMonitor(options.health_check, options.health_interval)
        self._client = JobClient(settings, vault, health.check)
        self._runtime = self._client.runtime
        worker_server = WorkerServer(starter.socket_name, starter.page, settings.spec.snapshot_every, options.fence)
        self._warm = options.warm_start and can_interpret(options.command)
        prologue = ScriptSource(options.command[2:]).prologue() if self._warm else {}
        config = ZygoteConfig(self._warm, options.fence, os.environ.get("OMP_NUM_THREADS"), prologue)
        zygote = Zygote(self._runtime.notifier, starter, config)
        self._node = Node(vault, health, starter.page, worker_server, zygote)
        self._shutdown = ShutdownHandler(self._runtime, options.torchrun.shutdown_timeout)
        self._signals = self._shutdown.signals
        _ = options.expects_state  # cached now, since reading the source would hold up the loop later
        self._observer = Observer(options)
        self._pod = None
        if options.pod:
            from phalanx_launcher.k8s.pod_hooks import PodHooks  # it imports lightkube, which is slow

            self._pod = PodHooks(options.pod, self._client)
        self._error = ""

    async def run(self) -> ExitCode:
        """Take part in the job until it ends or this agent has to go, and return the exit code."""
        exit_code = ExitCode.FAILURE
        try:
            exit_code = await self._take_part()
        finally:
            if self._pod:
                exit_code = self._pod.close(exit_code, self._error, bool(self._signals))
            self._observer.close(exit_code, self._client.view())
        return exit_code

    async def _take_part(self) -> ExitCode:
        """However this agent's part ends, a bug of its own included, it saves what it holds before it leaves."""
        runner = None
        try:
            try:
                runner = await self._join()
                exit_code = await runner.run()
            except PhalanxError as error:
                exit_code = self._report_error(error)
            finally:
                if unsaved := await runner.archive() if runner else "":
                    log.error("error: %s", unsaved)
                    self._error = "; ".join(filter(None, [self._error, unsaved]))
            if runner and exit_code is ExitCode.SUCCESS:
                runner.report_success(is_saved=not unsaved)
            return ExitCode.INFRASTRUCTURE if unsaved else exit_code
        finally:
            if runner:
                await runner.release()
            await self._leave()

    async def _join(self) -> "JobRunner":
        node, tasks = self._node, self._runtime.tasks
        for number in (signal.SIGUSR1, signal.SIGUSR2):
            asyncio.get_running_loop().add_signal_handler(number, node.zygote.forward, number)
        for number in self._options.signals:
            asyncio.get_running_loop().add_signal_handler(number, self._shutdown.on_signal, number)
        tasks.spawn(self._shutdown.run())
        tasks.spawn(node.zygote.run())
        tasks.spawn(node.zygote.kill_if_stopped(self._options.settings.spec.lease_ttl))
        tasks.spawn(node.worker_server.run(tasks))
        if self._pod:
            tasks.spawn(self._pod.run())
            await self._pod.wait_for_node()
        membership = await self._client.join()
        view, server = membership.view, self._client.link.server
        self._announce(view)
        self._shutdown.follow(view, membership.reporter, serves_store=bool(server))
        observer = self._observer.follow(view, membership.store, tasks, node.page)
        runner = JobRunner(self._options, node, membership, self._shutdown, observer)
        preloader = Preloader(view, node.zygote)
        membership.start(runner.serve, preloader.serve, Relay(view, server, tasks, node.zygote).serve)
        tasks.spawn(log_status(view))
        tasks.spawn(node.health.watch(self._client.suspect))
        if self._warm:
            tasks.spawn(self._report_warmth(view, membership.reporter))
            tasks.spawn(preloader.preload())
            tasks.spawn(preloader.follow_member())
        return runner

    def _announce(self, view: JobView) -> None:
        link = self._client.link
        serving = ", which this agent serves" if link.server else ""
        if link.server and self._options.settings.spec.max_nodes > 1 and is_loopback(link.endpoint.members[0].host):
            serving += " to this machine alone"
        log.info("joined %s at %s%s", view.keys.title, link.endpoint, serving)
        if self._options.warm_start and not self._warm:
            log.info("workers will start cold: the command is not a script or module of this Python")

    async def _report_warmth(self, view: JobView, reporter: Reporter) -> None:
        zygote = self._node.zygote
        while True:
            await view.notifier.until(lambda: zygote.ready != view.record.warm)
            reporter.warm(zygote.ready)
            await view.notifier.until(lambda: view.job.members or not zygote.ready)
            if zygote.ready and not view.is_member:
                log.info("warm")

    def _report_error(self, error: PhalanxError) -> ExitCode:
        self._error = str(error)
        if isinstance(error, HandedOverError):
            log.warning("%s", error)
        else:
            log.error("error: %s", error)  # now, since the store's host may be long in leaving
        return ExitCode.INFRASTRUCTURE if self._pod and isinstance(error, UnfitError) else error.exit_code

    async def _leave(self) -> None:
        """The embedded store's host serves the others until they have gone; if signalled, not for long."""
        notifier = self._runtime.notifier
        leaving = asyncio.create_task(self._client.leave(linger=None))
        leaving.add_done_callback(lambda _: notifier.notify())
        await notifier.until(lambda: leaving.done() or self._signals or self._runtime.error)
        await notifier.until(lambda: leaving.done() or len(self._signals) > 1, self._time_to_leave())
        leaving.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await leaving

    def _time_to_leave(self) -> float | None:
        if not (view := self._client.view()):
            return 1
        if view.job.phase.final:
            return self._options.torchrun.shutdown_timeout + 5
        if self._client.link.server and view.job.members and not view.is_member:
            log.info("serving the store until the job ends; another signal ends both")
            return None
        return 1


@dataclass(frozen=True)
class Node:
    """The parts of an agent that do not depend on its job."""

    vault: Vault
    health: HealthMonitor
    page: ControlPage
    worker_server: WorkerServer
    zygote: Zygote


class JobRunner:
    """Runs this node's workers in each epoch of the job that the agent has joined."""

    def __init__(
        self, options: Options, node: Node, membership: Membership, shutdown: ShutdownHandler, observer: JobObserver
    ) -> None:
        view, reporter, tasks = membership.view, membership.reporter, membership.runtime.tasks
        self._options = options
        self._vault, self._health, self._page = node.vault, node.health, node.page
        self._worker_server, self._zygote = node.worker_server, node.zygote
        self._membership = membership
        self._view, self._reporter, self._tasks, self._notifier = view, reporter, tasks, view.notifier
        self._shutdown = shutdown
        self._signals = shutdown.signals
        self._observer = observer
        cold_store = options.cold_store
        self._checkpoints = CheckpointService(
            view, reporter, membership.store, tasks, node.vault, cold_store, options.cold_timeout
        )
        self._ownership = Ownership(view, reporter, cold_store, options.cold) if cold_store else None
        self._stragglers = Stragglers(view, reporter, node.page)
        self._attempts = itertools.count()
        self._last_stop: dict[int, tuple[float, float]] = {}  # when the stop of this node's last epoch began and ended
        self._told_of_replicas = False
        self._pause = FIRST_PAUSE  # between the snapshots of `auto`, as of the last epoch

    def serve(self, peers: PeerServer) -> None:
        """Add the routes by which other agents reach this node's checkpoints and step times."""
        self._checkpoints.serve(peers)
        if self._ownership:
            self._ownership.serve(peers)
        self._stragglers.serve(peers)

    async def run(self) -> ExitCode:
        """Run epoch after epoch, and return the job's verdict. Raises what makes this agent leave before that."""
        membership = self._membership
        if self._ownership:
            self._ownership.start(self._tasks)
        self._tasks.spawn(self._checkpoints.stand_by())
        while not (job := await membership.next_epoch()).phase.final:
            epoch = await asyncio.to_thread(Epoch, job, self._view.me, membership.worker_port)
            await self._run_epoch(epoch)
            await asyncio.to_thread(epoch.close)
        return self._verdict(job)

    async def archive(self) -> str:
        """Write the job's newest checkpoint to the cold tier. Returns why it is not there; "" if all is well."""
        view, signals = self._view, len(self._signals)
        job_goes_on = not (view.job.phase.final or view.outage)
        is_member = view.is_member and not isinstance(view.error, SupersededError)
        if not self._ownership or (job_goes_on and not is_member):
            return ""

        async def write(ownership: Ownership) -> bool:
            await ownership.catch_up()
            await self._checkpoints.archive(job_goes_on)
            return True

        try:
            if await self._notifier.unless(lambda: len(self._signals) > max(signals, 1), write(self._ownership)):
                return ""
        except PhalanxError as error:
            return str(error)
        return f"{self._signals[-1].name} has cut the last write to the cold tier short"

    async def release(self) -> None:
        """Give up the cold tier's folder, after the last write."""
        if self._ownership:
            await self._ownership.release()

    async def _run_epoch(self, epoch: Epoch) -> None:
        view, shutdown, number = self._view, self._shutdown, epoch.job.epoch
        began, ended = self._last_stop.get(number - 1, (view.seen.since, None))
        recovery = self._observer.recovery(epoch.job, epoch.ranks, began, ended)
        self._page.begin()
        checkpoints = self._checkpoints.enter(epoch.job, self._page.record_effort)
        cadence = SnapshotTimer(self._notifier, self._page, checkpoints, len(epoch.ranks), self._pause)
        handover = Handover(view, self._reporter, self._page, checkpoints, self._shutdown)
        self._worker_server.context = shift = EpochContext(
            number,
            epoch.ranks,
            checkpoints,
            recovery.passed,
            self._on_fatal,
            self._on_crash,
            cadence,
            epoch.job,
            admit=handover.admit,
        )
        recovery.first_step = lambda: shift.first_step
        workers = Workers(self._options, epoch, self._zygote, self._notifier, self._health.gpu_fault)
        shift.raised = workers.on_cold_error

        def is_stateful() -> bool:
            return epoch.job.stateful or bool(shift.present)

        def passes_signal_on() -> bool:
            """Workers without a State have nothing to hand over, and may need all of the time to save."""
            return self._shutdown.leaving and not is_stateful() and view.record.done != number

        def has_failed() -> bool:
            """Workers that a dead node has brought down are stopped while it is given its time to answer."""
            return workers.failed or bool(self._zygote.raised and is_stateful() and view.has_accused_member)

        def is_ending() -> bool:
            cause = view.record.cause
            proposed = cause is not None and cause.epoch == number
            fenced = view.is_over or self._vault.over >= number
            failed = has_failed() and not self._shutdown.undecided
            return proposed or failed or fenced or passes_signal_on() or self._is_stopping()

        watchdog = HangWatchdog(
            view,
            self._reporter,
            self._tasks,
            epoch.job,
            self._page,
            self._zygote,
            lambda: bool(shift.present),
            self._options.expects_state,
        )
        tasks = Tasks(self._reporter.fail)
        tasks.spawn(self._supervise(workers, watchdog, shift, recovery, tasks))
        tasks.spawn(handover.run(lambda: bool(shift.present)))
        tasks.spawn(self._stragglers.run(epoch.job))
        tasks.spawn(workers.watch_exits(is_stateful))
        if epoch.job.spec.snapshot_every is None:
            tasks.spawn(cadence.run())
        await self._notifier.until(is_ending)
        await tasks.close()
        self._pause = cadence.pause

        began, stateful, marks = time.monotonic(), is_stateful(), watchdog.marks
        first: int | None = self._signals[0] if self._signals else signal.SIGTERM
        # The job has gone on without these workers: a handler that saved now could overwrite newer files.
        zombies = view.job.epoch > number or isinstance(view.error, SupersededError)
        if reforming := zombies or not (self._is_stopping() or view.job.stop or passes_signal_on()):
            self._page.fence(number)
            self._vault.fence(number)
            first = None if stateful or zombies else signal.SIGTERM
            if has_failed() and (failure := workers.first_failure()):
                self._reporter.blame(watchdog.mark_overdue(failure), failures.describe(failure))
            await watchdog.report_hang()
        else:
            handover.call_off()
        await checkpoints.close()
        # A script with its own handler has the whole timeout, as under torchrun.
        may_save = first is not None and self._page.has_handler(first)
        await workers.stop(first, lambda: shutdown.is_repeated if may_save else shutdown.in_a_hurry, reforming)
        # The worker that failed first may be one that had not yet ended.
        if reforming and (failure := workers.first_failure()) and not failure.echo:
            self._reporter.blame(watchdog.mark_overdue(failure), failures.describe(failure))
        self._worker_server.context = None
        self._reporter.workers_ended(self._page.reached, marks, stateful)
        self._last_stop = {number: (began, time.monotonic())}
        recovery.report(complete=view.record.done == number)
        if self._is_stopping():
            await view.notifier.until(lambda: view.job.phase.final or view.error)

    async def _supervise(
        self, workers: Workers, watchdog: HangWatchdog, shift: EpochContext, recovery: RecoveryTimer, tasks: Tasks
    ) -> None:
        checkpoints = shift.checkpoints
        if self._ownership:
            await self._ownership.confirmed(shift.job)
        await workers.start(next(self._attempts))
        watching = tasks.spawn(watchdog.run())
        recovery.spawned()
        await self._notifier.until(lambda: checkpoints.has_shards)
        self._reporter.ready(shift.epoch)
        if not self._told_of_replicas:
            await self._notifier.until(lambda: shift.present or workers.succeeded)
            self._tell_of_replicas(bool(shift.present))
        await self._notifier.until(lambda: workers.succeeded)
        watching.cancel()
        with contextlib.suppress(StaleEpochError):
            if problem := await checkpoints.drain(
                [self._page.counters(index).mark[0] for index in range(len(shift.ranks))]
            ):
                self._on_fatal(problem)
            else:
                self._reporter.done(shift.epoch)

    def _is_stopping(self) -> bool:
        """Whether the whole job, or this agent, is to end; as opposed to only the epoch."""
        view = self._view
        cause = view.record.cause
        fatal = cause is not None and cause.fault is Fault.ABORT
        return bool(self._shutdown.stopping or fatal or view.error or view.job.phase.final)

    def _on_fatal(self, message: str) -> None:
        self._reporter.propose(Fault.ABORT, message)

    def _on_crash(self, rank: int, message: str) -> None:
        self._reporter.blame(Failure(rank, 1, time.time(), message=message), f"rank {rank}: {message}")

    def _tell_of_replicas(self, stateful: bool) -> None:
        job = self._view.job
        self._told_of_replicas = True
        if stateful and (agents := len(job.members) + len(job.keepers)) < job.spec.replicas:
            log.warning("each shard has %d of %d copies, until more agents join", agents, job.spec.replicas)

    def _verdict(self, job: Job) -> ExitCode:
        """A failure is reported at once. A success is not one until the last step is saved."""
        if job.exit_code is not ExitCode.SUCCESS:
            log.error("%s", headline(job, self._page.reached))
            if job.cause and job.cause.failure:
                failures.report(job.cause.failure)
            elastic_events.emit(self._options, job, "FAILED")
        return ExitCode.USAGE if self._ownership and self._ownership.refused else job.exit_code

    def report_success(self, is_saved: bool) -> None:
        job = self._view.job
        if is_saved:
            log.info("%s", headline(job))
        elastic_events.emit(self._options, job, "SUCCEEDED" if is_saved else "FAILED")
