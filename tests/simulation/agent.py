"""An agent without its event loop: each method is one thing that it can do next, and says whether it did.

What it decides, sends, mirrors and holds is production code, and so is the order of its lifecycle.
"""

import contextlib
import math

from msgspec.structs import replace

from phalanx_train.engine.detector import neighbours, watched
from phalanx_train.protocol import agent as actions
from phalanx_train.protocol import lifecycle
from phalanx_train.protocol.decide import decide
from phalanx_train.protocol.keys import CLAIMS, Keys
from phalanx_train.protocol.lifecycle import AgentError, NodeView, Signals, WorkersView
from phalanx_train.protocol.records import (
    Accusation,
    AgentRecord,
    BrokenLink,
    Cause,
    Failure,
    Fault,
    Job,
    Stall,
    decode,
)
from phalanx_train.protocol.view import Deserted, RecordCache, Seen
from phalanx_train.store.types import LeaseLostError, Span, StoreUnavailableError
from tests.simulation.line import Watch
from tests.simulation.referee import require
from tests.simulation.shards import Shards
from tests.simulation.workers import Workers

NO_ANSWER = contextlib.suppress(StoreUnavailableError, LeaseLostError)
_MOST_ACTIONS = 20  # in a row, while nothing else happens


class SimulatedAgent:
    def __init__(self, world, job_id, peer):
        self.world, self.keys, self.peer = world, Keys(job_id), peer
        self.up, self.record, self.epoch = True, None, 0
        self.has_reported, self._fenced, self._stopping = False, 0, False
        self.record_cache, self.shards = RecordCache(self.keys), Shards(self)
        self.workers = Workers(self, job_id in world.recoverable)
        self.needed, self._broken = set(), set()  # the peers to which a request has failed, and a probe
        self._published, self._revision, self._deserted = None, 0, ()
        self.lease, self._renewed_at, self._unbroken_since = world.store.grant(), world.now, world.now
        self._watches = {
            name: Watch(world.store, span, lambda changes: self.record_cache.apply(changes, world.now))
            for name, span in (("job", self.keys.everything), ("claims", CLAIMS))
        }

    @property
    def job(self):
        return self.record_cache.job.record

    @property
    def awake(self):
        return self.up and self.peer.node not in self.world.paused

    @property
    def connected(self):
        return self.awake and self.peer.node not in self.world.cut

    @property
    def aborted(self):
        return self.record.cause is not None and self.record.cause.fault is Fault.ABORT

    def update(self, **changes):
        self.record = replace(self.record, **changes)

    def propose(self, fault):
        if not lifecycle.can_propose(self.record.cause, fault, self.epoch):
            return False
        failure = Failure(0, 1, self.world.now) if fault is Fault.CRASH else None
        self.update(cause=Cause(fault, self.epoch, self.peer.node, "simulated", failure))
        return True

    def feel(self, concern, how):
        """Say that the node is `suspect`, `cordoned` or `slow`, or take that back."""
        before = self.record
        self.update(**{concern: "simulated" * (how == "yes")})
        return self.record != before

    def leave(self):
        """A notice. At the second, the leaver waits no longer for a step."""
        if self.record.leaving:
            return bool(self.shards.job) and self.propose(Fault.MOVE)
        if self.peer in self.job.members:
            self.update(leaving="SIGTERM")
        return bool(self.record.leaving)

    def interrupt(self):
        """A signal for which the job stops, whatever spares it has."""
        if self.record.stopping or self.record.leaving or self.peer not in self.job.members:
            return False
        self.update(stopping="SIGINT")
        return True

    def watch(self, verdict="true"):
        """Report a stall while any of the epoch's workers has hung; or, if `hasty`, while none has."""
        if not (job := self.shards.job):
            return False
        hung = verdict == "hasty" or any(self.world.by_peer[member].shards.hung == job.epoch for member in job.members)
        before, stall = self.record, Stall(job.epoch, ((self.shards.step, 0),) * self.peer.workers)
        self.update(stall=stall if hung else None)
        return self.record != before

    def reaches(self, peer):
        return peer == self.peer or (
            self.world.by_peer[peer].awake and self.world.are_linked(self.peer.node, peer.node)
        )

    def probe(self, age):
        """Report the watched peers that are alive and out of reach; `lasting` if that has gone on for long enough."""
        peers = watched(self.job, self.peer, self._broken | self.needed)
        self._broken = {peer for peer in peers if self.world.is_up(peer) and not self.reaches(peer)}
        self.needed &= self._broken
        before = self.record
        lasting = {link.incarnation for link in before.broken_links if link.lasting}
        links = (
            BrokenLink(peer.incarnation, age == "lasting" or peer.incarnation in lasting, peer in self.needed)
            for peer in sorted(self._broken, key=lambda peer: peer.incarnation)
        )
        self.update(broken_links=tuple(links))
        return self.record != before

    def end(self):
        self.up = False
        for watch in self._watches.values():
            watch.close()

    def pass_time(self):
        """Renew the lease, or let it run out."""
        world, overdue = self.world, self.world.now - self._renewed_at > self.world.TTL
        if self.connected:
            if not self.lease:
                self.lease, self._unbroken_since = world.store.grant(), world.now
            self._renewed_at = world.now
        elif overdue and self.lease:
            self._revoke()

    def join(self, spec):
        """Rule 10, on a fresh read. False if the job lists only agents that have died."""
        world, seen = self.world, self.record_cache.job
        if not self.record_cache.agents:
            job = actions.new_run(seen and seen.record, spec, "key", self.peer.node)
            self.record = AgentRecord(run=job.run, peer=self.peer, stopped=job.over)
            txn = actions.found(self.keys, seen, job, self.record, self.lease)
        elif any(
            each.record.run == self.job.run and world.is_up(each.record.peer)
            for each in self.record_cache.agents.values()
        ):
            self.record = AgentRecord(run=self.job.run, peer=self.peer, stopped=self.job.over)
            namesake = self.record_cache.agents.get(self.keys.agent(self.peer.node))
            txn = actions.report(self.keys, self.record, namesake.revision if namesake else 0, self.lease)
        else:
            return False
        self._revision, self._published = world.line.send(txn, "ok"), (self.record, self.lease)
        return self.hear("job", "all")

    def hear(self, what, how):
        return self.connected and self._watches[what].deliver(how)

    def react(self, how_many="all"):
        """Perform the lifecycle's actions until it waits; or only `one`, so that anything can come in between."""
        performed = 0
        while self.up and not (performed and how_many == "one") and (action := lifecycle.next_action(self._node())):
            if isinstance(action, lifecycle.StopWorkers) and not self.workers.stop(action.may_stay):
                return True
            self._perform(action)
            self.world.referee.check_agent(self)
            performed += 1
            require("AgentsComeToRest", performed < _MOST_ACTIONS)
        return bool(performed)

    def _node(self):
        record, vault, error = self.record, self.shards.vault, None
        if self.job.run != record.run:
            error = AgentError.SUPERSEDED
        elif record.leaving and lifecycle.is_replaced(self.job, self.peer):
            error = AgentError.OTHER
        workers = WorkersView(stateful=True, recoverable=self.workers.recoverable, fenced=self._fenced >= self.epoch)
        return NodeView(
            job=self.job,
            record=record,
            epoch=self.epoch,
            vault_epoch=vault.epoch,
            vault_over=vault.over,
            workers=workers if self.shards.job else None,
            signals=Signals(leaving=bool(record.leaving), stopping=self._stopping),
            error=error,
        )

    def _perform(self, action):
        match action:
            case lifecycle.OpenVault(epoch, restore):
                self.shards.vault.begin(epoch, restore)
            case lifecycle.StartWorkers(job):
                self.epoch = job.epoch
                self.shards.enter(job)
                self.workers.start(job)
            case lifecycle.Fence(epoch):
                self.shards.vault.fence(epoch)
                self._fenced = epoch
            case lifecycle.StopWorkers():
                self.shards.job = None
            case lifecycle.Propose(fault):
                self.propose(fault)
            case lifecycle.BeginExit():
                self._stopping = True
            case lifecycle.ReportStopped(epoch):
                self.update(stopped=epoch, holdings=self.shards.vault.holdings())
                self.has_reported = True
            case lifecycle.Exit():
                self.end()
                if self.peer.node not in self.world.cut:
                    self._revoke()

    def publish(self, fate):
        if not self.connected or not self.lease or self._published == (self.record, self.lease):
            return False
        self._published = None
        with NO_ANSWER:
            txn = actions.report(self.keys, self.record, self._revision, self.lease)
            if revision := self.world.line.send(txn, fate):
                self._published, self._revision = (self.record, self.lease), revision
            else:
                entries = self.world.store.read(Span(self.keys.agent(self.peer.node))).entries
                self._revision = entries[0].revision if entries else 0
        return True

    def decide(self, fate):
        if not self.connected or self.job.run != self.record.run:
            return False
        broken = not self.lease or self.world.now - self._renewed_at > self.world.TTL
        view = self.record_cache.view(self.world.now, math.inf if broken else self._unbroken_since, self._deserted)
        if (decision := decide(view)) is None:
            return False
        with NO_ANSWER:
            self.world.line.send(decision.txn, fate)
        return True

    def survey(self):
        """Look for jobs that have a claim and no agent."""
        store, before, self._deserted = self.world.store, self._deserted, ()
        for keys in map(Keys.of, self.record_cache.claims if self.connected else ()):
            if keys != self.keys and not store.read(keys.agents).entries:
                (entry,) = store.read(Span(keys.job)).entries
                self._deserted += (Deserted(keys, Seen(decode(entry.key, entry.value, Job), entry.revision)),)
        return before != self._deserted

    def notice(self, fate):
        """Rule 9: accuse a neighbour whose port refuses."""
        for peer in neighbours(self.job, self.peer):
            if not self.world.is_up(peer) and peer.incarnation not in self.record_cache.accusations:
                return self.accuse(peer, fate)
        return False

    def accuse(self, peer, fate):
        if self.connected:
            with NO_ANSWER:
                accusation = Accusation(accuser=self.peer.node, evidence="refused")
                self.world.line.send(actions.accuse(self.keys, peer, accusation), fate)
        return self.connected

    def answer(self, fate):
        if not self.connected or self.keys.accusation(self.peer.incarnation) not in self.record_cache.accusations:
            return False
        with NO_ANSWER:
            self.world.line.send(actions.answer(self.keys, self.peer), fate)
        return True

    def _revoke(self):
        self.world.store.revoke(self.lease)
        self.lease = 0
        self.world.referee.follow()
