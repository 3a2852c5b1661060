"""The cluster's Nodes: the topology that their labels and ResourceSlices give, and whether a pod fits on one."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

import msgspec

from phalanx_launcher.k8s.gang.model import DEVICES, KubeNode, Needs, Requirement, Slice, Taint, Term, Toleration
from phalanx_train.errors import UsageError
from phalanx_train.planner.rails import Rails
from phalanx_train.topology import Node, Tree
from phalanx_train.topology.compiler import compile_objects

_GPU_COUNT = "nvidia.com/gpu.count"
_WHOLE = re.compile(r"[+-]?[0-9]{1,19}")


class NodeInventory:
    """The cluster's Nodes by name, with their topology trees cached."""

    def __init__(self, nodes: Iterable[KubeNode], rails: Mapping[str, Rails] | None = None) -> None:
        self.nodes = {node.name: node for node in nodes}
        self._rails = rails or {}
        self._trees: dict[tuple[str, ...], Tree] = {}

    def tree(self, levels: tuple[str, ...]) -> Tree:
        """The tree of the Nodes that have all the labels `levels`; with none, of all, by the well-known labels."""
        if levels not in self._trees:
            labelled = (each for each in self.nodes.values() if all(map(each.labels.get, levels)))
            self._trees[levels] = Tree(_locate(node, levels, self._rails.get(node.name, ())) for node in labelled)
        return self._trees[levels]


class RailReader:
    """Reads Nodes' rails from their ResourceSlices, again only for a Node whose slices have changed."""

    def __init__(self) -> None:
        self._known: dict[tuple[Slice, ...], Rails] = {}

    def read(self, slices: Iterable[Slice]) -> dict[str, Rails]:
        """The rails by Node."""
        by_node = defaultdict(list)
        for each in slices:
            by_node[each.node].append(each)
        known = self._known
        self._known = {own: known[own] if own in known else _rails(own) for own in map(tuple, by_node.values())}
        return {own[0].node: rails for own, rails in self._known.items()}


def _rails(slices: Iterable[Slice]) -> Rails:
    try:
        compiled = compile_objects({"kind": "ResourceSlice", "spec": msgspec.json.decode(each.spec)} for each in slices)
    except UsageError:
        return ()
    return next((node.rails for node in compiled.nodes), ())


def _locate(node: KubeNode, levels: tuple[str, ...], rails: Rails) -> Node:
    """A Node's place. Each is compiled alone, so that bad labels spoil no other. Requests, not slots, decide fit."""
    labels = {key: value for key, value in node.labels.items() if key != _GPU_COUNT and key.islower()}
    try:
        (place,) = compile_objects([{"kind": "Node", "metadata": {"name": node.name, "labels": labels}}]).nodes
    except UsageError:
        place = Node(node.name)
    return replace(place, path=tuple(node.labels[level] for level in levels) or place.path, rails=rails)


def objection(node: KubeNode, needs: Needs, used: Mapping[str, int], dra: Collection[str] = ()) -> str:
    """Why the scheduler would keep a pod off the Node, worded to follow a number of nodes; or "".

    DRA serves the resources in `dra` wherever no device plugin does, and a Node does not say how many it has.
    """
    selected = all(node.labels.get(key) == value for key, value in needs.selector)
    if not selected or (needs.terms and not any(_matches(node, term) for term in needs.terms)):
        return "not selected by the pods"
    if node.cordoned:
        return "cordoned"
    if not node.ready:
        return "not ready"
    for taint in node.taints:
        if taint.effect != "PreferNoSchedule" and not any(_tolerates(each, taint) for each in needs.tolerations):
            return f"tainted with {taint.key}"
    for resource, amount in needs.requests:
        if resource in dra and not node.allocatable.get(resource):
            if used.get(resource) or used.get(DEVICES):
                return f"with {resource} in use"
        elif amount > node.allocatable.get(resource, 0) - used.get(resource, 0):
            return f"short of {resource}"
    return ""


def _tolerates(toleration: Toleration, taint: Taint) -> bool:
    if toleration.effect not in ("", taint.effect) or toleration.key not in ("", taint.key):
        return False
    return toleration.operator == "Exists" or (toleration.operator in ("", "Equal") and toleration.value == taint.value)


def _matches(node: KubeNode, term: Term) -> bool:
    """Whether a Node satisfies a term of a node affinity. An empty term matches none."""
    tests = [_holds(each, node.labels.get(each.key)) for each in term.match_expressions]
    tests += [_holds(each, node.name) for each in term.match_fields]  # the name is the only field allowed
    return bool(tests) and all(tests)


def _holds(requirement: Requirement, value: str | None) -> bool:
    match requirement.operator, requirement.values:
        case "In", values:
            return value in values
        case "NotIn", values:
            return value not in values
        case "Exists", _:
            return value is not None
        case "DoesNotExist", _:
            return value is None
        case "Gt" | "Lt" as operator, (bound,) if value and _WHOLE.fullmatch(value) and _WHOLE.fullmatch(bound):
            return int(value) > int(bound) if operator == "Gt" else int(value) < int(bound)
    return False
