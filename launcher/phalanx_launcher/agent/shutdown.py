"""What a signal means for this agent: the job stops, or goes on without it. It also holds the timeouts of both."""

import logging
import signal
import time

from phalanx_train.engine.job_view import JobView
from phalanx_train.engine.reporter import Reporter
from phalanx_train.errors import InfrastructureError, PhalanxError
from phalanx_train.protocol.lifecycle import Signals, is_replaced
from phalanx_train.protocol.view import NOTICE_WINDOW
from phalanx_train.util.aio import Runtime

log = logging.getLogger(__name__)

_STEP_SHARE = 0.75  # of the shutdown timeout. The rest is for its replacement to fetch the shards, or workers to exit
_REPEAT_WINDOW = 0.1  # seconds. `timeout` and the like signal a process, and then its group


class HandedOverError(InfrastructureError):
    """The agent has left a job that goes on."""


class ShutdownHandler:
    """Tells the job of the agent's signals, and waits for a handover or a last step up to `--shutdown-timeout`."""

    def __init__(self, runtime: Runtime, shutdown_timeout: float) -> None:
        self.signals: list[signal.Signals] = []
        self._leaving = False  # it is for the engine to say whether the job can do without this node
        self.stopping = False  # no step is waited for any more: the workers are to end now, and then this agent
        self._answered = self._overdue = False
        self._signalled_at = 0.0
        self._runtime = runtime
        self._notifier = runtime.notifier
        self._view: JobView | None = None  # until the agent has joined
        self._reporter: Reporter | None = None
        self._serves_store = False
        self._timeout = max(shutdown_timeout, 2 * NOTICE_WINDOW)

    @property
    def state(self) -> Signals:
        """What the lifecycle needs to know of the signals."""
        return Signals(
            first=self.signals[0] if self.signals else None,
            leaving=self._leaving,
            undecided=bool(self.signals) and not (self._answered or self.stopping),
            stopping=self.stopping,
        )

    @property
    def is_repeated(self) -> bool:
        """Whether a second signal has come."""
        return len(self.signals) > 1

    @property
    def in_a_hurry(self) -> bool:
        """Whether nothing more is waited for, after a second signal or the shutdown timeout."""
        return self.is_repeated or self._overdue

    def follow(self, view: JobView, reporter: Reporter, serves_store: bool) -> None:
        """Note that the agent has joined its job. Until then, a signal just ends it."""
        self._view, self._reporter, self._serves_store = view, reporter, serves_store
        self._notifier.notify()

    def on_signal(self, number: signal.Signals) -> None:
        """Take a signal. One that repeats the first within a moment counts as the same."""
        if not self.signals:
            self._signalled_at = time.monotonic()
            # The embedded store would go with its host.
            self._leaving = number is signal.SIGTERM and self._is_running_member() and not self._serves_store
        elif self.signals == [number] and time.monotonic() < self._signalled_at + _REPEAT_WINDOW:
            return
        self.signals.append(number)
        self._notifier.notify()

    def stop_now(self) -> None:
        """Wait for no further step: have the workers end now, and then this agent."""
        self.stopping = True
        self._notifier.notify()

    async def run(self) -> None:
        """Wait for a signal or for the job to stop, and then see the handover or the stop through."""
        await self._notifier.until(lambda: self.signals or self._job_stops())
        began = time.monotonic()
        view, reporter = self._view, self._reporter
        if not (view and reporter):
            self.stop_now()
            raise PhalanxError(f"stopped by {self.signals[0].name}")
        if self._leaving:
            await self._leave(view, reporter, began)
        if self._job_stops() or not self._leaving:
            await self._stop(view, reporter, began)

    async def _stop(self, view: JobView, reporter: Reporter, began: float) -> None:
        """A member's signal stops the job. A spare just leaves, unless the job is stopping."""
        notifier = self._notifier

        def has_ended() -> bool:
            return view.job.phase.final

        if self._is_running_member():
            await self._wait_for_step(view, reporter, began)
            self.stop_now()
            await notifier.until(has_ended, view.job.spec.lease_ttl)
        elif self._job_stops():  # it may hold replicas
            await notifier.until(lambda: has_ended() or self.signals)
            await notifier.until(lambda: has_ended() or self.in_a_hurry, self._timeout)
        self.stop_now()
        if not has_ended():
            self._runtime.fail(PhalanxError(f"stopped by {self.signals[0].name if self.signals else view.job.stop}"))

    async def _wait_for_step(self, view: JobView, reporter: Reporter, began: float) -> None:
        notifier = self._notifier
        if not self._job_stops():
            reporter.stopping(self.signals[0].name)
        if view.job.spec.cold_every is None:  # the seal would end with the agents
            return

        def is_over() -> bool:
            return self.stopping or self.in_a_hurry or view.job.phase.final

        timeout = min(view.job.spec.lease_ttl, _STEP_SHARE * self._timeout)
        if not await notifier.until(lambda: self._job_stops() or is_over(), timeout):
            log.warning("the store does not answer, so the current step cannot be saved")
            return
        self._answered = True
        notifier.notify()
        if not await notifier.until(is_over, began + _STEP_SHARE * self._timeout - time.monotonic()):
            log.warning(
                "no step was sealed within %g s, so the job stops at its last snapshot; a longer --shutdown-timeout "
                "would wait for one",
                _STEP_SHARE * self._timeout,
            )
            self._runtime.tasks.spawn(self._hurry_at(began + self._timeout))

    async def _hurry_at(self, deadline: float) -> None:
        """Workers that have had most of the timeout for a step do not get all of it again to exit."""
        await self._notifier.until(lambda: False, deadline - time.monotonic())
        self._overdue = True
        self._notifier.notify()

    async def _leave(self, view: JobView, reporter: Reporter, began: float) -> None:
        name, notifier = self.signals[0].name, self._notifier

        def may_go() -> bool:
            return view.job.phase.final or self._job_stops() or is_replaced(view.job, view.me) or self.in_a_hurry

        def is_answered() -> bool:
            return may_go() or bool(view.job.move) or view.is_over

        reporter.leaving(name)
        timeout = min(NOTICE_WINDOW + view.job.spec.lease_ttl, _STEP_SHARE * self._timeout)
        if not await notifier.until(is_answered, timeout) and view.outage:
            raise HandedOverError(f"leaving after {name}: the store does not answer, so there is no handover")
        self._answered = True
        notifier.notify()
        if not await notifier.until(may_go, began + _STEP_SHARE * self._timeout - time.monotonic()):
            if not view.is_over:
                reporter.hand_over(view.me.node, f"the node is leaving ({name}), and cannot wait for a step")
            await notifier.until(may_go, (1 - _STEP_SHARE) * self._timeout)
        if not (view.job.phase.final or self._job_stops()):
            outcome = (
                "the job goes on without this node"
                if is_replaced(view.job, view.me)
                else "the handover was not finished"
            )
            self._runtime.fail(HandedOverError(f"leaving after {name}: {outcome}"))

    def _job_stops(self) -> bool:
        return bool(self._view and self._view.job.stop)

    def _is_running_member(self) -> bool:
        return bool(self._view and self._view.is_member and not self._view.job.phase.final)
