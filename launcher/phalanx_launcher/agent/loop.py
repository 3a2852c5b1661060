"""The agent: it meets the job's other agents, runs this node's workers in each epoch, and stops them."""

import asyncio
import contextlib
import itertools
import logging
import os
import signal
import time

from torch.distributed.elastic.rendezvous import RendezvousClosedError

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
from phalanx_launcher.observe.observer import Observer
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
from phalanx_train.engine.membership import Membership
from phalanx_train.engine.rendezvous import Epoch, RRPRendezvousHandler
from phalanx_train.errors import ExitCode, PhalanxError, StaleEpochError, SupersededError, UnfitError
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
    def __init__(self, options: Options, starter: Starter) -> None:
        settings = options.settings
        self._options = options
        self._vault = Vault()
        self._health = HealthMonitor(options.health_check, options.health_interval)
        self._membership = Membership(settings, self._vault, self._health.check)
        self._notifier = self._membership.notifier
        self._handler = RRPRendezvousHandler(self._membership, asyncio.get_running_loop())
        self._checkpoints = CheckpointService(self._membership, self._vault, options.cold_store, options.cold_timeout)
        self._ownership = Ownership(self._membership, options.cold_store, options.cold) if options.cold_store else None
        self._page = starter.page
        self._worker_server = WorkerServer(starter.socket_name, self._page, settings.spec.snapshot_every, options.fence)
        self._warm = options.warm_start and can_interpret(options.command)
        prologue = ScriptSource(options.command[2:]).prologue() if self._warm else {}
        config = ZygoteConfig(self._warm, options.fence, os.environ.get("OMP_NUM_THREADS"), prologue)
        self._zygote = Zygote(self._notifier, starter, config)
        self._preloader = Preloader(self._membership, self._zygote)
        self._stragglers = Stragglers(self._membership, self._page)
        self._shutdown = ShutdownHandler(self._membership, options.torchrun.shutdown_timeout)
        self._signals = self._shutdown.signals
        self._expects_state = options.expects_state  # now, since reading the source would hold up the loop later
        self._observer = Observer(options, self._membership, self._page)
        self._pod = None
        if options.pod:
            from phalanx_launcher.k8s.pod_hooks import PodHooks  # it imports lightkube, which is slow

            self._pod = PodHooks(options.pod, self._membership)
        self._error = ""
        self._attempts = itertools.count()
        self._last_stop: dict[int, tuple[float, float]] = {}  # when the stop of this node's last epoch began and ended
        self._told_of_replicas = False
        self._pause = FIRST_PAUSE  # between the snapshots of `auto`, as of the last epoch

    async def run(self) -> ExitCode:
        exit_code = ExitCode.FAILURE
        try:
            exit_code = await self._take_part()
        finally:
            if self._pod:
                exit_code = self._pod.close(exit_code, self._error, bool(self._signals))
            self._observer.close(exit_code)
        return exit_code

    async def _take_part(self) -> ExitCode:
        """However this agent's part ends, a bug of its own included, it saves what it holds before it leaves."""
        try:
            try:
                exit_code = await self._follow_job()
            finally:
                is_saved = await self._archive()
            if exit_code is ExitCode.SUCCESS:
                self._report_success(is_saved)
            return exit_code if is_saved else ExitCode.INFRASTRUCTURE
        finally:
            if self._ownership:
                await self._ownership.release()
            await self._leave()

    async def _follow_job(self) -> ExitCode:
        membership, tasks = self._membership, self._membership.tasks
        for number in (signal.SIGUSR1, signal.SIGUSR2):
            asyncio.get_running_loop().add_signal_handler(number, self._zygote.forward, number)
        for number in self._options.signals:
            asyncio.get_running_loop().add_signal_handler(number, self._shutdown.on_signal, number)
        tasks.spawn(self._shutdown.run())
        tasks.spawn(self._zygote.run())
        tasks.spawn(self._zygote.kill_if_stopped(self._options.settings.spec.lease_ttl))
        tasks.spawn(self._worker_server.run(tasks))
        try:
            if self._pod:
                tasks.spawn(self._pod.run())
                await self._pod.wait_for_node()
            await self._notifier.unless(lambda: membership.error, membership.join(self._serve))
            await membership.until(lambda: membership.joined)
            self._announce()
            if self._ownership:
                self._ownership.start()
            tasks.spawn(self._checkpoints.stand_by())
            tasks.spawn(log_status(membership))
            tasks.spawn(self._observer.run())
            tasks.spawn(self._health.watch(membership.suspect))
            for duty in (
                (self._report_warmth, self._preloader.preload, self._preloader.follow_member) if self._warm else ()
            ):
                tasks.spawn(duty())
            with contextlib.suppress(RendezvousClosedError):
                while True:
                    await self._run_epoch(await asyncio.to_thread(self._handler.next_rendezvous))
            return self._verdict(membership.job)
        except PhalanxError as error:
            self._error = str(error)
            if isinstance(error, HandedOverError):
                log.warning("%s", error)
            else:
                log.error("error: %s", error)  # now, since the store's host may be long in leaving
            return ExitCode.INFRASTRUCTURE if self._pod and isinstance(error, UnfitError) else error.exit_code

    def _serve(self, peers: PeerServer) -> None:
        self._checkpoints.serve(peers)
        if self._ownership:
            self._ownership.serve(peers)
        self._preloader.serve(peers)
        Relay(self._membership, self._zygote).serve(peers)
        self._stragglers.serve(peers)

    async def _run_epoch(self, epoch: Epoch) -> None:
        membership, shutdown, number = self._membership, self._shutdown, epoch.job.epoch
        began, ended = self._last_stop.get(number - 1, (membership.watcher.since, None))
        recovery = self._observer.recovery(epoch.job, epoch.ranks, began, ended)
        self._page.begin()
        checkpoints = self._checkpoints.enter(epoch.job, self._page.record_effort)
        cadence = SnapshotTimer(self._notifier, self._page, checkpoints, len(epoch.ranks), self._pause)
        handover = Handover(membership, self._page, checkpoints, self._shutdown)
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
            return self._shutdown.leaving and not is_stateful() and membership.agent_lease.record.done != number

        def has_failed() -> bool:
            """Workers that a dead node has brought down are stopped while it is given its time to answer."""
            return workers.failed or bool(self._zygote.raised and is_stateful() and membership.has_accused_member)

        def is_ending() -> bool:
            cause = membership.agent_lease.record.cause
            proposed = cause is not None and cause.epoch == number
            fenced = membership.is_over or self._vault.over >= number
            failed = has_failed() and not self._shutdown.undecided
            return proposed or failed or fenced or passes_signal_on() or self._is_stopping()

        watchdog = HangWatchdog(
            membership, epoch.job, self._page, self._zygote, lambda: bool(shift.present), self._expects_state
        )
        pod_hooks = Tasks(membership.fail)
        pod_hooks.spawn(self._supervise(workers, watchdog, shift, recovery, pod_hooks))
        pod_hooks.spawn(handover.run(lambda: bool(shift.present)))
        pod_hooks.spawn(self._stragglers.run(epoch.job))
        pod_hooks.spawn(workers.watch_exits(is_stateful))
        if epoch.job.spec.snapshot_every is None:
            pod_hooks.spawn(cadence.run())
        await self._notifier.until(is_ending)
        await pod_hooks.close()
        self._pause = cadence.pause

        began, stateful, marks = time.monotonic(), is_stateful(), watchdog.marks
        first: int | None = self._signals[0] if self._signals else signal.SIGTERM
        # The job has gone on without these workers: a handler that saved now could overwrite newer files.
        zombies = membership.job.epoch > number or isinstance(membership.error, SupersededError)
        if reforming := zombies or not (self._is_stopping() or membership.job.stop or passes_signal_on()):
            self._page.fence(number)
            self._vault.fence(number)
            first = None if stateful or zombies else signal.SIGTERM
            if has_failed() and (failure := workers.first_failure()):
                membership.blame(watchdog.mark_overdue(failure), failures.describe(failure))
            await watchdog.report_hang()
        else:
            handover.call_off()
        await checkpoints.close()
        # A script with its own handler has the whole timeout, as under torchrun.
        may_save = first is not None and self._page.has_handler(first)
        await workers.stop(first, lambda: shutdown.is_repeated if may_save else shutdown.in_a_hurry, reforming)
        # The worker that failed first may be one that had not yet ended.
        if reforming and (failure := workers.first_failure()) and not failure.echo:
            membership.blame(watchdog.mark_overdue(failure), failures.describe(failure))
        self._worker_server.context = None
        membership.agent_lease.update(reached=self._page.reached, last_marks=marks, stateful=stateful, slow="")
        self._last_stop = {number: (began, time.monotonic())}
        recovery.report(complete=membership.agent_lease.record.done == number)
        if self._is_stopping():
            await membership.notifier.until(lambda: membership.job.phase.final or membership.error)

    async def _supervise(
        self, workers: Workers, watchdog: HangWatchdog, shift: EpochContext, recovery: RecoveryTimer, pod_hooks: Tasks
    ) -> None:
        agent_lease, checkpoints = self._membership.agent_lease, shift.checkpoints
        if self._ownership:
            await self._ownership.confirmed(shift.job)
        await workers.start(next(self._attempts))
        watching = pod_hooks.spawn(watchdog.run())
        recovery.spawned()
        await self._notifier.until(lambda: checkpoints.stocked)
        agent_lease.update(ready=shift.epoch)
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
                agent_lease.update(done=shift.epoch, stall=None)

    def _is_stopping(self) -> bool:
        """Whether the whole job, or this agent, is to end; as opposed to only the epoch."""
        membership = self._membership
        cause = membership.agent_lease.record.cause
        fatal = cause is not None and cause.fault is Fault.ABORT
        return bool(self._shutdown.stopping or fatal or membership.error or membership.job.phase.final)

    def _on_fatal(self, message: str) -> None:
        self._membership.propose(Fault.ABORT, message)

    def _on_crash(self, rank: int, message: str) -> None:
        self._membership.blame(Failure(rank, 1, time.time(), message=message), f"rank {rank}: {message}")

    async def _report_warmth(self) -> None:
        agent_lease = self._membership.agent_lease
        while True:
            await self._notifier.until(lambda: self._zygote.ready != agent_lease.record.warm)
            agent_lease.update(warm=self._zygote.ready)
            await self._notifier.until(lambda: self._membership.job.members or not self._zygote.ready)
            if self._zygote.ready and self._membership.me not in self._membership.job.members:
                log.info("warm")

    def _announce(self) -> None:
        link = self._membership.link
        serving = ", which this agent serves" if link.server else ""
        if link.server and self._options.settings.spec.max_nodes > 1 and is_loopback(link.endpoint.members[0].host):
            serving += " to this machine alone"
        log.info("joined %s at %s%s", self._membership.keys.title, link.endpoint, serving)
        if self._options.warm_start and not self._warm:
            log.info("workers will start cold: the command is not a script or module of this Python")

    def _tell_of_replicas(self, stateful: bool) -> None:
        job = self._membership.job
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

    def _report_success(self, is_saved: bool) -> None:
        job = self._membership.job
        if is_saved:
            log.info("%s", headline(job))
        elastic_events.emit(self._options, job, "SUCCEEDED" if is_saved else "FAILED")

    async def _archive(self) -> bool:
        """False if the cold tier lacks the job's newest checkpoint. A further signal cuts the write short."""
        membership, signals = self._membership, len(self._signals)
        if not (membership.joined and self._options.cold_store):
            return True
        job_goes_on = not (membership.job.phase.final or membership.agent_lease.outage)
        is_member = membership.me in membership.job.members and not isinstance(membership.error, SupersededError)
        if job_goes_on and not is_member:
            return True

        async def write() -> bool:
            if self._ownership:
                await self._ownership.catch_up()
            await self._checkpoints.archive(job_goes_on)
            return True

        try:
            if await self._notifier.unless(lambda: len(self._signals) > max(signals, 1), write()):
                return True
            problem = f"{self._signals[-1].name} has cut the last write to the cold tier short"
        except PhalanxError as error:
            problem = str(error)
        log.error("error: %s", problem)
        self._error = "; ".join(filter(None, [self._error, problem]))
        return False

    async def _leave(self) -> None:
        """The embedded store's host serves the others until they have gone; if signalled, not for long."""
        leaving = asyncio.create_task(self._membership.leave(linger=None))
        leaving.add_done_callback(lambda _: self._notifier.ring())
        await self._notifier.until(lambda: leaving.done() or self._signals or self._membership.error)
        await self._notifier.until(lambda: leaving.done() or len(self._signals) > 1, self._timeout())
        leaving.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await leaving

    def _timeout(self) -> float | None:
        membership = self._membership
        if not membership.joined:
            return 1
        job = membership.job
        if job.phase.final:
            return self._options.torchrun.shutdown_timeout + 5
        if membership.link.server and job.members and membership.me not in job.members:
            log.info("serving the store until the job ends; another signal ends both")
            return None
        return 1
