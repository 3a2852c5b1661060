"""The agent's one handle on all that shows its job."""

import asyncio
import logging
import socket
from pathlib import Path

from phalanx_launcher.config.options import Options
from phalanx_launcher.observe import web
from phalanx_launcher.observe.emitter import EventEmitter
from phalanx_launcher.observe.log_writer import EventLogWriter
from phalanx_launcher.observe.recovery_log import RecoveryTimer, Timing
from phalanx_launcher.observe.timekeeper import Timekeeper
from phalanx_train.engine.membership import Membership
from phalanx_train.ipc.control import ControlPage
from phalanx_train.net.address import Address
from phalanx_train.protocol.records import Job

log = logging.getLogger(__name__)


class Observer:
    def __init__(self, options: Options, membership: Membership, page: ControlPage) -> None:
        self._membership = membership
        self._timekeeper = Timekeeper(membership, page, self._progressed)
        self._listener: socket.socket | None = None
        self._metrics = None
        self._has_default_host = ":" not in (options.metrics_port or "")
        if options.metrics_port:
            from phalanx_launcher.observe.metrics import Metrics

            # A port that is taken is refused now, though the agent knows its address only once it has joined.
            self._listener = web.bind("--metrics-port", options.metrics_port, "127.0.0.1")
            self._metrics = Metrics(membership, page, self._timekeeper)
        self._emitter = (
            EventEmitter(membership, EventLogWriter(Path(options.events_file))) if options.events_file else None
        )

    async def run(self) -> None:
        """Once the agent has joined. What it starts ends with the membership's other tasks."""
        tasks = self._membership.tasks
        tasks.spawn(self._timekeeper.time_steps())
        tasks.spawn(self._timekeeper.keep_tally())
        if self._emitter:
            tasks.spawn(self._emitter.follow())
        if self._metrics and self._listener:
            held_at, port = self._listener.getsockname()[:2]
            if self._has_default_host and (host := self._membership.me.host) != held_at:
                self._listener.close()
                self._listener = await asyncio.to_thread(web.bind, "--metrics-port", str(port), host)
            log.info("metrics at http://%s/metrics", Address(*self._listener.getsockname()[:2]))
            await web.serve(self._listener, self._metrics.routes())

    def recovery(self, job: Job, ranks: range, learnt_at: float, stopped_at: float | None) -> RecoveryTimer:
        recovery = RecoveryTimer(job, ranks, learnt_at, stopped_at)
        recovery.on_phase = lambda phase: self._timekeeper.passed(phase, recovery.step)
        recovery.on_report = self._recovered
        self._timekeeper.enter(job)
        return recovery

    def close(self, exit_code: int) -> None:
        """The agent's last act, whether or not it has joined."""
        if self._listener:
            self._listener.close()
        if self._emitter:
            self._emitter.end(exit_code)

    def _recovered(self, timing: Timing) -> None:
        for witness in (self._emitter, self._metrics):
            if witness:
                witness.recovered(timing)

    def _progressed(self) -> None:
        if self._emitter:
            self._emitter.progressed(self._timekeeper.sealed, self._timekeeper.effective)
