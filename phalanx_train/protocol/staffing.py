"""Asks the planner which agents are to be the next epoch's members."""

from collections.abc import Iterable
from typing import NamedTuple

from phalanx_train.planner import Cluster, Layout, Placement, Remedy, place, replan, why_not
from phalanx_train.planner.placement import keeps_tp_groups_whole, place_around
from phalanx_train.protocol.faults import is_gone
from phalanx_train.protocol.obstacles import Pending, Short, names
from phalanx_train.protocol.records import Agent, Peer
from phalanx_train.protocol.view import SPARE_WINDOW, View
from phalanx_train.topology import Node, Tree


class Gang(NamedTuple):
    members: tuple[Peer, ...]
    placed: str
    moved: bool = False


def staff(view: View, answered: dict[str, Agent]) -> Gang | Pending | Short:
    free = {node: agent for node, agent in answered.items() if not (agent.peer.shared and node in view.taken)}
    gang = _repair(view, answered, free) if view.job.members else _place(view, free)
    if isinstance(gang, Short) and (taken := answered.keys() - free.keys()):
        return Short(f"{gang.reason}; other jobs own {names(taken)}")
    return gang


def _place(view: View, free: dict[str, Agent]) -> Gang | Pending | Short:
    spec = view.job.spec
    least, most = spec.min_nodes if view.now >= view.last_call() else spec.max_nodes, spec.max_nodes
    tree, layout = tree_of(agent.peer for agent in free.values()), Layout(spec.workers, spec.tp, spec.pp)
    # --node-rank pins a node to its place in the gang or, past the last, makes it a spare.
    positions = {node: agent.position for node, agent in free.items() if agent.position is not None}
    pinned = {node: position for node, position in positions.items() if position < most}
    cluster = Cluster(tree, free.keys() - positions.keys())
    if len(pinned) + len(cluster.free) < least:
        return Short(_roll_call(free, least, most))
    if view.now < view.quiet_from():
        return Pending("nodes are still joining")
    if pinned:
        placement = place_around(cluster, layout, pinned, least, most)
        if not placement or not keeps_tp_groups_whole(placement, layout):
            return Short(f"in the order of --node-rank, these nodes do not make whole groups of --tp {spec.tp}")
    elif not (placement := place(cluster, layout, least, most)):
        return Short(why_not(cluster, layout, least, most))
    return _gang(placement, free, "the order of --node-rank" if pinned else "the narrowest domain that had room")


def _roll_call(free: dict[str, Agent], least: int, most: int) -> str:
    here = {node: agent.position for node, agent in free.items() if (agent.position or 0) < most}
    count = f"{len(here)} of {least} nodes are here ({names(here)})"
    if not here or None in here.values():
        return count
    missing = [str(position) for position in range(most) if position not in here.values()]
    return f"{count}; missing are those of --node-rank {', '.join(missing[:8])}{', ...' * (len(missing) > 8)}"


def _repair(view: View, answered: dict[str, Agent], free: dict[str, Agent]) -> Gang | Pending | Short:
    """Survivors keep their ranks, and a spare takes those of the node that it replaces (rule 7)."""
    job, spec = view.job, view.job.spec
    if not any(is_gone(view, member) for member in job.members):
        return Gang(job.members, job.placed)
    if len(answered) < len(view.live) and view.waited < SPARE_WINDOW:
        return Pending("a spare has not answered")
    # A node whose agent was started again takes its own place back.
    lost = {m.node for m in job.members if m.node not in free or free[m.node].peer.workers != m.workers}
    tree = tree_of([*(agent.peer for agent in free.values()), *job.members])
    before = Placement(tree, tuple(member.node for member in job.members))
    # A sealed checkpoint is restored at the world size that wrote it.
    least = len(job.members) if view.seals else spec.min_nodes
    warm = {node for node, agent in free.items() if agent.warm}
    layout = Layout(job.members[0].workers, spec.tp, spec.pp)
    if not (repair := replan(Cluster(tree, free.keys() - set(before.nodes)), before, layout, lost, least, warm)):
        return Short(f"no spare can replace {names(lost)}" + " within one NVLink domain" * (layout.block > 1))
    after = repair.placement.nodes
    if len(after) == len(before.nodes):
        moved = any(old != new and old not in lost for old, new in zip(before.nodes, after, strict=True))
    else:
        moved = repair.remedy is Remedy.SHRINK and spec.tp * spec.pp > 1
    return _gang(repair.placement, free, repair.remedy)._replace(moved=moved)


def _gang(placement: Placement, free: dict[str, Agent], why: str) -> Gang:
    members = tuple(free[node].peer for node in placement.nodes)
    return Gang(members, f"in {placement.span}, by {why}" if any(peer.rack for peer in members) else "")


def tree_of(peers: Iterable[Peer]) -> Tree:
    return Tree(
        {peer.node: Node(peer.node, peer.workers, path=peer.path, nvlink=peer.nvlink) for peer in peers}.values()
    )
