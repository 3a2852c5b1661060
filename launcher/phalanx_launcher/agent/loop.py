"""The agent: it meets the job's other agents, runs this node's workers in each epoch, and stops them."""

import asyncio
import contextlib
import logging
import os
import signal

from phalanx_launcher.agent.compile_caches import CompileCaches
from phalanx_launcher.agent.epoch import AgentParts, EpochHistory, RunningEpoch
from phalanx_launcher.agent.health.monitor import HealthMonitor
from phalanx_launcher.agent.preloader import Preloader
from phalanx_launcher.agent.relay import Relay
from phalanx_launcher.agent.shutdown import HandedOverError, ShutdownHandler
from phalanx_launcher.agent.stragglers import Stragglers
from phalanx_launcher.agent.worker_server import WorkerServer
from phalanx_launcher.config.options import Options
from phalanx_launcher.observe import elastic_events
from phalanx_launcher.observe.observer import Observer
from phalanx_launcher.observe.recovery_log import headline, log_status
from phalanx_launcher.workers import failures
from phalanx_launcher.workers.pool import ProcessPool
from phalanx_launcher.workers.standbys import Standbys
from phalanx_launcher.zygote.client import Zygote
from phalanx_launcher.zygote.messages import ZygoteConfig
from phalanx_launcher.zygote.starter import Starter
from phalanx_train.checkpoint.cold.ownership import Ownership
from phalanx_train.checkpoint.cold.writer import ColdWriter
from phalanx_train.checkpoint.service import CheckpointService
from phalanx_train.checkpoint.vault import Vault
from phalanx_train.engine.client import JobClient
from phalanx_train.engine.job_view import JobView
from phalanx_train.engine.membership import Membership
from phalanx_train.engine.rendezvous import Epoch
from phalanx_train.engine.reporter import Reporter
from phalanx_train.errors import ExitCode, PhalanxError, SupersededError, UnfitError
from phalanx_train.net.address import is_loopback
from phalanx_train.protocol.lifecycle import (
    BeginExit,
    Exit,
    Fence,
    ReportStopped,
    Signals,
    StartWorkers,
    StopWorkers,
    WorkersView,
)
from phalanx_train.protocol.records import Job

log = logging.getLogger(__name__)


def run_agent(options: Options, starter: Starter) -> ExitCode:
    """Run an agent on a new event loop, and return its exit code."""

    async def main() -> ExitCode:
        return await Agent(options, starter).run()

    return asyncio.run(main())


class Agent:
    """The agent's whole life: what it sets up before it joins its job, and how it leaves."""

    def __init__(self, options: Options, starter: Starter) -> None:
        settings = options.settings
        self._options = options
        self._page = starter.page
        self._socket_name = starter.socket_name
        self._vault = Vault()
        self._health = HealthMonitor(options.health_check, options.health_interval)
        self._client = JobClient(settings, self._vault, self._health.check)
        self._runtime = self._client.runtime
        self._warm = options.warm_start and options.script is not None
        prologue = options.script.prologue() if options.script and self._warm else {}
        config = ZygoteConfig(self._warm, options.fence, os.environ.get("OMP_NUM_THREADS"), prologue)
        self._zygote = Zygote(self._runtime.notifier, starter, config)
        self._pool = ProcessPool(options, self._zygote, self._runtime.notifier, self._page)
        self._worker_server = WorkerServer(
            starter.socket_name, self._page, self._pool, settings.spec.snapshot_every, options.fence
        )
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
        tasks = self._runtime.tasks
        for number in (signal.SIGUSR1, signal.SIGUSR2):
            asyncio.get_running_loop().add_signal_handler(number, self._zygote.forward, number)
        for number in self._options.signals:
            asyncio.get_running_loop().add_signal_handler(number, self._shutdown.on_signal, number)
        tasks.spawn(self._shutdown.run())
        tasks.spawn(self._zygote.run())
        tasks.spawn(self._zygote.kill_if_stopped(self._options.settings.spec.lease_ttl))
        tasks.spawn(self._worker_server.run(tasks))
        if self._pod:
            tasks.spawn(self._pod.run())
            await self._pod.wait_for_node()
        membership = await self._client.join()
        view, server = membership.view, self._client.link.server
        self._announce(view)
        if self._pod:
            self._pod.joined(view)
        self._shutdown.follow(view, membership.reporter, serves_store=bool(server))
        parts = self._make_parts(membership)
        preloader, relay = Preloader(view, self._zygote), Relay(view, server, tasks, self._zygote)
        caches = CompileCaches(view, self._socket_name, "" if view.record.guest else self._client.link.secret.value)
        for service in (parts.checkpoints, parts.ownership, parts.stragglers, preloader, relay, caches):
            if service:
                service.serve(membership.peers)
        membership.start()
        if parts.ownership:
            parts.ownership.start(tasks)
        tasks.spawn(parts.checkpoints.stand_by())
        tasks.spawn(Standbys(self._options, view, self._pool, self._page).run())
        tasks.spawn(caches.run())
        tasks.spawn(log_status(view))
        tasks.spawn(self._health.watch(self._client.suspect))
        if self._warm:
            tasks.spawn(self._report_warmth(view, membership.reporter))
            tasks.spawn(preloader.preload())
            tasks.spawn(preloader.follow_member())
        return JobRunner(membership, parts)

    def _make_parts(self, membership: Membership) -> AgentParts:
        options, tasks, cold_store = self._options, self._runtime.tasks, self._options.cold_store
        view, reporter, store = membership.view, membership.reporter, membership.store
        cold_writer = None
        if cold_store:
            cold_writer = ColdWriter(view, reporter, store, tasks, self._vault, cold_store, options.cold_timeout)
        return AgentParts(
            options=options,
            view=view,
            reporter=reporter,
            tasks=tasks,
            page=self._page,
            zygote=self._zygote,
            pool=self._pool,
            worker_server=self._worker_server,
            health=self._health,
            shutdown=self._shutdown,
            observer=self._observer.follow(view, store, tasks, self._page),
            checkpoints=CheckpointService(view, reporter, store, self._vault, cold_writer),
            ownership=Ownership(view, reporter, cold_store, options.cold) if cold_store else None,
            stragglers=Stragglers(view, reporter, self._page),
        )

    def _announce(self, view: JobView) -> None:
        link = self._client.link
        serving = ", which this agent serves" if link.server else ""
        if link.server and self._options.settings.spec.max_nodes > 1 and is_loopback(link.endpoint.members[0].host):
            serving += " to this machine alone"
        log.info("joined %s at %s%s", view.keys.title, link.endpoint, serving)
        if self._options.warm_start and not self._warm:
            log.info("workers will start cold: the command is not a script or module of this Python")

    async def _report_warmth(self, view: JobView, reporter: Reporter) -> None:
        zygote = self._zygote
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


class JobRunner:
    """Performs the actions of `protocol.lifecycle` for an agent that has joined, and then saves and reports."""

    def __init__(self, membership: Membership, parts: AgentParts) -> None:
        self._membership = membership
        self._parts = parts
        self._history = EpochHistory()
        self._epoch: Epoch | None = None  # it outlasts the workers, since those of other nodes may still use its store
        self._running: RunningEpoch | None = None

    async def run(self) -> ExitCode:
        """Run epoch after epoch, and return the job's verdict. Raises what makes this agent leave before that."""
        membership, parts = self._membership, self._parts
        while True:
            action = await membership.next_action(self._local_state)
            if self._epoch and isinstance(action, ReportStopped | Exit):
                await asyncio.to_thread(self._epoch.close)
                self._epoch = None
            await membership.perform(action)
            match action:
                case StartWorkers(job):
                    self._epoch = await asyncio.to_thread(Epoch, job, parts.view.me, membership.worker_port)
                    self._running = RunningEpoch(parts, self._history, self._epoch)
                    self._running.start()
                case Fence() if self._running:
                    self._running.fence()
                case BeginExit():
                    parts.shutdown.stop_now()
                case StopWorkers() if self._running:
                    await self._running.stop(action)
                    self._running = None
                case Exit():
                    return self._verdict(parts.view.job)

    async def archive(self) -> str:
        """Write the job's newest checkpoint to the cold tier. Returns why it is not there; "" if all is well.

        A further signal cuts the write short.
        """
        view, signals = self._parts.view, self._parts.shutdown.signals
        before = max(len(signals), 1)
        job_goes_on = not (view.job.phase.final or view.outage)
        is_member = view.is_member and not isinstance(view.error, SupersededError)
        if not self._parts.ownership or (job_goes_on and not is_member):
            return ""

        async def write(ownership: Ownership) -> bool:
            await ownership.catch_up()
            await self._parts.checkpoints.archive(job_goes_on)
            return True

        try:
            if await view.notifier.unless(lambda: len(signals) > before, write(self._parts.ownership)):
                return ""
        except PhalanxError as error:
            return str(error)
        return f"{signals[-1].name} has cut the last write to the cold tier short"

    async def release(self) -> None:
        """Give up the cold tier's folder, after the last write."""
        if self._parts.ownership:
            await self._parts.ownership.release()

    def report_success(self, is_saved: bool) -> None:
        """Say that the job has succeeded, which it has only if its last step is saved."""
        job = self._parts.view.job
        if is_saved:
            log.info("%s", headline(job))
        elastic_events.emit(self._parts.options, job, "SUCCEEDED" if is_saved else "FAILED")

    def _local_state(self) -> tuple[WorkersView | None, Signals]:
        return self._running.state if self._running else None, self._parts.shutdown.state

    def _verdict(self, job: Job) -> ExitCode:
        """A failure is reported at once. A success is not one until the last step is saved."""
        if job.exit_code is not ExitCode.SUCCESS:
            log.error("%s", headline(job, self._parts.page.reached))
            if job.cause and job.cause.failure:
                failures.report(job.cause.failure)
            elastic_events.emit(self._parts.options, job, "FAILED")
        return ExitCode.USAGE if self._parts.ownership and self._parts.ownership.refused else job.exit_code
