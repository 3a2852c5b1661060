"""The tree that the planner places gangs on. It is flat: every node hangs from the root."""

import re
from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Node:
    name: str
    slots: int  # how many workers it runs
    position: int | None = None  # where the user wants it in the gang


class Tree:
    def __init__(self, nodes: Iterable[Node]) -> None:
        self.nodes = {node.name: node for node in sorted(nodes, key=_order)}
        """By name, in tree order: nodes with a position first, then node7 before node66."""


def _order(node: Node) -> tuple[bool, int, list[str], str]:
    natural = [part.zfill(20) if part.isdigit() else part for part in re.split(r"([0-9]+)", node.name)]
    return node.position is None, node.position or 0, natural, node.name
