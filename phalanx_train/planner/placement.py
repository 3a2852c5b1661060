"""Picks nodes: for a new gang, for one that grows or moves to a narrower domain, and for the copies of its shards.

`place` is the paper's Place: the narrowest domain that has enough free nodes, with buddy alignment to break ties.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from phalanx_train.planner.cluster import Cluster
from phalanx_train.planner.gang import Layout, Placement
from phalanx_train.planner.rails import aligned
from phalanx_train.topology import Domain
from phalanx_train.topology.tree import NVLINK, natural


def place(cluster: Cluster, layout: Layout, least: int, most: int) -> Placement | None:
    """The largest gang of `least` to `most` nodes, at the lowest level that holds it; or None if none fits.

    At that size and level, its nodes have the same rails if they can.
    """
    return aligned(cluster, lambda part: _place(part, layout, least, most))


def _place(cluster: Cluster, layout: Layout, least: int, most: int) -> Placement | None:
    capacity = cluster.capacities(layout.block)
    room = capacity[cluster.tree.root] * layout.block
    if not (sizes := layout.templates(least, min(most, room))):
        return None
    blocks = sizes[0] // layout.block
    # Of the domains at that level, the fullest: the emptier ones are left for larger gangs.
    fitting = (domain for domain in cluster.counts if capacity[domain] >= blocks)
    domain = min(fitting, key=lambda domain: (domain.level, capacity[domain]))
    nodes = pick_nodes(cluster, capacity, domain, blocks, layout.block)
    return Placement(cluster.tree, tuple(sorted(nodes, key=cluster.tree.order.__getitem__)))


def place_around(
    cluster: Cluster, layout: Layout, pinned: Mapping[str, int], least: int, most: int
) -> Placement | None:
    """The largest gang that has the `pinned` nodes, which are not free, at their indices, and the nearest between.

    A node whose index is taken, or is past the end of a smaller gang, gets the first that is left.
    """
    tree, block = cluster.tree, layout.block
    if not (sizes := layout.templates(least, min(most, len(pinned) + len(cluster.free)))):
        return None
    gang: dict[int, str] = {}
    displaced = []
    for node in sorted(pinned, key=lambda node: (pinned[node], natural(node))):
        if pinned[node] >= sizes[0] or gang.setdefault(pinned[node], node) != node:
            displaced.append(node)
    gang |= zip([index for index in range(sizes[0]) if index not in gang], displaced, strict=False)

    rest, near = Cluster(tree, cluster.free), gang[min(gang)]
    blocks = [range(first, first + block) for first in range(0, sizes[0], block)]
    for indices in sorted(blocks, key=gang.keys().isdisjoint):  # a pinned node has the first pick of its neighbours
        holes = [index for index in indices if index not in gang]
        near = next((gang[index] for index in indices if index in gang), near)
        if len(holes) == block > 1 and (whole := place(rest, Layout(layout.slots, layout.tp), block, block)):
            near = whole.nodes[0]
        for hole in holes:
            gang[hole] = next(node for domain in tree.home[near].upwards() for node in rest.free_in(domain))
            rest.take([gang[hole]])
    return Placement(tree, tuple(gang[index] for index in range(sizes[0])))


def why_not(cluster: Cluster, layout: Layout, least: int, most: int) -> str:
    """Why `place` refused this request, as a message for the user."""
    if not (sizes := layout.templates(least, most)):
        span = f"{least}" if least == most else f"{least} to {most}"
        return f"{span} nodes of {layout.slots} ranks cannot be split by --tp {layout.tp} and --pp {layout.pp}"
    need, free = sizes[-1], len(cluster.free)
    if free < need:
        return f"{need} nodes are needed, and {free} are free"
    if (found := cluster.capacities(layout.block, keep_spares=False)[cluster.tree.root]) * layout.block < need:
        return (
            f"--tp {layout.tp} needs {need // layout.block} sets of {layout.block} free nodes, "
            f"each within one NVLink domain, and there are {found}"
        )
    return f"{need} nodes are needed, and too many of the {free} that are free are kept as spares"


def pick_nodes(
    cluster: Cluster, capacity: Mapping[Domain, int], domain: Domain, blocks: int, block: int
) -> Iterator[str]:
    """Choose `blocks` blocks of free nodes from as few parts of the domain as possible.

    The largest parts are taken whole, and the rest comes from the part that fits it most tightly.
    """
    parts = {child: capacity[child] for child in domain.children} | {domain: cluster.loose_blocks(domain, block)}
    while blocks:
        fitting = [part for part, room in parts.items() if room >= blocks]
        part = min(fitting, key=parts.__getitem__) if fitting else max(parts, key=parts.__getitem__)
        taken = min(parts.pop(part), blocks)
        blocks -= taken
        if part is domain:
            yield from _buddies(domain.nodes, cluster.free, taken * block)
        else:
            yield from pick_nodes(cluster, capacity, part, taken, block)


def _buddies(nodes: Sequence[str], free: set[str], count: int) -> list[str]:
    """Choose `count` free nodes as a buddy allocator does: split at a power of two, and prefer the half more in use."""
    available = [node for node in nodes if node in free]
    if count in (0, len(available)):
        return available[:count]
    middle = 1 << (len(nodes) - 1).bit_length() - 1
    halves = [(half, sum(node in free for node in half)) for half in (nodes[:middle], nodes[middle:])]
    if fitting := [(half, room) for half, room in halves if room >= count]:
        return _buddies(max(fitting, key=lambda each: len(each[0]) - each[1])[0], free, count)
    (larger, room), (smaller, _) = sorted(halves, key=lambda each: -each[1])
    return _buddies(larger, free, room) + _buddies(smaller, free, count - room)


def keeps_tp_groups_whole(placement: Placement, layout: Layout) -> bool:
    """Whether each TP group that spans nodes lies within one NVLink domain."""
    homes = [placement.tree.home[node] for node in placement.nodes]
    blocks = (homes[first : first + layout.block] for first in range(0, len(homes), layout.block))
    return layout.block == 1 or all(len(set(each)) == 1 and each[0].level == NVLINK for each in blocks)


def grow(cluster: Cluster, gang: Placement, layout: Layout, most: int) -> Placement | None:
    """The largest gang of up to `most` nodes that begins with `gang`, the rest as near as can be; None if no larger."""
    return aligned(cluster, lambda part: _grow(part, gang, layout, most), gang)


def _grow(cluster: Cluster, gang: Placement, layout: Layout, most: int) -> Placement | None:
    size, block = len(gang.nodes), layout.block
    capacity = cluster.capacities(block)
    if not (sizes := layout.templates(size + 1, min(most, size + capacity[cluster.tree.root] * block))):
        return None
    blocks = (sizes[0] - size) // block
    domain = next(domain for domain in gang.span.upwards() if capacity[domain] >= blocks)
    added = sorted(pick_nodes(cluster, capacity, domain, blocks, block), key=cluster.tree.order.__getitem__)
    return Placement(gang.tree, (*gang.nodes, *added))


def tighten(cluster: Cluster, gang: Placement, layout: Layout) -> Placement | None:
    """The gang at the lowest level that it can reach, with the fewest nodes replaced; None if that is its own.

    The free nodes must have as many slots as the gang's. Those that stay keep their ranks.
    """
    return aligned(cluster, lambda part: _tighten(part, gang, layout), gang)


def _tighten(cluster: Cluster, gang: Placement, layout: Layout) -> Placement | None:
    tree, block = gang.tree, layout.block
    blocks = [gang.nodes[first : first + block] for first in range(0, len(gang.nodes), block)]
    held = Counter(domain for nodes in blocks for domain in tree.home[nodes[0]].upwards())
    capacity = cluster.capacities(block)
    fitting = [each for each in capacity if each.level < gang.level and held[each] + capacity[each] >= len(blocks)]
    if not fitting:
        return None
    domain = min(fitting, key=lambda domain: (domain.level, -held[domain], capacity[domain]))
    replacements = iter(
        sorted(pick_nodes(cluster, capacity, domain, len(blocks) - held[domain], block), key=tree.order.__getitem__)
    )
    return Placement(tree, tuple(node if domain.holds(tree.home[node]) else next(replacements) for node in gang.nodes))


def replica_holders(paths: Sequence[tuple[str, ...]], copies: int) -> list[list[int]]:
    """For each node, given its domains: the indices of those that hold the other `copies - 1` copies of its shards.

    Every node holds as many copies as it sends, so that no vault needs more memory than another. Within that,
    as many first copies as can be go to another rack: all, unless one rack has more than half of the nodes.
    """
    count = len(paths)
    ring = sorted(range(count), key=paths.__getitem__)
    first = count // 2 if len(set(paths)) > 1 else 1  # half way round leaves every domain, at every level, if any does
    shifts = [*range(first, count), *range(1, first)][: copies - 1]
    places = {node: place for place, node in enumerate(ring)}
    return [[ring[(places[node] + shift) % count] for shift in shifts] for node in range(count)]
