"""The tree that the planner places gangs on. Its branches may differ in depth and fan-out. No I/O."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import takewhile

# A level is a distance. Switches take the levels from `LEAF_SWITCH` up, by their height.
GPU, NODE, NVLINK, LEAF_SWITCH = range(4)


@dataclass(frozen=True)
class Node:
    """A machine, and its place in the network."""

    name: str
    slots: int = 0  # its GPUs, or the workers that it runs; 0 if unknown
    position: int | None = None  # where the user wants it in the gang
    path: tuple[str, ...] = ()  # its domains, widest first
    nvlink: str | None = None  # the NVLink domain that it shares with other nodes, if any
    rails: tuple[str, ...] = ()  # by GPU: its nearest NIC, where that is known


@dataclass(eq=False)
class Domain:
    """A switch, an NVLink domain or the whole cluster. Its whole path identifies it, as names repeat across parents."""

    path: tuple[str, ...]
    parent: "Domain | None" = field(default=None, repr=False)
    level: int = LEAF_SWITCH
    children: list["Domain"] = field(default_factory=list, repr=False)
    nodes: list[str] = field(default_factory=list, repr=False)  # those directly under it

    def __str__(self) -> str:
        return "/".join(self.path) or "the cluster"

    def upwards(self) -> Iterator["Domain"]:
        """This domain, then each one above it up to the root."""
        domain: Domain | None = self
        while domain:
            yield domain
            domain = domain.parent

    def downwards(self) -> Iterator["Domain"]:
        """This domain and all those under it, depth first."""
        yield self
        for child in self.children:
            yield from child.downwards()

    def holds(self, other: "Domain") -> bool:
        """Whether `other` is this domain or lies under it."""
        return other.path[: len(self.path)] == self.path


class Tree:
    """The domains of a cluster, built from its nodes' paths.

    An NVLink domain is a leaf, under the narrowest switch that all of its nodes share.
    """

    def __init__(self, nodes: Iterable[Node]) -> None:
        given = sorted(nodes, key=lambda node: natural(node.name))
        cliques = defaultdict(list)
        for node in given:
            if node.nvlink is not None:
                cliques[node.nvlink].append(node.path)
        homes = {name: (*_shared(paths), f"nvlink:{name}") for name, paths in cliques.items()}

        self.root = Domain(())
        self.home: dict[str, Domain] = {}
        """By node: the domain directly above it."""
        domains = {self.root.path: self.root}
        for node in given:
            self.home[node.name] = _ensure(domains, node.path if node.nvlink is None else homes[node.nvlink])
            self.home[node.name].nodes.append(node.name)
        for path in homes.values():
            domains[path].level = NVLINK
        for domain in sorted(domains.values(), key=lambda domain: -len(domain.path)):
            domain.children.sort(key=lambda child: natural(child.path[-1]))
            domain.level = max([domain.level, *(child.level + 1 for child in domain.children)])

        by_name = {node.name: node for node in given}
        self.nodes = {name: by_name[name] for domain in self.root.downwards() for name in domain.nodes}
        """By name, in tree order: node7 comes before node66."""
        self.order = {name: index for index, name in enumerate(self.nodes)}
        self.has_mixed_rails = len({node.rails for node in given if node.rails}) > 1

    def span(self, names: Iterable[str]) -> Domain:
        """The narrowest domain that holds all of these nodes."""
        span, *others = set(map(self.home.__getitem__, names))
        for other in others:
            span = next(domain for domain in span.upwards() if domain.holds(other))
        return span

    def distance(self, one: str, other: str) -> int:
        """The level of the narrowest domain that holds both nodes."""
        return NODE if one == other else self.span((one, other)).level


def natural(name: str) -> tuple[list[str], str]:
    """A sort key that puts node7 before node66."""
    return [part.zfill(20) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", name))], name


def _shared(paths: list[tuple[str, ...]]) -> list[str]:
    return [names[0] for names in takewhile(lambda names: len(set(names)) == 1, zip(*paths, strict=False))]


def _ensure(domains: dict[tuple[str, ...], Domain], path: tuple[str, ...]) -> Domain:
    if path not in domains:
        parent = _ensure(domains, path[:-1])
        domains[path] = Domain(path, parent)
        parent.children.append(domains[path])
    return domains[path]
