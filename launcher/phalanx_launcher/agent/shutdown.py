"""What a signal means for this agent: the job stops, or goes on without it. It also keeps a stop to its time."""

import logging
import signal
import time

from phalanx_train.engine.membership import Membership
from phalanx_train.errors import InfrastructureError, PhalanxError
from phalanx_train.protocol.records import Phase
from phalanx_train.protocol.view import NOTICE_WINDOW

log = logging.getLogger(__name__)

_FOR_THE_STEP = 0.75  # of the shutdown timeout. The rest is for heirs to fetch this node's shards, or workers to exit
_REPEAT_WINDOW = 0.1  # seconds. `timeout` and the like signal a process, and then its group


class HandedOverError(InfrastructureError):
    """The agent has left a job that goes on."""


class ShutdownHandler:
    def __init__(self, membership: Membership, shutdown_timeout: float) -> None:
        self.signals: list[signal.Signals] = []
        self.leaving = False  # it is for the engine to say whether the job can do without this node
        self.stopping = False  # no step is waited for any more: the workers are to end now, and then this agent
        self._answered = self._overdue = False
        self._signalled_at = 0.0
        self._membership = membership
        self._timeout = max(shutdown_timeout, 2 * NOTICE_WINDOW)

    @property
    def undecided(self) -> bool:
        """The signal may yet prove to be the whole job's, whose workers must then get it unfenced."""
        return bool(self.signals) and not (self._answered or self.stopping)

    @property
    def is_repeated(self) -> bool:
        return len(self.signals) > 1

    @property
    def in_a_hurry(self) -> bool:
        return self.is_repeated or self._overdue

    def on_signal(self, number: signal.Signals) -> None:
        membership = self._membership
        if not self.signals:
            self._signalled_at = time.monotonic()
            # The embedded store would go with its host.
            self.leaving = number is signal.SIGTERM and self._is_running_member() and not membership.link.server
        elif self.signals == [number] and time.monotonic() < self._signalled_at + _REPEAT_WINDOW:
            return
        self.signals.append(number)
        membership.notifier.ring()

    def stop_now(self) -> None:
        self.stopping = True
        self._membership.notifier.ring()

    async def run(self) -> None:
        await self._membership.notifier.until(lambda: self.signals or self._job_stops())
        began = time.monotonic()
        if self.leaving:
            await self._leave(self.signals[0].name, began)
        if self._job_stops() or not self.leaving:
            await self._stop(began)

    async def _stop(self, began: float) -> None:
        """A member's signal stops the job. A spare just leaves, unless the job is stopping."""
        membership, notifier = self._membership, self._membership.notifier

        def has_ended() -> bool:
            return membership.joined and membership.job.phase.final

        if self._is_running_member():
            await self._wait_for_step(began)
            self.stop_now()
            await notifier.until(has_ended, membership.job.spec.lease_ttl)
        elif self._job_stops():  # it may hold replicas
            await notifier.until(lambda: has_ended() or self.signals)
            await notifier.until(lambda: has_ended() or self.in_a_hurry, self._timeout)
        self.stop_now()
        if not has_ended():
            membership.fail(PhalanxError(f"stopped by {self.signals[0].name if self.signals else membership.job.stop}"))

    async def _wait_for_step(self, began: float) -> None:
        membership, notifier = self._membership, self._membership.notifier
        if not self._job_stops():
            membership.agent_lease.update(stopping=self.signals[0].name)
        if membership.job.spec.cold_every is None:  # the seal would end with the agents
            return

        def is_over() -> bool:
            return self.stopping or self.in_a_hurry or membership.job.phase.final

        timeout = min(membership.job.spec.lease_ttl, _FOR_THE_STEP * self._timeout)
        if not await notifier.until(lambda: self._job_stops() or is_over(), timeout):
            log.warning("the store does not answer, so the current step cannot be saved")
            return
        self._answered = True
        notifier.ring()
        if not await notifier.until(is_over, began + _FOR_THE_STEP * self._timeout - time.monotonic()):
            log.warning(
                "no step was sealed within %g s, so the job stops at its last snapshot; a longer --shutdown-timeout "
                "would wait for one",
                _FOR_THE_STEP * self._timeout,
            )
            membership.tasks.spawn(self._hurry_at(began + self._timeout))

    async def _hurry_at(self, deadline: float) -> None:
        """Workers that have had most of the timeout for a step do not get all of it again to exit."""
        await self._membership.notifier.until(lambda: False, deadline - time.monotonic())
        self._overdue = True
        self._membership.notifier.ring()

    async def _leave(self, name: str, began: float) -> None:
        membership, notifier = self._membership, self._membership.notifier

        def is_replaced() -> bool:
            job = membership.job
            # An heir that is yet to be started comes only once this agent has gone.
            return (job.phase is Phase.RUN and not self._is_running_member()) or (
                job.phase is Phase.WAITING and job.spec.replenished
            )

        def may_go() -> bool:
            return membership.job.phase.final or self._job_stops() or is_replaced() or self.in_a_hurry

        def is_answered() -> bool:
            return may_go() or bool(membership.job.move) or membership.is_over

        membership.agent_lease.update(leaving=name)
        timeout = min(NOTICE_WINDOW + membership.job.spec.lease_ttl, _FOR_THE_STEP * self._timeout)
        if not await notifier.until(is_answered, timeout) and membership.agent_lease.outage:
            raise HandedOverError(f"leaving after {name}: the store does not answer, so there is no handover")
        self._answered = True
        notifier.ring()
        if not await notifier.until(may_go, began + _FOR_THE_STEP * self._timeout - time.monotonic()):
            if not membership.is_over:
                membership.hand_over(membership.me.node, f"the node is leaving ({name}), and cannot wait for a step")
            await notifier.until(may_go, (1 - _FOR_THE_STEP) * self._timeout)
        if not (membership.job.phase.final or self._job_stops()):
            outcome = "the job goes on without this node" if is_replaced() else "the handover was not finished"
            membership.fail(HandedOverError(f"leaving after {name}: {outcome}"))

    def _job_stops(self) -> bool:
        return self._membership.joined and bool(self._membership.job.stop)

    def _is_running_member(self) -> bool:
        membership = self._membership
        return membership.joined and membership.me in membership.job.members and not membership.job.phase.final
