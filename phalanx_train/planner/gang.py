"""What a gang asks for, and what it gets."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

from phalanx_train.topology import Domain, Tree
from phalanx_train.topology.tree import NODE


@dataclass(frozen=True)
class Layout:
    """A job's parallelism. Ranks form a (pp, dp, tp) grid, with tp innermost. Data parallelism takes what is left."""

    slots: int = 1  # ranks on each node. It matters only where tp or pp is above 1
    tp: int = 1
    pp: int = 1

    @property
    def block(self) -> int:
        """The fewest nodes that hold whole TP groups. A block must lie in one NVLink domain."""
        return self.tp // math.gcd(self.tp, self.slots)

    def templates(self, least: int, most: int) -> range:
        """The numbers of nodes that give a whole DP, largest first."""
        stride = self.tp * self.pp // math.gcd(self.tp * self.pp, self.slots)
        return range(most - most % stride, max(least, 1) - 1, -stride)

    def groups(self, ranks: int) -> Iterator[tuple[str, list[list[int]]]]:
        """Each dimension's groups of ranks, in the order in which they are to be made."""
        tp, stage = self.tp, ranks // self.pp
        yield "tp", [list(range(first, first + tp)) for first in range(0, ranks, tp)]
        yield (
            "dp",
            [list(range(first + rail, first + stage, tp)) for first in range(0, ranks, stage) for rail in range(tp)],
        )
        yield "pp", [list(range(first, ranks, stage)) for first in range(stage)]


@dataclass(frozen=True)
class Placement:
    """The nodes that a gang runs on."""

    tree: Tree = field(repr=False, compare=False)
    nodes: tuple[str, ...]  # in rank order

    @cached_property
    def span(self) -> Domain:
        """The narrowest domain that holds all of its nodes."""
        return self.tree.span(self.nodes)

    @property
    def level(self) -> int:
        """The cost B: the level of the widest distance between two of its nodes."""
        return NODE if len(self.nodes) == 1 else self.span.level
