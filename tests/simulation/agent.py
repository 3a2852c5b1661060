"""An agent without its event loop: each method is one thing that it can do next, and says whether it did.

What it decides, sends, mirrors and holds is production code. Only the order of things is written here again.
"""

import contextlib
import math

from msgspec.structs import replace

from phalanx_train.engine.detector import neighbours, watched
from phalanx_train.protocol import agent as actions
from phalanx_train.protocol.decide import decide
from phalanx_train.protocol.keys import CLAIMS, Keys
from phalanx_train.protocol.records import (
    Accusation,
    AgentRecord,
    BrokenLink,
    Cause,
    Failure,
    Fault,
    Job,
    Phase,
    Stall,
    decode,
)
from phalanx_train.protocol.view import Deserted, RecordCache, Seen
from phalanx_train.store.types import LeaseLostError, Span, StoreUnavailableError
from tests.simulation.line import Watch
from tests.simulation.shards import Shards

NO_ANSWER = contextlib.suppress(StoreUnavailableError, LeaseLostError)


class SimulatedAgent:
    def __init__(self, world, job_id, peer):
        self.world, self.keys, self.peer = world, Keys(job_id), peer
        self.up, self.record, self.epoch = True, None, 0
        self.record_cache, self.shards = RecordCache(self.keys), Shards(self)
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
        earlier = self.record.cause
        if earlier and (earlier.fault is Fault.ABORT or (earlier.epoch == self.epoch and fault is not Fault.ABORT)):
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

    def react(self):
        """Stop the workers of an epoch that is over, and start those of the next."""
        job, before = self.job, (self.record, self.shards.vault.epoch)
        replaced = job.phase is Phase.RUN and self.peer not in job.members
        awaits_replacement = job.phase is Phase.WAITING and job.spec.replenished
        if job.run != self.record.run or job.phase.final or (self.record.leaving and (replaced or awaits_replacement)):
            self.end()
            if self.peer.node not in self.world.cut:
                self._revoke()
            return True
        cause = self.record.cause
        if self.shards.job and max(job.over, self.shards.vault.over, cause.epoch if cause else 0) < self.epoch:
            return False
        self.shards.job = None
        if job.over < self.epoch:
            self.propose(Fault.RETRY)
        if (over := max(job.over, self.epoch)) > self.record.stopped:
            self.shards.vault.fence(over)
            self.update(stopped=over, holdings=self.shards.vault.holdings())
        if job.phase.active and job.epoch > over:
            self.shards.vault.begin(job.epoch, job.restore)
            if self.peer in job.members:
                self.epoch = job.epoch
                self.shards.enter(job)
        return before != (self.record, self.shards.vault.epoch)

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
