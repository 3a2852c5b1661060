"""Jobs, nodes, a clock and one store. Each event is a line of text, and one that cannot happen does nothing.

job A 1 2 2 shared      a job of one to two nodes, with two replicas, on nodes that other jobs may share; then any flags
launch A n1             start A's agent on a node; w1 has two workers, p1 is private, n1@r is in rack r
A n1 publish delayed    that agent does one thing: see `act`
drain A n1 ok           an operator's order, as are `undo`, `defrag`, `restart` and `stop`
kill n1                 and the other methods under "The environment"
"""

from dataclasses import replace

from phalanx_train.protocol import orders
from phalanx_train.protocol.records import Fault, Peer, Phase, Spec, Standing
from phalanx_train.protocol.trials import is_held
from phalanx_train.store.memory import MemoryStore
from tests.simulation.agent import NO_ANSWER, SimulatedAgent
from tests.simulation.line import Line
from tests.simulation.referee import EVERYTHING, UNFIT, Referee, require, standing_of

DUTIES = (
    "hear job all",
    "hear claims all",
    "work",
    "react",
    "fetch",
    "watch",
    "probe lasting",
    "hand_over",
    "publish ok",
    "answer ok",
    "survey",
    "decide ok",
    "snapshot",
    "replicate",
    "seal ok",
)
_ROUNDS = 80
_SHUTDOWN_ROUND = 19  # 25 seconds in
_LULL = 40  # seconds in which a job that is going to grow does so, unless the node has a long record of failures


class World:
    TTL = 5

    def __init__(self):
        self.now, self.store = 0.0, MemoryStore(history=1_000_000)
        self.referee = Referee(self)
        self.line = Line(self.store, self.referee.follow)
        self.specs, self.agents, self.by_peer = {}, {}, {}
        self.paused, self.cut, self.isolated = set(), set(), set()  # cut from the store; isolated from peers
        self.severed, self._severed_from = None, ()  # for good: one node, from some of its peers or else from all
        self._shared, self.recoverable = {}, set()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for agent in self.by_peer.values():
            agent.end()

    @property
    def history(self):
        """The store's changes, and the revisions among them that began an epoch after the join timeout."""
        return self.store.changes(EVERYTHING, 1), sorted(self.referee.overdue)

    def is_up(self, peer):
        return self.by_peer[peer].up

    def are_linked(self, one, other):
        ends = {one, other}
        is_severed = self.severed in ends and (not self._severed_from or not ends.isdisjoint(self._severed_from))
        return one == other or not (is_severed or ends & self.isolated)

    def staff(self, view):
        agents = (agent for agent in self.agents.values() if agent.keys == view.keys)
        return [agent for agent in agents if agent.up and agent.record.run == view.job.run]

    def play(self, event):
        first, *words = event.split()
        happened = self.act(first, *words) if first.isupper() else getattr(self, first)(*words)
        self.referee.check_vaults()
        return happened

    def act(self, job_id, node, verb, *words):
        agent = self.agents.get((job_id, node))
        if not agent or not agent.awake:
            return False
        match verb, words:
            case (("fetch" | "snapshot" | "replicate" | "seal" | "hang" | "hand_over"), _):
                return getattr(agent.shards, verb)(*words)
            case (("work" | "stand_by" | "assume" | "bind" | "jam" | "lose"), _):
                happened = getattr(agent.workers, verb)(*words)
                self.referee.check_agent(agent)
                return happened
            case "rot", [index]:
                return agent.shards.rot(int(index))
            case (("crash" | "abort" | "refusal"), _):
                return bool(agent.shards.job) and agent.propose(Fault(verb))
            case "finish", _:
                agent.update(done=agent.record.ready)
                return True
            case "die", _:
                agent.end()
                return True
            case "slander", [other, fate]:
                return (job_id, other) in self.agents and agent.accuse(self.agents[job_id, other].peer, fate)
        return getattr(agent, verb)(*words)

    def settle(self):
        """Stop all faults, and let every agent do its duties in turn, until each job that can trains for good."""
        self.heal()
        newest = {job_id: view.seals[:1] for job_id, view in self.referee.views.items()}

        def trains(view):
            job, sealed = view.job, view.seals[:1] not in ((), newest[view.keys.job_id])
            is_live = all(self.is_up(member) for member in job.members)
            is_current = sealed and view.seals[0].checkpoint.epoch == job.epoch
            return job.phase is Phase.RUN and is_live and is_current and not (job.move or job.on_trial)

        wanting = "Recovers"
        for turn in range(_ROUNDS):
            lull = wanting != "Recovers"
            self.tick(_LULL if lull else 0.5 if turn < 2 * self.TTL else 2)
            for job_id in [job_id for job_id, view in self.referee.views.items() if is_held(view.job)]:
                self.restart(job_id, "ok")  # with mended code
            for job_id, node in list(self.agents):
                for duty in DUTIES:
                    self.play(f"{job_id} {node} {duty}")
                # No step is sealed across a cut, so a leaver runs out of its shutdown timeout.
                if self.severed and turn >= _SHUTDOWN_ROUND and self.agents[job_id, node].record.leaving:
                    self.play(f"{job_id} {node} leave")
            views = [view for view in self.referee.views.values() if self._can_train(view)]
            if turn < 2 * self.TTL or not all(map(trains, views)):
                wanting = "Recovers"
            elif not (wanting := next(filter(None, map(self._wanting, views)), None)) and lull:
                return True
        return require(wanting or "Recovers", False)

    def _can_train(self, view):
        job, rivals = view.job, self._rivals(view)
        seated = {member.node for member in job.members}
        peers = (agent.peer for agent in self.staff(view) if agent.peer.node != self.severed)
        usable = [peer for peer in peers if peer.node in seated or standing_of(view, peer.node) not in UNFIT]
        # Only a node of the same width replaces another, so no more is promised than the narrow ones can do.
        wide = any(member.workers > 1 and not self.is_up(member) for member in job.members)
        has_room = sum(peer.workers == 1 for peer in usable) >= job.spec.min_nodes + rivals and not (
            wide or (rivals and job.world_size > len(job.members))
        )
        if self.severed and (job.world_size > len(job.members) or self.referee.depends_on(view, self.severed)):
            return False
        return not job.phase.final and has_room and self.referee.is_intact(view)

    def _wanting(self, view):
        """The property by which a job that trains has yet to move. None moves once a member has finished."""
        job, rivals = view.job, self._rivals(view)
        if any(self.by_peer[member].record.done == job.epoch for member in job.members):
            return None
        sound = [agent.peer for agent in self.staff(view) if not standing_of(view, agent.peer.node)]
        standings = {standing_of(view, member.node) for member in job.members if member.workers == 1}
        if (
            standings - {None, Standing.SLOW}
            and sum(peer.workers == 1 for peer in sound) >= job.spec.min_nodes + rivals
        ):
            return "Vacates"
        return "Grows" if len(job.members) < min(job.spec.max_nodes, len(sound) - rivals) else None

    def _rivals(self, view):
        """The most nodes that other jobs may take."""
        others = [other for other in self.referee.views.values() if other is not view and self.staff(other)]
        return sum(other.job.spec.max_nodes for other in others if self._shared[view.keys.job_id])

    # The operator.

    def drain(self, job_id, node, fate):
        return self._order(job_id, lambda view: orders.drain(view, node), fate)

    def undo(self, job_id, node, fate):
        return self._order(job_id, lambda view: view.job.barred and orders.pardon(view, node), fate)

    def defrag(self, job_id, fate):
        return self._order(job_id, lambda view: (move := orders.tightening(view)) and move.decision, fate)

    def stop(self, job_id, fate):
        return self._order(job_id, orders.stop, fate)

    def restart(self, job_id, fate, when="later"):
        # Between epochs an order is guarded by every job's claim, and the referee keeps each with its own job.
        claims = {owner: claim for view in self.referee.views.values() for owner, claim in view.claims.items()}
        return self._order(job_id, lambda view: orders.restart(replace(view, claims=claims), when == "now"), fate)

    def _order(self, job_id, order, fate):
        view = self.referee.views.get(job_id)
        if not view or view.job.phase.final or not (decision := order(view)):
            return False
        with NO_ANSWER:
            self.line.send(decision.txn, fate)
        return True

    # The environment.

    def job(self, job_id, least, most, replicas, sharing, *flags):
        sizes = int(least), int(most), int(replicas)
        options = dict.fromkeys(("replace_stragglers", *flags), True)
        if options.pop("recoverable", False):
            self.recoverable.add(job_id)
        options["cold_every"] = 600 if options.pop("cold", False) else None
        self.specs[job_id] = Spec("0", *sizes, None, 20, self.TTL, 600, 1, hang_timeout=60, **options)
        self._shared[job_id] = sharing == "shared"
        return True

    def launch(self, job_id, node):
        earlier = self.agents.get((job_id, node))
        if job_id not in self.specs or (earlier and earlier.up) or node in self.paused | self.cut:
            return False
        workers, shared = 2 if node[0] == "w" else 1, self._shared[job_id] and node[0] != "p"
        peer = Peer(node, f"{node}-{len(self.by_peer)}", "host", 1, workers, shared, path=tuple(node.split("@")[1:]))
        agent = self.by_peer[peer] = SimulatedAgent(self, job_id, peer)
        if not agent.join(self.specs[job_id]):
            self.by_peer.pop(peer).end()
            return False
        self.agents[job_id, node] = agent
        return True

    def tick(self, seconds):
        self.now += float(seconds)
        for agent in self.by_peer.values():
            agent.pass_time()
        return True

    def arrive(self, index):
        return self.line.arrive(int(index))

    def kill(self, node):
        doomed = [agent for agent in self.agents.values() if agent.peer.node == node and agent.up]
        for agent in doomed:
            agent.end()
        return bool(doomed)

    def pause(self, node):
        return _add(self.paused, node)

    def disconnect(self, node):
        return _add(self.cut, node)

    def isolate(self, node):
        return _add(self.isolated, node)

    def sever(self, node, *others):
        """A cut between peers that `heal` does not mend."""
        if self.severed or node in others:
            return False
        self.severed, self._severed_from = node, others
        return True

    def outage(self):
        return any([self.disconnect(node) for _, node in self.agents])  # noqa: C419

    def heal(self, *nodes):
        ailing = self.paused | self.cut | self.isolated
        for ailment in (self.paused, self.cut, self.isolated):
            ailment -= set(nodes) or ailing
        return ailing != self.paused | self.cut | self.isolated


def _add(nodes, node):
    fresh = node not in nodes
    nodes.add(node)
    return fresh
