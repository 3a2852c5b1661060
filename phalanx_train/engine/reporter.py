"""All that an agent tells its job."""

import asyncio
from typing import Any

from msgspec.structs import replace
from tenacity import retry, retry_if_exception_type, wait_fixed

from phalanx_train.engine.admission import Registration
from phalanx_train.engine.detector import Detector
from phalanx_train.engine.lease import AgentLease
from phalanx_train.errors import SupersededError
from phalanx_train.protocol import agent as actions
from phalanx_train.protocol.keys import Keys
from phalanx_train.protocol.lifecycle import can_propose
from phalanx_train.protocol.records import (
    Accusation,
    AgentRecord,
    BrokenLink,
    Cause,
    Checkpoint,
    Failure,
    Fault,
    Holding,
    Peer,
    Stall,
    decode,
)
from phalanx_train.store.mirror import RETRY_INTERVAL
from phalanx_train.store.types import LeaseLostError, Span, Store, StoreFullError, StoreUnavailableError, Txn
from phalanx_train.util.aio import Runtime


class Reporter:
    """Writes this agent's record. Each method changes the record at once, and `publish` sends it to the store."""

    def __init__(self, store: Store, keys: Keys, lease: AgentLease, runtime: Runtime, first: Registration) -> None:
        self.record = first.record
        self.epoch = 0  # the last in which this node was given ranks. Causes are about this one
        self.detector = Detector(first.record.peer, runtime.tasks, self._accuse, self._broken_links)
        self._me = first.record.peer
        self._store = store
        self._keys = keys
        self._lease = lease
        self._runtime = runtime
        self._published: tuple[AgentRecord, int] | None = first.record, first.lease
        self._revision = first.revision

    def warm(self, is_warm: bool) -> None:
        """Say whether the node's zygote is ready to fork workers."""
        self._update(warm=is_warm)

    def ready(self, epoch: int) -> None:
        """Say that the epoch's workers have started, and that the node holds its shards."""
        self._update(ready=epoch)

    def expects_state(self, is_expected: bool) -> None:
        """Say whether the code that is on trial has made a `State`, or may be about to."""
        self._update(expects_state=is_expected)

    def done(self, epoch: int) -> None:
        """Say that the epoch's workers have all exited 0."""
        self._update(done=epoch, stall=None)

    def workers_ended(self, reached: int, marks: Stall, stateful: bool) -> None:
        """Say how far the workers had come when they were stopped, and whether they had a `State`."""
        self._update(reached=reached, last_marks=marks, stateful=stateful, slow="")

    def stopped(self, epoch: int, holdings: tuple[Holding, ...], worker_port: int) -> None:
        """Say that the epoch is fenced and its workers are dead, what the vault holds, and the next epoch's port."""
        self._update(stopped=epoch, holdings=holdings, worker_port=worker_port)

    def leaving(self, signal_name: str) -> None:
        """Ask the job to go on without this node."""
        self._update(leaving=signal_name)

    def stopping(self, signal_name: str) -> None:
        """Ask the whole job to stop."""
        self._update(stopping=signal_name)

    def bid(self, checkpoint: Checkpoint) -> None:
        """Offer the first step after which this node's workers can halt for a planned move."""
        self._update(bid=checkpoint)

    def standing(self, suspect: str, cordoned: str) -> None:
        """Say what the health probes have found, and why the scheduler wants the node cleared."""
        self._update(suspect=suspect, cordoned=cordoned)

    def slow(self, detail: str) -> None:
        """Say by how much one of the node's ranks straggles; "" if none does."""
        self._update(slow=detail)

    def stall(self, stall: Stall | None) -> None:
        """Say where the workers have made no progress for the hang timeout; None once they do."""
        self._update(stall=stall)

    def final_write_ended(self, error: str) -> None:
        """Say that the node's part of the job's last cold write is over, and why it failed, if it did."""
        self._update(write_error=error)

    def propose(self, fault: Fault, detail: str, spoilt: str = "") -> None:
        """Ask for this node's epoch to end. The first reason stands, unless a later one stops the job."""
        self._propose(Cause(fault, self.epoch, self._me.node, detail, spoilt=spoilt))

    def hand_over(self, node: str, detail: str) -> None:
        """Ask for this node's epoch to end as planned, on account of `node`."""
        self._propose(Cause(Fault.MOVE, self.epoch, node, detail))

    def blame(self, failure: Failure, detail: str, fault: Fault = Fault.CRASH) -> None:
        """Report a worker's failure in this node's epoch, or put a better account in place of the last."""
        earlier = self.record.cause
        stands = earlier and (earlier.fault is Fault.ABORT or earlier.epoch == self.epoch)
        if not (earlier and stands) or earlier.fault in (Fault.CRASH, fault):
            self._update(cause=Cause(fault, self.epoch, self._me.node, detail, failure))

    def check_link(self, peer: Peer) -> None:
        """Test the link to `peer`, to which a request has failed, and report it for as long as it is broken."""
        self.detector.check(peer)

    def fail(self, error: BaseException) -> None:
        """Make this agent exit with `error`. The job sees a lost node."""
        self._runtime.fail(error)

    async def answer_accusation(self) -> None:
        """Withdraw a peer's accusation that this agent is dead."""
        await self._send(actions.answer(self._keys, self._me))

    async def publish(self) -> None:
        """Keep the store's copy of the record current, for ever. A new lease needs the record again (rule 8)."""
        while True:
            await self._runtime.notifier.until(lambda: self._published != (self.record, self._lease.id))
            record, lease = self.record, self._lease.id
            try:
                if revision := await self._store.transact(actions.report(self._keys, record, self._revision, lease)):
                    self._published, self._revision = (record, lease), revision
                else:
                    self._revision = await self._read_revision()
                self._lease.refusal = None
            except (StoreUnavailableError, LeaseLostError) as error:
                self._lease.refusal = error if isinstance(error, StoreFullError) else None
                self._published = None  # what the store holds is unknown
                await asyncio.sleep(RETRY_INTERVAL)

    def _update(self, **changes: Any) -> None:
        self.record = replace(self.record, **changes)
        self._runtime.notifier.notify()

    def _propose(self, cause: Cause) -> None:
        if can_propose(self.record.cause, cause.fault, cause.epoch):
            self._update(cause=cause)

    def _broken_links(self, links: tuple[BrokenLink, ...]) -> None:
        self._update(broken_links=links)

    async def _accuse(self, peer: Peer, evidence: str) -> None:
        await self._send(actions.accuse(self._keys, peer, Accusation(accuser=self._me.node, evidence=evidence)))

    @retry(retry=retry_if_exception_type(StoreUnavailableError), wait=wait_fixed(RETRY_INTERVAL))
    async def _send(self, txn: Txn) -> None:
        await self._store.transact(txn)

    async def _read_revision(self) -> int:
        for entry in (await self._store.read(Span(self._keys.agent(self._me.node)))).entries:
            if decode(entry.key, entry.value, AgentRecord).peer != self._me:
                raise SupersededError(f"another agent has joined the job as {self._me.node} while this one was cut off")
            return entry.revision
        return 0
