"""Changes to a gang that has lost nothing: more nodes, or a narrower domain."""

from collections import Counter

from phalanx_train.planner.cluster import Cluster
from phalanx_train.planner.gang import Layout, Placement
from phalanx_train.planner.placement import pick_nodes


def grow(cluster: Cluster, gang: Placement, layout: Layout, most: int) -> Placement | None:
    """The largest gang of up to `most` nodes that begins with `gang`, the rest as near as can be; None if no larger."""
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
