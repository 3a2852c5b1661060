"""A gang's first placement, and its repair."""

from collections.abc import Collection

from phalanx_train.topology import Node, Tree

Placement = tuple[str, ...]
"""The gang's nodes, in rank order."""


def place(tree: Tree, free: Collection[str], least: int, most: int) -> Placement | None:
    """The largest gang of `least` to `most` nodes, or None. A node positioned past `most` is a spare."""
    nodes = [name for name, node in tree.nodes.items() if name in free and (node.position or 0) < most]
    return tuple(nodes[:most]) if len(nodes) >= least else None


def replan(
    tree: Tree,
    gang: Placement,
    lost: Collection[str],
    free: Collection[str],
    least: int,
    preferred: Collection[str] = (),
) -> Placement | None:
    """Repair `gang`: a free node of the same size takes each lost node's place, and survivors stay put.

    A place that no spare fits is closed up if `least` nodes remain; otherwise there is no repair.
    Among equal spares, the `preferred` go first.
    """
    spares: list[Node] = [node for name, node in tree.nodes.items() if name in free and name not in gang]
    spares.sort(key=lambda node: node.name not in preferred)
    repaired = []
    for name in gang:
        if name not in lost:
            repaired.append(name)
        elif spare := next((node for node in spares if node.slots == tree.nodes[name].slots), None):
            spares.remove(spare)
            repaired.append(spare.name)
    return tuple(repaired) if len(repaired) >= least else None
