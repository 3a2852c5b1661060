"""The agent's entry point to the event log, the metrics and the tally."""

import asyncio
import logging
import socket
from pathlib import Path

from aiohttp.web import RouteDef

from phalanx_launcher.config.options import Options
from phalanx_launcher.observe import web
from phalanx_launcher.observe.emitter import EventEmitter
from phalanx_launcher.observe.log_writer import EventLogWriter
from phalanx_launcher.observe.recovery_log import RecoveryTimer, Timing
from phalanx_launcher.observe.timekeeper import Timekeeper
from phalanx_train.engine.job_view import JobView
from phalanx_train.ipc.control import ControlPage
from phalanx_train.net.address import Address
from phalanx_train.protocol.records import Job
from phalanx_train.store.types import Store
from phalanx_train.util.aio import Tasks

log = logging.getLogger(__name__)


class Observer:
    """The event log and the metrics port, which are opened before the agent joins."""

    def __init__(self, options: Options) -> None:
        self._listener: socket.socket | None = None
        self._has_default_host = ":" not in (options.metrics_port or "")
        if options.metrics_port:
            # The import is slow, and once the agent has joined it would hold up the lease and the answers to peers.
            import phalanx_launcher.observe.metrics  # noqa: F401

            # A port that is taken is refused now, though the agent knows its address only once it has joined.
            self._listener = web.bind("--metrics-port", options.metrics_port, "127.0.0.1")
        self._emitter = (
            EventEmitter(options.settings, EventLogWriter(Path(options.events_file))) if options.events_file else None
        )

    def follow(self, view: JobView, store: Store, tasks: Tasks, page: ControlPage) -> "JobObserver":
        """Begin to show the job that the agent has joined. What this starts ends with `tasks`."""
        observer = JobObserver(view, store, page, self._emitter, has_metrics=bool(self._listener))
        tasks.spawn(observer.timekeeper.time_steps())
        tasks.spawn(observer.timekeeper.keep_tally())
        if self._emitter:
            tasks.spawn(self._emitter.follow(view))
        if observer.metrics:
            tasks.spawn(self._serve(observer.metrics.routes(), view.me.host))
        return observer

    def close(self, exit_code: int, view: JobView | None) -> None:
        """The agent's last act. `view` is None if it never joined."""
        if self._listener:
            self._listener.close()
        if self._emitter:
            self._emitter.end(exit_code, view)

    async def _serve(self, routes: list[RouteDef], host: str) -> None:
        assert self._listener
        held_at, port = self._listener.getsockname()[:2]
        if self._has_default_host and host != held_at:
            self._listener.close()
            self._listener = await asyncio.to_thread(web.bind, "--metrics-port", str(port), host)
        log.info("metrics at http://%s/metrics", Address(*self._listener.getsockname()[:2]))
        await web.serve(self._listener, routes)


class JobObserver:
    """Times the job's steps and recoveries, and passes them to the event log and the metrics."""

    def __init__(
        self, view: JobView, store: Store, page: ControlPage, emitter: EventEmitter | None, has_metrics: bool
    ) -> None:
        self.timekeeper = Timekeeper(view, store, page, self._progressed)
        self.metrics = None
        self._view = view
        self._emitter = emitter
        self._has_advised = False
        if has_metrics:
            from phalanx_launcher.observe.metrics import Metrics

            self.metrics = Metrics(view, page, self.timekeeper)

    def recovery(self, job: Job, ranks: range, learnt_at: float, stopped_at: float | None) -> RecoveryTimer:
        """Begin to time an epoch: its recovery, and then its steps."""
        recovery = RecoveryTimer(job, ranks, learnt_at, stopped_at)
        recovery.on_phase = lambda phase: self.timekeeper.passed(phase, recovery.step)
        recovery.on_report = self._recovered
        self.timekeeper.enter(job)
        return recovery

    def _recovered(self, timing: Timing) -> None:
        if timing.advice and not self._has_advised and self._view.me == timing.job.members[0]:
            self._has_advised = True
            log.info("%s", timing.advice)
        for sink in (self._emitter, self.metrics):
            if sink:
                sink.recovered(timing)

    def _progressed(self) -> None:
        if self._emitter:
            self._emitter.progressed(self.timekeeper.sealed, self.timekeeper.effective, self._view.job.phase.final)
