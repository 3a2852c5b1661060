"""The paper's Replan: the cheapest repair of a gang that has lost nodes."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from enum import StrEnum
from itertools import chain, islice

from phalanx_train.planner.cluster import Cluster
from phalanx_train.planner.costs import Workload, is_worth_moving
from phalanx_train.planner.gang import Layout, Placement
from phalanx_train.planner.placement import place
from phalanx_train.planner.rails import Rails, is_on, rails_among
from phalanx_train.topology import Domain
from phalanx_train.topology.tree import NVLINK

_DEFAULT = Workload()


class Remedy(StrEnum):
    """The kinds of repair, in the order in which they are tried. Each value is shown to the user."""

    SPARE = "a spare inside the gang's span"
    LONE = "the nearest spare, since a gang of one node keeps its level anywhere"
    BLOCK = "a move of the TP block inside the gang's span, since its NVLink domain has no spare"
    GANG = "a move of the whole gang, which keeps its level"
    WIDER = "the nearest spare, which is outside the gang's span"
    REGROUP = "a new placement of the whole gang, since no spare fits"
    SHRINK = "a smaller gang, since no spare fits"


@dataclass(frozen=True)
class Repair:
    """A gang's new placement, and the kind of repair that gave it."""

    placement: Placement
    remedy: Remedy


def replan(
    cluster: Cluster,
    gang: Placement,
    layout: Layout,
    lost: Collection[str],
    least: int,
    preferred: Collection[str] = (),
    workload: Workload | None = _DEFAULT,
) -> Repair | None:
    """Repair `gang`, none of whose nodes is free, with `least` nodes or more. None means waiting.

    A spare on the gang's rails goes before any that gives no lower level. Then the nearest goes first, and then the
    `preferred`. Without a `workload`, a gang never moves to keep its level.
    """
    nodes, inside, moved_a_block = _patch(cluster, gang, layout, lost, preferred)
    patched = Placement(gang.tree, tuple(filter(None, nodes)))
    whole = len(patched.nodes) == len(nodes)
    if whole and inside:
        return Repair(patched, Remedy.BLOCK if moved_a_block else Remedy.SPARE if len(nodes) > 1 else Remedy.LONE)
    if whole:
        moved = _place_again(cluster, gang, layout, lost, len(nodes)) if workload else None
        if workload and moved and moved.level <= gang.level < patched.level:
            distance = gang.tree.span((*gang.nodes, *moved.nodes)).level
            dp = max(len(nodes) * layout.slots // (layout.tp * layout.pp), 1)
            if is_worth_moving(workload, dp, moved.level, patched.level, distance):
                return Repair(moved, Remedy.GANG)
        return Repair(patched, Remedy.WIDER)
    # The survivors of two broken blocks may make a whole one between them.
    regrouped = _place_again(cluster, gang, layout, lost, least) if layout.block > 1 else None
    if regrouped and len(regrouped.nodes) > len(patched.nodes):
        return Repair(regrouped, Remedy.REGROUP if len(regrouped.nodes) == len(nodes) else Remedy.SHRINK)
    sizes = layout.templates(least, len(patched.nodes))
    return Repair(Placement(gang.tree, patched.nodes[: sizes[0]]), Remedy.SHRINK) if sizes else None


def _patch(
    cluster: Cluster, gang: Placement, layout: Layout, lost: Collection[str], preferred: Collection[str]
) -> tuple[list[str | None], bool, bool]:
    """Replace each lost node with the nearest spare.

    Returns the nodes, with None where no spare fits; whether all spares came from inside the gang's span; and whether a
    block had to move.
    """
    tree, size = gang.tree, layout.block
    nodes: list[str | None] = list(gang.nodes)
    holes = sorted(map(gang.nodes.index, lost))
    taken: set[str] = set()
    inside = True
    wanted = [*rails_among(tree, (node for node in gang.nodes if node not in lost))[:1], ()]

    def spares(domain: Domain, like: str, rails: Rails) -> Iterator[str]:
        free = cluster.free_in(domain)
        if preferred:
            free = chain(
                filter(preferred.__contains__, free), (n for n in cluster.free_in(domain) if n not in preferred)
            )
        slots = tree.nodes[like].slots
        return (n for n in free if n not in taken and tree.nodes[n].slots == slots and is_on(tree, n, rails))

    def fill(first: int, found: list[str], domain: Domain) -> None:
        nonlocal inside
        nodes[first : first + len(found)] = found
        taken.update(found)
        inside = inside and (len(nodes) == 1 or gang.span.holds(domain))

    # Level by level, so that no lost node takes a distant spare that is the neighbour of another lost node.
    ancestors = {hole: list(islice(tree.home[gang.nodes[hole]].upwards(), None if size == 1 else 1)) for hole in holes}
    candidates = [(domain, rails, hole) for hole in holes for domain in ancestors[hole] for rails in wanted]
    level = gang.span.level
    for domain, rails, hole in sorted(candidates, key=lambda c: (max(c[0].level, level), not c[1], c[0].level)):
        if nodes[hole] == gang.nodes[hole] and (spare := next(spares(domain, gang.nodes[hole], rails), None)):
            fill(hole, [spare], domain)

    broken = sorted({hole - hole % size for hole in holes if nodes[hole] == gang.nodes[hole]})
    for first in broken:
        taken.difference_update(nodes[first : first + size])
        nodes[first : first + size] = [None] * size
        for domain in tree.home[gang.nodes[first]].upwards() if size > 1 else ():
            cliques = [each for each in domain.downwards() if each.level == NVLINK and cluster.counts[each] >= size]
            like = gang.nodes[first]
            blocks = (list(islice(spares(clique, like, rails), size)) for rails in wanted for clique in cliques)
            if found := next((block for block in blocks if len(block) == size), None):
                fill(first, found, domain)
                break
    return nodes, inside, bool(broken)


def _place_again(
    cluster: Cluster, gang: Placement, layout: Layout, lost: Collection[str], least: int
) -> Placement | None:
    """A new placement, in which the survivors count as free. Only a gang of equal nodes has one."""
    tree, survivors = gang.tree, [node for node in gang.nodes if node not in lost]
    slots = {tree.nodes[node].slots for node in gang.nodes}
    if len(slots) > 1:
        return None
    unlike = [node for node in cluster.free if tree.nodes[node].slots not in slots]
    cluster.release(survivors)
    cluster.take(unlike)
    try:
        return place(cluster, layout, least, len(gang.nodes))
    finally:
        cluster.take(survivors)
        cluster.release(unlike)
