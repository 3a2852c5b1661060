"""The first member times its workers' steps, and writes the tally to the store."""

import asyncio
import contextlib
import time
from collections.abc import Callable

from phalanx_launcher.observe.recovery_log import Milestone
from phalanx_launcher.observe.tally import (
    PERIOD,
    EffectiveTime,
    EpochTime,
    Marks,
    Tally,
    effective,
    extend,
    tally_in,
    thin,
)
from phalanx_train.engine.job_view import JobView
from phalanx_train.ipc.control import ControlPage
from phalanx_train.protocol.records import Checkpoint, Job, Phase, RecordError, Seal, decode, encode
from phalanx_train.store.types import Put, Span, Store, StoreError, Txn, unchanged

_POLL_INTERVAL = 0.2  # seconds between reads of the workers' step
_LAST_WRITE = 1.0  # seconds by which the tally may delay the agent's exit


class _Stopwatch:
    """Times the steps of one epoch."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.marks: Marks = ()
        self.began = 0.0  # on the wall clock
        self.before: Tally | None = None
        self.knows_before = False
        self._started = self._seen = 0.0

    def start(self, step: int | None) -> None:
        self.began, self.marks = time.time(), () if step is None else ((step, 0.0),)
        self._started = self._seen = time.monotonic()

    def see(self, step: int) -> None:
        looked, self._seen = self._seen - self._started, time.monotonic()
        if self.marks and step > (last := self.marks[-1])[0]:
            # A long wait belongs to the step that followed it, and not to all that came before this read.
            wait = ((last[0] + 1, looked),) if step > last[0] + 1 and looked > last[1] else ()
            self.marks = thin((*self.marks, *wait, (step, self._seen - self._started)))

    def tally(self, now: float) -> Tally | None:
        if not self.knows_before or (not self.marks and self.before and self.before.marks):
            return self.before
        return extend(self.before, EpochTime(self.began, self._seen - self._started, self.marks), self.job, now)


class Timekeeper:
    """Keeps the tally while this node is the first member, and otherwise does nothing."""

    def __init__(self, view: JobView, store: Store, page: ControlPage, on_write: Callable[[], None]) -> None:
        self.sealed: Checkpoint | None = None
        self._view = view
        self._store = store
        self._page = page
        self._on_write = on_write
        self._stopwatch: _Stopwatch | None = None
        self._tally: Tally | None = None  # the latest that this agent has made, which the store's may lag

    @property
    def effective(self) -> EffectiveTime | None:
        """The run's effective time; None except on the first member."""
        view, tally = self._view, self._tally
        if tally is None or view.job.members[:1] != (view.me,):
            return None
        return effective(tally, view.job, self.sealed.step if self.sealed else 0, time.time())

    def enter(self, job: Job) -> None:
        """Begin an epoch."""
        self._stopwatch = _Stopwatch(job) if job.members[0] == self._view.me else None

    def passed(self, phase: Milestone, step: int) -> None:
        """Note a phase of the epoch's recovery. `step` is the one that the epoch restores."""
        if stopwatch := self._stopwatch:
            if phase == "restore" or (phase == "spawn" and not stopwatch.marks):
                stopwatch.start(step if phase == "restore" else None)
            elif phase == "first step":
                stopwatch.see(self._page.reached)
            self._view.notifier.notify()

    async def time_steps(self) -> None:
        """Poll the workers' step while they run, until cancelled."""
        while True:
            await self._view.notifier.until(self._is_running)
            assert self._stopwatch
            await self._time_epoch(self._stopwatch)

    async def _time_epoch(self, stopwatch: _Stopwatch) -> None:
        def has_ended() -> bool:
            return self._stopwatch is not stopwatch or not self._is_running()

        while not await self._view.notifier.until(has_ended, _POLL_INTERVAL):
            stopwatch.see(self._page.reached)
        if self._stopwatch is stopwatch:  # or else the page is another epoch's
            stopwatch.see(self._page.reached)
        self._tally = stopwatch.tally(time.time()) or self._tally

    async def keep_tally(self) -> None:
        """Write the tally periodically, and at the job's end. Only in Run, so that it never slows a recovery."""
        view = self._view
        try:
            while True:
                await view.notifier.until(lambda: self._is_running() and view.job.phase is Phase.RUN)
                await self._write()
                await view.notifier.until(self._has_first_step, PERIOD)
        finally:
            if self._stopwatch and self._stopwatch.began and view.job.phase.final:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._write(), _LAST_WRITE)

    def _is_running(self) -> bool:
        stopwatch, job = self._stopwatch, self._view.job
        return bool(stopwatch and stopwatch.began and stopwatch.job.epoch == job.epoch and job.phase.active)

    def _has_first_step(self) -> bool:
        """Whether the run's first step is unwritten.

        It is written at once, or a successor could not tell when it was.
        """
        stopwatch, tally = self._stopwatch, self._tally
        return bool(
            stopwatch and stopwatch.knows_before and len(stopwatch.marks) > 1 and tally and len(tally.marks) < 2
        )

    async def _write(self) -> None:
        view, stopwatch = self._view, self._stopwatch
        store, keys, seen = self._store, view.keys, view.seen
        if stopwatch is None or stopwatch.job.epoch != seen.record.epoch:
            return
        with contextlib.suppress(StoreError, RecordError):
            if not stopwatch.knows_before:
                stored = tally_in((await store.read(Span(keys.tally))).entries, stopwatch.job.run)
                known = (tally for tally in (self._tally, stored) if tally and tally.epoch < stopwatch.job.epoch)
                stopwatch.before, stopwatch.knows_before = max(known, key=lambda tally: tally.epoch, default=None), True
            # What a script does after its last step is neither training nor a loss.
            ended = seen.record.phase is Phase.SUCCEEDED and stopwatch.marks
            self._tally = tally = stopwatch.tally(stopwatch.began + stopwatch.marks[-1][1] if ended else time.time())
            if tally and not view.outage:
                await store.transact(Txn((unchanged(keys.job, seen.revision),), (Put(keys.tally, encode(tally)),)))
                seals = (await store.read(keys.seals)).entries
                self.sealed = decode(seals[-1].key, seals[-1].value, Seal).checkpoint if seals else None
                self._on_write()
