"""The gang that would follow the job's present one. Asking for a move and committing it both rest on this."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from phalanx_train.planner import Cluster, Layout, Placement, Remedy, Repair, replan
from phalanx_train.planner.placement import grow, tighten
from phalanx_train.protocol.obstacles import Short, names
from phalanx_train.protocol.records import AgentRecord, Peer, Standing
from phalanx_train.protocol.view import View
from phalanx_train.topology import Node, Tree


class Gang(NamedTuple):
    """The members of an epoch, in rank order, and why they were chosen."""

    members: tuple[Peer, ...]
    placed: str
    moved: bool = False

    @classmethod
    def of(cls, placement: Placement, agents: Mapping[str, AgentRecord], why: str, moved: bool = False) -> "Gang":
        """The gang that a placement makes of these agents."""
        members = tuple(agents[node].peer for node in placement.nodes)
        return cls(members, f"in {placement.span}, by {why}" if any(peer.rack for peer in members) else "", moved)

    def has(self, node: str) -> bool:
        """Whether the node is a member."""
        return any(member.node == node for member in self.members)


def tree_of(peers: Iterable[Peer]) -> Tree:
    """The topology that these agents have reported."""
    nodes = (Node(p.node, p.workers, path=p.path, nvlink=p.nvlink, rails=p.rails or ()) for p in peers)
    return Tree({node.name: node for node in nodes}.values())


def is_wider(gang: Sequence[Peer], other: Sequence[Peer]) -> bool:
    """Whether a gang spans a higher domain than another."""
    tree = tree_of([*other, *gang])
    spans = [tree.span(peer.node for peer in peers) for peers in (gang, other)]
    return spans[0].level > spans[1].level


def unowned(view: View, agents: Mapping[str, AgentRecord]) -> dict[str, AgentRecord]:
    """The agents whose nodes no other job owns. A job that runs owns its members, whatever a late watch says."""
    taken = view.taken - {member.node for member in view.job.members if view.job.phase.active}
    return {node: agent for node, agent in agents.items() if not (agent.peer.shared and node in taken)}


def successor(view: View, agents: Mapping[str, AgentRecord]) -> Gang | Short:
    """The next gang that these `agents` can make, or why they can make none.

    Survivors keep their ranks, and a spare takes those of the node that it replaces (rule 7).
    """
    job, free = view.job, unowned(view, agents)
    tightening = job.move is not None and job.move.tighten
    intact = all(m.node in free and free[m.node].peer == m and m.node not in view.concerns for m in job.members)
    if intact and not tightening and len(job.members) == min(job.spec.max_nodes, len(free)):
        return Gang(job.members, job.placed)
    return _Succession(view, free).choose(tightening)


class _Succession:
    def __init__(self, view: View, free: Mapping[str, AgentRecord]) -> None:
        job = self._job = view.job
        self._free = free
        self._concerns = view.concerns
        self._tree = tree_of([*(agent.peer for agent in free.values()), *job.members])
        self._before = Placement(self._tree, tuple(member.node for member in job.members))
        self._layout = Layout(job.members[0].workers, job.spec.tp, job.spec.pp)
        self._spares = free.keys() - set(self._before.nodes)
        self._sound = self._spares - view.concerns.keys()
        self._warm = {node for node, agent in free.items() if agent.warm}

    def choose(self, tightening: bool) -> Gang | Short:
        job, free, before = self._job, self._free, self._before
        # A node whose agent was started again takes its own place back.
        lost = {m.node for m in job.members if m.node not in free or free[m.node].peer.workers != m.workers}
        lost |= {node for node in before.nodes if node in free and free[node].leaving}
        doubted = {node for node in self._spares - self._sound if self._concerns[node].standing.is_guess}
        if repair := self._repair(lost, self._sound):
            repair = self._shed(lost, repair)
        elif not (repair := self._repair(lost, self._sound | doubted)):
            where = " within one NVLink domain" if self._layout.block > 1 else ""
            return Short(f"no spare can replace {names(lost)}{where}")

        after, why = repair.placement, str(repair.remedy)
        if len(after.nodes) < len(before.nodes):
            return Gang.of(after, free, why, repair.remedy is Remedy.SHRINK and job.spec.tp * job.spec.pp > 1)
        survivors = set(before.nodes) - lost - self._concerns.keys()  # a move may have left some of them free
        rest = (self._sound | survivors) - set(after.nodes)
        if larger := grow(Cluster(self._tree, rest), after, self._layout, job.spec.max_nodes):
            after, why = larger, "growth onto the nearest spares"
        elif tightening and (tighter := self._tighten(after, rest)):
            after, why = tighter, "a move to a narrower domain"
        if tuple(free[node].peer for node in after.nodes) == job.members:
            return Gang(job.members, job.placed)
        moved = any(old != new and old not in lost for old, new in zip(before.nodes, after.nodes, strict=False))
        return Gang.of(after, free, why, moved)

    def _shed(self, lost: set[str], repair: Repair) -> Repair:
        """Add to `lost` the members that the job would do without, and can, the weightiest first."""
        concerns = [self._concerns[node] for node in self._before.nodes if node in self._concerns and node not in lost]
        for concern in sorted(concerns, key=lambda concern: concern.standing.order):
            without = self._repair(lost | {concern.node}, self._sound)
            least = len(repair.placement.nodes) if concern.standing is Standing.SLOW else 1
            if without and len(without.placement.nodes) >= least:
                lost.add(concern.node)
                repair = without
        return repair

    def _repair(self, lost: set[str], spares: set[str]) -> Repair | None:
        cluster = Cluster(self._tree, spares)
        return replan(cluster, self._before, self._layout, lost, self._job.spec.min_nodes, self._warm)

    def _tighten(self, gang: Placement, spares: set[str]) -> Placement | None:
        nodes = self._tree.nodes
        slots = {nodes[node].slots for node in gang.nodes}
        if self._job.move and self._job.move.onto:
            spares = spares.intersection((*self._job.move.onto, *self._before.nodes))
        return tighten(
            Cluster(self._tree, (node for node in spares if {nodes[node].slots} == slots)), gang, self._layout
        )
