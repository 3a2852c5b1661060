"""The cluster's Nodes, and the trees that their labels make."""

from collections.abc import Iterable
from dataclasses import replace

from phalanx_launcher.k8s.gang.model import KubeNode
from phalanx_train.errors import UsageError
from phalanx_train.topology import Node, Tree
from phalanx_train.topology.compiler import compile_objects

_GPU_COUNT = "nvidia.com/gpu.count"


class NodeInventory:
    def __init__(self, machines: Iterable[KubeNode]) -> None:
        self.machines = {machine.name: machine for machine in machines}
        self._trees: dict[tuple[str, ...], Tree] = {}

    def tree(self, levels: tuple[str, ...]) -> Tree:
        """Of the nodes that have every one of `levels`. With none, of all, by the labels that Phalanx knows."""
        if levels not in self._trees:
            labelled = (each for each in self.machines.values() if all(map(each.labels.get, levels)))
            self._trees[levels] = Tree(_locate(machine, levels) for machine in labelled)
        return self._trees[levels]


def _locate(machine: KubeNode, levels: tuple[str, ...]) -> Node:
    """One node at a time, so that no node's labels spoil the tree. What fits is told by requests, not by slots."""
    labels = {key: value for key, value in machine.labels.items() if key != _GPU_COUNT and key.islower()}
    try:
        (node,) = compile_objects([{"kind": "Node", "metadata": {"name": machine.name, "labels": labels}}]).nodes
    except UsageError:
        node = Node(machine.name)
    return replace(node, path=tuple(machine.labels[level] for level in levels)) if levels else node
