"""Rail alignment: equal local ranks are one switch apart only on nodes whose GPUs have the same NICs.

It decides only between choices of one size and level. A node whose rails are unknown suits any gang.
"""

from collections import Counter
from collections.abc import Callable, Iterable

from phalanx_train.planner.cluster import Cluster
from phalanx_train.planner.gang import Placement
from phalanx_train.topology import Tree

Rails = tuple[str, ...]


def rails_among(tree: Tree, nodes: Iterable[str]) -> list[Rails]:
    """The rails that these nodes have, the most usual first; none if the whole tree has the same."""
    if not tree.has_mixed_rails:
        return []
    counts = Counter(rails for node in nodes if (rails := tree.nodes[node].rails))
    return sorted(counts, key=lambda rails: (-counts[rails], rails))


def is_on(tree: Tree, node: str, rails: Rails) -> bool:
    """Whether a node is aligned with those that have these rails."""
    return not rails or tree.nodes[node].rails in (rails, ())


def aligned(
    cluster: Cluster, choose: Callable[[Cluster], Placement | None], gang: Placement | None = None
) -> Placement | None:
    """What `choose` makes of the nodes on one set of rails, if that is as large and as narrow as what it makes of all.

    Those are the rails that most of `gang` has, if it has any.
    """
    tree, best = cluster.tree, choose(cluster)
    if not best or len(rails_among(tree, best.nodes)) < 2:
        return best
    added = len(cluster.free.intersection(best.nodes))
    for rails in rails_among(tree, gang.nodes if gang else ())[:1] or rails_among(tree, cluster.free):
        suitable = [node for node in cluster.free if is_on(tree, node, rails)]
        found = choose(cluster.only(suitable)) if len(suitable) >= added else None
        if found and len(found.nodes) == len(best.nodes) and found.level <= best.level:
            return found
    return best
