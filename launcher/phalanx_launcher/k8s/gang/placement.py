"""Asks the planner for a gang's nodes, and for those of its replacements."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from phalanx_launcher.k8s.gang.model import GangRequest
from phalanx_train.planner import Cluster, Layout, Placement, place, replan
from phalanx_train.planner.placement import grow, tighten, why_not
from phalanx_train.planner.rails import aligned
from phalanx_train.topology import Domain, Node, Tree
from phalanx_train.topology.tree import NVLINK


def choose(tree: Tree, free: Iterable[str], want: GangRequest) -> list[Node] | None:
    """Nodes for a gang, or None: members in the lowest domain that has room, then spares as near as can be.

    They all have the same rails, unless that would spread the members or the gang wider.
    """
    cluster = _cluster(tree, free, want)
    if not (best := _choose(cluster, want)):
        return None

    def as_narrow(part: Cluster) -> Placement | None:
        found = best if part is cluster else _choose(part, want)
        levels = [tree.span(each.nodes[: want.most]).level for each in (found or best, best)]
        return found if levels[0] <= levels[1] else None

    return [tree.nodes[node] for node in (aligned(cluster, as_narrow) or best).nodes]


def _choose(cluster: Cluster, want: GangRequest) -> Placement | None:
    tree, block = cluster.tree, want.layout.block
    room, blocks = cluster.capacities(1), cluster.capacities(block)
    lowest: dict[Domain, int] = {}  # the level that the members would have, within each domain that can hold them
    for domain in reversed(cluster.counts):
        if blocks[domain] * block >= want.most:
            lowest[domain] = min([domain.level, *(lowest[child] for child in domain.children if child in lowest)])
    if not (fitting := [each for each in lowest if room[each] >= want.size and _depth(each) >= want.depth]):
        return None
    domain = min(reversed(fitting), key=lambda each: (lowest[each], each.level, room[each]))
    cluster = cluster.only(cluster.free_in(domain))
    members = place(cluster, want.layout, want.most, want.most)
    assert members
    nodes = list(members.nodes)
    cluster.take(nodes)
    for spare in range(want.spares):  # spread over the gang, since a TP block can use only those of its NVLink domain
        near = tree.home[nodes[spare * want.most // want.spares]]
        nodes.append(
            next(node for each in near.upwards() for node in cluster.free_in(each) if _is_unreserved(cluster, node))
        )
        cluster.take(nodes[-1:])
    return Placement(tree, tuple(nodes))


def shortfall(tree: Tree, free: Iterable[str], want: GangRequest) -> str:
    """Why `choose` has found no nodes."""
    cluster = _cluster(tree, free, want)
    if not place(cluster, Layout(), want.size, want.size):
        return why_not(cluster, Layout(), want.size, want.size)
    if not place(cluster, want.layout, want.most, want.most):
        return why_not(cluster, want.layout, want.most, want.most)
    return f"no one {want.levels[want.depth - 1]} has room for all {want.size} nodes"


def replace_nodes(
    tree: Tree, free: Iterable[str], want: GangRequest, gang: Sequence[Node], lost: Sequence[str], more: int
) -> tuple[dict[str, Node], list[Node]]:
    """A replacement for each lost node that can have one, and up to `more` further nodes. Both may use the reserves.

    A bound pod cannot move, so this asks only for spares. Whether the job then moves a TP block is up to its engine.
    """
    cluster, before = _around(tree, free, want, gang)
    tree = cluster.tree
    repair = replan(cluster, before, Layout(), lost, least=1, workload=None) if lost else None
    holes, replacements = list(lost), {}
    for replacement in (node for node in repair.placement.nodes if node in cluster.free) if repair else ():
        holes.remove(hole := min(holes, key=lambda hole: tree.distance(hole, replacement)))
        replacements[hole] = tree.nodes[replacement]
    cluster.take(replacement.name for replacement in replacements.values())
    grown = grow(cluster, before, Layout(), len(gang) + more) or before
    return replacements, [tree.nodes[node] for node in grown.nodes[len(gang) :]]


def patch_group(
    tree: Tree, free: Collection[str], want: GangRequest, group: Sequence[Node], lost: Collection[str]
) -> list[Node] | None:
    """A whole group in its order, with the nearest free node for each that is lost or missing; or None.

    No engine will move its ranks, so a TP block that spans nodes is mended within its own NVLink domain.
    """
    nodes, spares, in_blocks = list(group), set(free).intersection(tree.nodes), want.layout.block > 1
    for index, hole in enumerate(group):
        spares.difference_update(node.name for node in nodes)
        if hole.name in lost:
            near = [node for node in spares if not in_blocks or tree.nodes[node].nvlink == hole.nvlink]
            if not (found := replace_nodes(tree, near, want, nodes, [hole.name], 0)[0]):
                return None
            nodes[index] = found[hole.name]
    if (missing := want.size - len(nodes)) and not in_blocks:
        nodes += replace_nodes(tree, spares.difference(node.name for node in nodes), want, nodes, [], missing)[1]
    return nodes if len(nodes) == want.size else None


def tighter_nodes(tree: Tree, free: Iterable[str], want: GangRequest, members: Sequence[Node]) -> list[Node]:
    """The free nodes with which a job's members would be in a narrower domain. They may be of the reserves."""
    cluster, before = _around(tree, free, want, members)
    after = tighten(cluster, before, want.layout) or before
    return [cluster.tree.nodes[node] for node in after.nodes if node in cluster.free]


def _around(tree: Tree, free: Iterable[str], want: GangRequest, gang: Sequence[Node]) -> tuple[Cluster, Placement]:
    """The free nodes within the gang's alignment, and the gang where its record has it."""
    placed = {node.name: replace(node, rails=tree.nodes.get(node.name, node).rails) for node in gang}
    tree = Tree((tree.nodes | placed).values())
    boundary = Domain(tree.home[gang[0].name].path[: want.depth])
    cluster = Cluster(tree, (node for node in free if node in tree.home and boundary.holds(tree.home[node])))
    return cluster, Placement(tree, tuple(placed))


def _depth(domain: Domain) -> int:
    return len(domain.path) - (domain.level == NVLINK)


def _cluster(tree: Tree, free: Iterable[str], want: GangRequest) -> Cluster:
    reserves = dict(want.reserves)
    switches = (domain for domain in tree.root.downwards() if domain.level != NVLINK)
    spares = {domain: reserves[len(domain.path)] for domain in switches if len(domain.path) in reserves}
    return Cluster(tree, (node for node in free if node in tree.home), spares)


def _is_unreserved(cluster: Cluster, node: str) -> bool:
    return all(cluster.counts[each] > cluster.spares.get(each, 0) for each in cluster.tree.home[node].upwards())
