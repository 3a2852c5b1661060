"""Asks the planner which agents are to be the next epoch's members."""

from phalanx_train.planner import Cluster, Layout, place
from phalanx_train.planner.placement import keeps_tp_groups_whole, place_around, why_not
from phalanx_train.protocol.obstacles import Pending, Short, names
from phalanx_train.protocol.records import AgentRecord
from phalanx_train.protocol.succession import Gang, successor, tree_of, unowned
from phalanx_train.protocol.view import SPARE_WINDOW, View

_MAX_NAMED = 3


def staff(view: View, answered: dict[str, AgentRecord]) -> Gang | Pending | Short:
    """The next epoch's gang, from the agents that have `answered`; or why there is none yet."""
    free = unowned(view, answered)
    if view.job.members:
        gang = _repair(view, answered)
    else:
        gang = _place(view, {node: agent for node, agent in free.items() if node not in view.concerns})
    if not isinstance(gang, Short):
        return gang
    reasons = [gang.reason, *[str(view.concerns[node]) for node in sorted(free) if node in view.concerns][:_MAX_NAMED]]
    if taken := answered.keys() - free.keys():
        reasons.append(f"other jobs own {names(taken)}")
    return Short("; ".join(reasons))


def _is_out_of_time(view: View) -> bool:
    """The job fails unless it has a gang now, so it waits for no better one."""
    return view.waited >= view.job.spec.join_timeout


def _place(view: View, free: dict[str, AgentRecord]) -> Gang | Pending | Short:
    spec = view.job.spec
    settles = view.now >= view.last_call() or _is_out_of_time(view)
    least, most = spec.min_nodes if settles else spec.max_nodes, spec.max_nodes
    tree, layout = tree_of(agent.peer for agent in free.values()), Layout(spec.workers, spec.tp, spec.pp)
    # --node-rank pins a node to its place in the gang or, past the last, makes it a spare.
    positions = {node: agent.position for node, agent in free.items() if agent.position is not None}
    pinned = {node: position for node, position in positions.items() if position < most}
    cluster = Cluster(tree, free.keys() - positions.keys())
    if len(pinned) + len(cluster.free) < least:
        return Short(_describe_shortfall(free, least, most))
    if view.now < view.quiet_from() and not _is_out_of_time(view):
        return Pending("nodes are still joining")
    if pinned:
        placement = place_around(cluster, layout, pinned, least, most)
        if not placement or not keeps_tp_groups_whole(placement, layout):
            return Short(f"in the order of --node-rank, these nodes do not make whole groups of --tp {spec.tp}")
    elif not (placement := place(cluster, layout, least, most)):
        return Short(why_not(cluster, layout, least, most))
    return Gang.of(placement, free, "the order of --node-rank" if pinned else "the narrowest domain that had room")


def _describe_shortfall(free: dict[str, AgentRecord], least: int, most: int) -> str:
    here = {node: agent.position for node, agent in free.items() if (agent.position or 0) < most}
    count = f"{len(here)} of {least} nodes are here ({names(here)})"
    if not here or None in here.values():
        return count
    missing = [str(position) for position in range(most) if position not in here.values()]
    more = ", ..." if len(missing) > 8 else ""
    return f"{count}; missing are those of --node-rank {', '.join(missing[:8])}{more}"


def _repair(view: View, answered: dict[str, AgentRecord]) -> Gang | Pending | Short:
    """A nearer spare is worth a moment. One that saves the job another epoch is waited for, as while it is probed."""
    if _is_out_of_time(view):
        return successor(view, answered)
    if view.now < view.notices_close():
        return Pending("more nodes may be leaving")
    gang = successor(view, answered)
    if len(answered) == len(view.live) or (hoped := successor(view, view.live)) == gang:
        return gang
    matters = isinstance(gang, Gang) and (view.job.move or _worth(view, hoped) != _worth(view, gang))
    return Pending("a spare has not answered") if matters or view.waited < SPARE_WINDOW else gang


def _worth(view: View, gang: Gang | Short) -> tuple[int, int]:
    members = gang.members if isinstance(gang, Gang) else ()
    return len(members), sum(member.node not in view.concerns for member in members)
