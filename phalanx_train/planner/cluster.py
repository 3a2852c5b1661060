"""Which of a tree's nodes are free, counted for each domain."""

from collections.abc import Iterable, Iterator, Mapping

from phalanx_train.topology import Domain, Tree
from phalanx_train.topology.tree import NVLINK


class Cluster:
    """A tree, and which of its nodes are free. The planner reads it, and leaves it as it was.

    Taking or releasing a node takes time in proportion to the tree's depth.
    """

    def __init__(self, tree: Tree, free: Iterable[str], spares: Mapping[Domain, int] | None = None) -> None:
        """`spares` is the policy: how many nodes of a domain are kept back from placements, for repairs."""
        self.tree = tree
        self.spares = spares or {}
        self.free: set[str] = set()
        self.counts = dict.fromkeys(tree.root.downwards(), 0)
        self.release(free)

    def take(self, nodes: Iterable[str]) -> None:
        """Mark these nodes as busy."""
        for node in self.free.intersection(nodes):
            self.free.remove(node)
            self._count(node, -1)

    def release(self, nodes: Iterable[str]) -> None:
        """Mark these nodes as free."""
        for node in set(nodes) - self.free:
            self.free.add(node)
            self._count(node, 1)

    def only(self, nodes: Iterable[str]) -> "Cluster":
        """The cluster with only these of its free nodes. The others are the first to be kept back as spares."""
        part = Cluster(self.tree, nodes)
        part.spares = {each: max(0, kept - self.counts[each] + part.counts[each]) for each, kept in self.spares.items()}
        return part

    def free_in(self, domain: Domain) -> Iterator[str]:
        """The free nodes in a domain, in tree order."""
        if self.counts[domain]:
            yield from filter(self.free.__contains__, domain.nodes)
            for child in domain.children:
                if self.counts[child]:
                    yield from self.free_in(child)

    def loose_blocks(self, domain: Domain, block: int) -> int:
        """How many blocks of `block` nodes can be made from the free nodes directly under the domain."""
        if block > 1 and domain.level != NVLINK:
            return 0
        return (self.counts[domain] - sum(map(self.counts.__getitem__, domain.children))) // block

    def capacities(self, block: int, keep_spares: bool = True) -> dict[Domain, int]:
        """By domain: the most blocks that a gang confined to it can have."""
        domains, spares = list(self.counts), self.spares if keep_spares else {}
        capacity: dict[Domain, int] = {}
        for domain in reversed(domains):
            within = self.loose_blocks(domain, block) + sum(capacity[child] for child in domain.children)
            capacity[domain] = max(0, min(within, (self.counts[domain] - spares.get(domain, 0)) // block))
        for domain in domains:  # the spares of a wider domain limit the domains in it too
            if domain.parent:
                capacity[domain] = min(capacity[domain], capacity[domain.parent])
        return capacity

    def _count(self, node: str, change: int) -> None:
        for domain in self.tree.home[node].upwards():
            self.counts[domain] += change
