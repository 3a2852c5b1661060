"""Turns what an agent knows into events."""

import hashlib
import json
import logging
import os
import secrets
import socket
import time
from collections.abc import Iterator

import msgspec
from msgspec.structs import replace

from phalanx_launcher.observe import events
from phalanx_launcher.observe.log_writer import EventLogWriter
from phalanx_launcher.observe.recovery_log import HAS_EVENT, Timing
from phalanx_launcher.observe.tally import EffectiveTime
from phalanx_launcher.util.text import SURROGATE
from phalanx_train import __version__
from phalanx_train.engine.job_view import JobView
from phalanx_train.engine.settings import Settings
from phalanx_train.protocol.records import AgentRecord, Cause, Checkpoint, Job, Standing
from phalanx_train.util.escaping import printable

_LOGGERS = ("phalanx_train", "phalanx_launcher")
_MAX_MESSAGE = 16_000  # characters
_SMALL_GANG = 32  # if every agent listed the members of a larger one, the logs would grow with its square
_PROGRESS_EVERY = 60.0  # seconds
STALLED = "stalled"


def troubles(record: AgentRecord) -> dict[str, str]:
    """The problems that an agent reports of itself: details by standing, the most serious first."""
    found = {
        Standing.LEAVING.value: record.leaving,
        Standing.SUSPECT.value: record.suspect,
        Standing.SLOW.value: record.slow,
        STALLED: "its workers make no progress" if record.stall and record.stall.epoch > record.stopped else "",
    }
    return {standing: detail for standing, detail in found.items() if detail}


def standings(job: Job, record: AgentRecord) -> list[str]:
    """This node's standings, from its own record and from the job's; the most serious first."""
    found = {*troubles(record), *(concern.standing for concern in job.barred if concern.node == record.peer.node)}
    return [str(standing) for standing in (*Standing, STALLED) if standing in found]


class EventEmitter(logging.Handler):
    """Writes an agent's event log. As a logging handler, it also copies warnings and errors there."""

    def __init__(self, settings: Settings, writer: EventLogWriter) -> None:
        super().__init__(logging.WARNING)
        self._settings = settings
        self._writer = writer
        self._agent, self._launch = secrets.token_hex(6), ""
        self._job: Job | None = None
        self._record: AgentRecord | None = None
        self._role: events.RoleEvent | None = None
        self._concerns: dict[tuple[str, str, bool], str] = {}  # details, by node, standing and whether it is barred
        self._sealed: Checkpoint | None = None
        self._progress = (0, False), time.monotonic()  # the stage that was last logged, and when
        host, pid = socket.gethostname(), os.getpid()
        self._write(
            events.StartEvent(host=host, pid=pid, version=__version__, workers=settings.workers, path=settings.path)
        )
        for name in _LOGGERS:
            logging.getLogger(name).addHandler(self)

    async def follow(self, view: JobView) -> None:
        """Log each change of the job's record and of this agent's, until cancelled."""
        while True:
            self.catch_up(view)
            await view.notifier.until(lambda: view.job is not self._job or view.record is not self._record)

    def catch_up(self, view: JobView) -> None:
        """Log what has changed since the last call."""
        job, record = view.job, view.record
        # Runs on the embedded store all have the same number. The key is theirs alone, but is a secret.
        self._launch = self._launch or hashlib.sha256(f"launch {job.key}".encode()).hexdigest()[:12]
        for event in (
            *self._job_events(self._job, job, view.seen.revision),
            *self._concern_events(job, record),
            *self._role_events(job, record),
        ):
            self._write(event)
        self._job, self._record = job, record

    def recovered(self, timing: Timing) -> None:
        """Log a recovery."""
        self._write(
            events.RecoveryEvent(
                epoch=timing.job.epoch,
                complete=timing.complete,
                seconds=round(timing.seconds, 4),
                phases={phase: round(max(took, 0), 4) for phase, took in timing.phases.items()},
                step=timing.step,
                lost=timing.lost,
                cause=_why(timing.job.cause),
                workers=timing.workers,
            )
        )

    def progressed(self, sealed: Checkpoint | None, effective: EffectiveTime | None, is_last: bool) -> None:
        """Log the newest seal and the effective time, if they are due.

        They are due once a minute, once there is a State, at each epoch's first seal, and at the end.
        """
        stage = sealed.epoch if sealed else 0, bool(effective and effective.kept is not None)
        now = time.monotonic()
        is_due = stage != self._progress[0] or now >= self._progress[1] + _PROGRESS_EVERY
        if not (is_due or is_last):
            return
        if sealed and sealed != self._sealed:
            self._write(events.SealEvent(epoch=sealed.epoch, step=sealed.step))
        if effective:
            kept, ran = (None if seconds is None else round(seconds, 3) for seconds in (effective.kept, effective.ran))
            self._write(events.EffectiveEvent(elapsed=round(effective.elapsed, 3), kept=kept, ran=ran))
        self._sealed, self._progress = sealed, (stage, now)

    def emit(self, record: logging.LogRecord) -> None:
        """Copy a logging record to the event log, unless it has an event of its own."""
        if not hasattr(record, HAS_EVENT):
            message = SURROGATE.sub(lambda match: printable(match[0]), record.getMessage()[:_MAX_MESSAGE])
            self._write(events.MessageEvent(level=record.levelname.lower(), message=message))

    def end(self, exit_code: int, view: JobView | None) -> None:
        """Log the last changes and the exit, and close the file. `view` is None if the agent never joined."""
        for name in _LOGGERS:
            logging.getLogger(name).removeHandler(self)
        if view:
            self.catch_up(view)
        self._write(events.ExitEvent(exit_code=int(exit_code)))
        self._writer.close()

    def _write(self, event: events.LogEvent) -> None:
        settings = self._settings
        who = {"job": settings.job_id, "launch": self._launch, "node": settings.node, "agent": self._agent}
        fields = msgspec.to_builtins(replace(event, time=round(time.time(), 6), **who))
        line = json.dumps(fields, separators=(",", ":"))  # ASCII, so any terminal can show it
        self._writer.append(line.encode())

    def _job_events(self, old: Job | None, job: Job, revision: int) -> Iterator[events.LogEvent]:
        phase, restarts = job.phase.value, job.restarts.count
        if job.members and (old is None or old.epoch != job.epoch):
            lists = len(job.members) <= _SMALL_GANG or self._settings.node in job.engines
            yield events.EpochEvent(
                epoch=job.epoch,
                nodes=len(job.members),
                world_size=job.world_size,
                restarts=restarts,
                placed=job.placed,
                cause=_why(job.cause),
                members=tuple(member.node for member in job.members) if lists else None,
            )
        if old is None or (old.epoch, old.phase, old.reason) != (job.epoch, job.phase, job.reason):
            cause = _why(job.cause) if job.cause and job.cause.epoch == job.epoch else None
            yield events.PhaseEvent(phase=phase, epoch=job.epoch, revision=revision, reason=job.reason, cause=cause)
            if job.phase.final:
                code = int(job.exit_code)
                yield events.VerdictEvent(
                    phase=phase, epoch=job.epoch, exit_code=code, restarts=restarts, reason=job.reason
                )
        if job.move and (old is None or old.move != job.move):
            yield events.MoveEvent(about=job.move.node, detail=job.move.detail, step=job.move.step)

    def _concern_events(self, job: Job, record: AgentRecord) -> Iterator[events.LogEvent]:
        now = {(concern.node, concern.standing.value, True): concern.detail for concern in job.barred}
        now |= {(record.peer.node, standing, False): detail for standing, detail in troubles(record).items()}
        before, self._concerns = self._concerns, now
        for about, standing, barred in sorted(before.keys() - now.keys()):
            yield events.ClearedEvent(about=about, standing=standing, barred=barred)
        for (about, standing, barred), detail in now.items():
            if before.get((about, standing, barred)) != detail:
                yield events.ConcernEvent(about=about, standing=standing, detail=detail, barred=barred)

    def _role_events(self, job: Job, record: AgentRecord) -> Iterator[events.LogEvent]:
        ranks = job.ranks(record.peer) if record.peer in job.members else None
        role = events.RoleEvent(
            role="member" if ranks else "spare" if job.members else "waiting",
            epoch=job.epoch,
            ranks=(ranks[0], ranks[-1]) if ranks else None,
            standing=next(iter(standings(job, record)), ""),
        )
        if role != self._role:
            self._role = role
            yield role


def _why(cause: Cause | None) -> events.EndReason | None:
    return events.EndReason(cause.fault.value, cause.epoch, cause.node, cause.detail) if cause else None
