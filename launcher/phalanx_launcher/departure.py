"""What a signal means for this agent: the job stops, or goes on without it."""

import signal
import time

from phalanx_train.engine.membership import Membership
from phalanx_train.errors import InfrastructureError, PhalanxError
from phalanx_train.protocol.records import Fault, Phase
from phalanx_train.protocol.view import NOTICE_WINDOW

_FOR_THE_STEP = 0.75  # of the shutdown timeout. The rest is for the heirs to fetch this node's shards


class HandedOverError(InfrastructureError):
    """The agent has left a job that goes on."""


class Departure:
    def __init__(self, membership: Membership, shutdown_timeout: float) -> None:
        self.signals: list[signal.Signals] = []
        self.leaving = False  # it is for the engine to say whether the job can do without this node
        self._answered = False
        self._membership = membership
        self._timeout = max(shutdown_timeout, 2 * NOTICE_WINDOW)

    @property
    def stopping(self) -> bool:
        return bool(self.signals) and not self.leaving

    @property
    def undecided(self) -> bool:
        """The signal may yet prove to be the whole job's, whose workers must then get it unfenced."""
        return self.leaving and not self._answered

    @property
    def in_a_hurry(self) -> bool:
        return len(self.signals) > 1

    def on_signal(self, number: signal.Signals) -> None:
        membership = self._membership
        if not self.signals and number is signal.SIGTERM and self._is_member():
            # The embedded store would go with its host.
            self.leaving = not (membership.link.server or membership.job.phase.final)
        self.signals.append(number)
        membership.bell.ring()

    async def run(self) -> None:
        await self._membership.bell.until(lambda: self.signals)
        await (self._leave if self.leaving else self._stop)(self.signals[0].name)

    async def _stop(self, name: str) -> None:
        """A member's signal stops the job. A spare just leaves."""
        membership = self._membership
        if self._is_member():
            evicted = membership.job.spec.replenished and self.signals[0] is signal.SIGTERM
            membership.propose(Fault.CUT_OFF if evicted else Fault.ABORT, f"stopped by {name}")
            await membership.bell.until(lambda: membership.job.phase.final, membership.job.spec.lease_ttl)
        membership.fail(PhalanxError(f"stopped by {name}"))

    async def _leave(self, name: str) -> None:
        membership, bell = self._membership, self._membership.bell

        def is_replaced() -> bool:
            job = membership.job
            # An heir that is yet to be started comes only once this agent has gone.
            return (job.phase is Phase.RUN and not self._is_member()) or (
                job.phase is Phase.WAITING and job.spec.replenished
            )

        def may_go() -> bool:
            return membership.job.phase.final or is_replaced() or self.in_a_hurry

        def is_answered() -> bool:
            return may_go() or bool(membership.job.move) or membership.is_over

        began = time.monotonic()
        membership.presence.update(leaving=name)
        patience = min(NOTICE_WINDOW + membership.job.spec.lease_ttl, _FOR_THE_STEP * self._timeout)
        if not await bell.until(is_answered, patience) and membership.presence.outage:
            raise HandedOverError(f"leaving after {name}: the store does not answer, so there is no handover")
        self._answered = True
        bell.ring()
        if not await bell.until(may_go, began + _FOR_THE_STEP * self._timeout - time.monotonic()):
            if not membership.is_over:
                membership.hand_over(membership.me.node, f"the node is leaving ({name}), and cannot wait for a step")
            await bell.until(may_go, (1 - _FOR_THE_STEP) * self._timeout)
        if not membership.job.phase.final:
            outcome = "the job goes on without this node" if is_replaced() else "the handover was not finished"
            membership.fail(HandedOverError(f"leaving after {name}: {outcome}"))

    def _is_member(self) -> bool:
        return self._membership.joined and self._membership.me in self._membership.job.members
