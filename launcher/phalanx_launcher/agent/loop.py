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
from phalanx_launcher.agent.health import Health
from phalanx_launcher.agent.preloader import Lessons
from phalanx_launcher.agent.relay import Relay
from phalanx_launcher.agent.shutdown import Departure, HandedOverError
from phalanx_launcher.agent.snapshot_timing import FIRST_PAUSE, Cadence
from phalanx_launcher.agent.stragglers import Stragglers
from phalanx_launcher.agent.watchdog import Vigil
from phalanx_launcher.agent.worker_server import Desk, Shift
from phalanx_launcher.config.options import Options
from phalanx_launcher.observe import Observer, elastic_events
from phalanx_launcher.observe.recovery_log import Recovery, headline, narrate
from phalanx_launcher.workers import failures
from phalanx_launcher.workers.group import Workers
from phalanx_launcher.zygote.client import Zygote
from phalanx_launcher.zygote.messages import Recipe
from phalanx_launcher.zygote.source import Script
from phalanx_launcher.zygote.starter import Starter
from phalanx_launcher.zygote.worker import can_interpret
from phalanx_train.checkpoint.cold.ownership import Ownership
from phalanx_train.checkpoint.service import Plane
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
        self._health = Health(options.health_check, options.health_interval)
        self._membership = Membership(settings, self._vault, self._health.check)
        self._bell = self._membership.bell
        self._handler = RRPRendezvousHandler(self._membership, asyncio.get_running_loop())
        self._plane = Plane(self._membership, self._vault, options.shelf, options.cold_timeout)
        self._ownership = Ownership(self._membership, options.shelf, options.cold) if options.shelf else None
        self._page = starter.page
        self._desk = Desk(starter.socket_name, self._page, settings.spec.snapshot_every, options.fence)
        self._warm = options.warm_start and can_interpret(options.command)
        prologue = Script(options.command[2:]).prologue() if self._warm else {}
        recipe = Recipe(self._warm, options.fence, os.environ.get("OMP_NUM_THREADS"), prologue)
        self._zygote = Zygote(self._bell, starter, recipe)
        self._lessons = Lessons(self._membership, self._zygote)
        self._stragglers = Stragglers(self._membership, self._page)
        self._departure = Departure(self._membership, options.torchrun.shutdown_timeout)
        self._signals = self._departure.signals
        self._expects_state = options.expects_state  # now, since reading the source would hold up the loop later
        self._observer = Observer(options, self._membership, self._page)
        self._pod = None
        if options.pod:
            from phalanx_launcher.k8s.pod_hooks import Duties  # it imports lightkube, which is slow

            self._pod = Duties(options.pod, self._membership)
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
            asyncio.get_running_loop().add_signal_handler(number, self._departure.on_signal, number)
        tasks.spawn(self._departure.run())
        tasks.spawn(self._zygote.run())
        tasks.spawn(self._zygote.mind(self._options.settings.spec.lease_ttl))
        tasks.spawn(self._desk.run(tasks))
        try:
            if self._pod:
                tasks.spawn(self._pod.run())
                await self._pod.looked()
            await self._bell.unless(lambda: membership.error, membership.join(self._serve))
            await membership.until(lambda: membership.joined)
            self._announce()
            if self._ownership:
                self._ownership.start()
            tasks.spawn(self._plane.stand_by())
            tasks.spawn(narrate(membership))
            tasks.spawn(self._observer.run())
            tasks.spawn(self._health.watch(membership.suspect))
            for duty in (self._report_warmth, self._lessons.teach, self._lessons.attend) if self._warm else ():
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
        self._plane.serve(peers)
        if self._ownership:
            self._ownership.serve(peers)
        self._lessons.serve(peers)
        Relay(self._membership, self._zygote).serve(peers)
        self._stragglers.serve(peers)

    async def _run_epoch(self, epoch: Epoch) -> None:
        membership, departure, number = self._membership, self._departure, epoch.job.epoch
        began, ended = self._last_stop.get(number - 1, (membership.board.since, None))
        recovery = self._observer.recovery(epoch.job, epoch.ranks, began, ended)
        self._page.begin()
        plane = self._plane.enter(epoch.job, self._page.record_effort)
        cadence = Cadence(self._bell, self._page, plane, len(epoch.ranks), self._pause)
        handover = Handover(membership, self._page, plane, self._departure)
        self._desk.shift = shift = Shift(
            number,
            epoch.ranks,
            plane,
            recovery.passed,
            self._on_fatal,
            self._on_crash,
            cadence,
            epoch.job,
            admit=handover.admit,
        )
        recovery.first_step = lambda: shift.first_step
        workers = Workers(self._options, epoch, self._zygote, self._bell, self._health.gpu_fault)
        shift.raised = workers.on_cold_error

        def is_stateful() -> bool:
            return epoch.job.stateful or bool(shift.present)

        def passes_signal_on() -> bool:
            """Workers without a State have nothing to hand over, and may need all of the time to save."""
            return self._departure.leaving and not is_stateful() and membership.presence.record.done != number

        def has_failed() -> bool:
            """Workers that a dead node has brought down are stopped while it is given its time to answer."""
            return workers.failed or bool(self._zygote.raised and is_stateful() and membership.has_accused_member)

        def is_ending() -> bool:
            cause = membership.presence.record.cause
            proposed = cause is not None and cause.epoch == number
            fenced = membership.is_over or self._vault.over >= number
            failed = has_failed() and not self._departure.undecided
            return proposed or failed or fenced or passes_signal_on() or self._is_stopping()

        vigil = Vigil(membership, epoch.job, self._page, self._zygote, lambda: bool(shift.present), self._expects_state)
        duties = Tasks(membership.fail)
        duties.spawn(self._supervise(workers, vigil, shift, recovery, duties))
        duties.spawn(handover.run(lambda: bool(shift.present)))
        duties.spawn(self._stragglers.run(epoch.job))
        duties.spawn(workers.watch_exits(is_stateful))
        if epoch.job.spec.snapshot_every is None:
            duties.spawn(cadence.run())
        await self._bell.until(is_ending)
        await duties.close()
        self._pause = cadence.pause

        began, stateful, marks = time.monotonic(), is_stateful(), vigil.marks
        first: int | None = self._signals[0] if self._signals else signal.SIGTERM
        # The job has gone on without these workers: a handler that saved now could overwrite newer files.
        zombies = membership.job.epoch > number or isinstance(membership.error, SupersededError)
        if reforming := zombies or not (self._is_stopping() or membership.job.stop or passes_signal_on()):
            self._page.fence(number)
            self._vault.fence(number)
            first = None if stateful or zombies else signal.SIGTERM
            if has_failed() and (failure := workers.first_failure()):
                membership.blame(vigil.qualify(failure), failures.describe(failure))
            await vigil.examine()
        else:
            handover.call_off()
        await plane.close()
        # A script with its own handler has the whole timeout, as under torchrun.
        may_save = first is not None and self._page.has_handler(first)
        await workers.stop(first, lambda: departure.is_repeated if may_save else departure.in_a_hurry, reforming)
        # The worker that failed first may be one that had not yet ended.
        if reforming and (failure := workers.first_failure()) and not failure.echo:
            membership.blame(vigil.qualify(failure), failures.describe(failure))
        self._desk.shift = None
        membership.presence.update(reached=self._page.reached, last_marks=marks, stateful=stateful, slow="")
        self._last_stop = {number: (began, time.monotonic())}
        recovery.report("recovered in" if membership.presence.record.done == number else "recovery cut short after")
        if self._is_stopping():
            await membership.bell.until(lambda: membership.job.phase.final or membership.error)

    async def _supervise(self, workers: Workers, vigil: Vigil, shift: Shift, recovery: Recovery, duties: Tasks) -> None:
        presence, plane = self._membership.presence, shift.plane
        if self._ownership:
            await self._ownership.confirmed(shift.job)
        await workers.start(next(self._attempts))
        watching = duties.spawn(vigil.run())
        recovery.spawned()
        await self._bell.until(lambda: plane.stocked)
        presence.update(ready=shift.epoch)
        if not self._told_of_replicas:
            await self._bell.until(lambda: shift.present or workers.succeeded)
            self._tell_of_replicas(bool(shift.present))
        await self._bell.until(lambda: workers.succeeded)
        watching.cancel()
        with contextlib.suppress(StaleEpochError):
            if problem := await plane.drain([self._page.vitals(index).mark[0] for index in range(len(shift.ranks))]):
                self._on_fatal(problem)
            else:
                presence.update(done=shift.epoch, stall=None)

    def _is_stopping(self) -> bool:
        """Whether the whole job, or this agent, is to end; as opposed to only the epoch."""
        membership = self._membership
        cause = membership.presence.record.cause
        fatal = cause is not None and cause.fault is Fault.ABORT
        return bool(self._departure.stopping or fatal or membership.error or membership.job.phase.final)

    def _on_fatal(self, message: str) -> None:
        self._membership.propose(Fault.ABORT, message)

    def _on_crash(self, rank: int, message: str) -> None:
        self._membership.blame(Failure(rank, 1, time.time(), message=message), f"rank {rank}: {message}")

    async def _report_warmth(self) -> None:
        presence = self._membership.presence
        while True:
            await self._bell.until(lambda: self._zygote.ready != presence.record.warm)
            presence.update(warm=self._zygote.ready)
            await self._bell.until(lambda: self._membership.job.members or not self._zygote.ready)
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
            elastic_events.tell(self._options, job, "FAILED")
        return ExitCode.USAGE if self._ownership and self._ownership.refused else job.exit_code

    def _report_success(self, is_saved: bool) -> None:
        job = self._membership.job
        if is_saved:
            log.info("%s", headline(job))
        elastic_events.tell(self._options, job, "SUCCEEDED" if is_saved else "FAILED")

    async def _archive(self) -> bool:
        """False if the cold tier lacks the job's newest checkpoint. A further signal cuts the write short."""
        membership, signals = self._membership, len(self._signals)
        if not (membership.joined and self._options.shelf):
            return True
        job_goes_on = not (membership.job.phase.final or membership.presence.outage)
        is_member = membership.me in membership.job.members and not isinstance(membership.error, SupersededError)
        if job_goes_on and not is_member:
            return True

        async def write() -> bool:
            if self._ownership:
                await self._ownership.catch_up()
            await self._plane.archive(job_goes_on)
            return True

        try:
            if await self._bell.unless(lambda: len(self._signals) > max(signals, 1), write()):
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
        leaving.add_done_callback(lambda _: self._bell.ring())
        await self._bell.until(lambda: leaving.done() or self._signals or self._membership.error)
        await self._bell.until(lambda: leaving.done() or len(self._signals) > 1, self._patience())
        leaving.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await leaving

    def _patience(self) -> float | None:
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
