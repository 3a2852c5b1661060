"""The pure protocol on a store in memory, with the test playing the agents and the clock."""

import math

from msgspec.structs import replace

from phalanx_train.protocol import agent as actions
from phalanx_train.protocol.decide import decide
from phalanx_train.protocol.keys import Keys
from phalanx_train.protocol.records import (
    START,
    Accusation,
    AgentRecord,
    Cause,
    Checkpoint,
    Fault,
    Holding,
    Peer,
    Phase,
    Spec,
)
from phalanx_train.protocol.view import RecordCache
from phalanx_train.store.memory import MemoryStore
from phalanx_train.store.types import Span


class Stage:
    def __init__(self, nodes, size=2, job_id="job", store=None, shared=False, racks=(), least=None, wide="", **spec):
        self.store = store or MemoryStore(history=10_000)
        self.keys, self.spec = Keys(job_id), Spec("0", least or size, size, **spec)
        self.now, self.reachable_since = 0.0, -math.inf
        self.agents, self.leases, self._racks = {}, {}, dict(racks)
        self._record_cache, self._seen, self._shared, self._wide = RecordCache(self.keys), 1, shared, wide
        for node in nodes:
            self.join(node)

    @property
    def view(self):
        self._record_cache.apply(self.store.changes(Span.prefix("/"), self._seen), self.now)
        self._seen = self.store.revision
        return self._record_cache.view(self.now, self.reachable_since)

    @property
    def job(self):
        return self.view.job

    @property
    def seen_job(self):
        assert self.view
        return self._record_cache.job

    @property
    def gang(self):
        return "".join(member.node for member in self.job.members)

    def join(self, node):
        workers, path = 2 if node in self._wide else 1, tuple(self._racks.get(node, ""))
        peer = Peer(node, f"{node}{self.store.revision}", "127.0.0.1", 1, workers, self._shared, path=path)
        self.leases[node] = self.store.grant()
        if self.view and self._record_cache.agents:
            self.agents[node] = AgentRecord(run=self.job.run, peer=peer, stopped=self.job.over)
            return self.say(node)
        job = actions.new_run(self.view and self.job, self.spec, "key", node)
        self.agents[node] = AgentRecord(run=job.run, peer=peer, stopped=job.over)
        return self.store.transact(
            actions.found(self.keys, self._record_cache.job, job, self.agents[node], self.leases[node])
        )

    def say(self, node, **changes):
        self.agents[node] = replace(self.agents[node], **changes)
        entries = self.store.read(Span(self.keys.agent(node))).entries
        revision = entries[0].revision if entries else 0
        return self.store.transact(actions.report(self.keys, self.agents[node], revision, self.leases[node]))

    def crash(self, node, failure=None):
        self.say(node, cause=Cause(Fault.CRASH, self.job.epoch, node, "a worker failed", failure))

    def order(self, order, *arguments):
        """Whether an operator's order was taken."""
        decision = order(self.view, *arguments)
        return bool(decision and self.store.transact(decision.txn))

    def hand_over(self, but=""):
        """Play the members' part in the move that the engine asks for."""
        self.run()
        job = self.job
        self.say(job.members[0].node, cause=Cause(Fault.MOVE, job.epoch, job.move.node, job.move.detail))
        self.run(but)

    def expire(self, node):
        self.store.revoke(self.leases.pop(node))

    def come_back(self, node):
        self.leases[node] = self.store.grant()
        self.say(node)

    def accuse(self, node):
        self.store.transact(actions.accuse(self.keys, self.agents[node].peer, Accusation(accuser="x", evidence="no")))

    def kill(self, node):
        self.accuse(node)
        self.expire(node)
        self.wait(1)

    def wait(self, seconds):
        assert self.view
        self.now += seconds

    def checkpoint(self, step, holders, previous=START):
        """Seal a step. `holders` has, for each rank, the nodes that hold its shard."""
        name = Checkpoint(self.job.epoch, step)
        checksums = {rank: f"{name}/{rank}" for rank in range(len(holders))}
        for node, agent in self.agents.items():
            held = Holding(name, {rank: checksums[rank] for rank, nodes in enumerate(holders) if node in nodes})
            self.agents[node] = replace(agent, holdings=(*agent.holdings, held))
        assert self.store.transact(actions.seal(self.keys, self.seen_job, name, checksums, previous))
        return name

    def decide(self):
        return decide(self.view)

    def answer(self, but=""):
        """Have every live agent do what the job's record asks of it."""
        job = self.job
        for node in [node for node in self.leases if node not in but]:
            agent = self.agents[node]
            ready = job.epoch if job.phase.active and agent.peer in job.members else agent.ready
            if (agent.stopped, agent.ready) != (job.over, ready):
                self.say(node, stopped=job.over, ready=ready)

    def run(self, but="", until=None):
        """Let the engine and the agents go on until nothing is left to do, or the next decision is `until`."""
        for _ in range(50):
            self.answer(but)
            decision = self.decide()
            if decision is None or (until and decision.says.startswith(until)):
                return decision
            assert self.store.transact(decision.txn), decision.says
        raise AssertionError("the engine does not come to rest")


def running(nodes="abc", **options):
    stage = Stage(nodes, **options)
    stage.run()
    if not stage.job.members:  # for the last call, or a quiet second
        stage.wait(stage.spec.last_call_timeout)
        stage.run()
    assert (stage.job.phase, stage.job.epoch) == (Phase.RUN, 1)
    return stage
