"""Kubernetes objects, from files or from the API: Nodes and their labels, Kueue Topologies, and DRA ResourceSlices.

They are read together, since a Topology or a ResourceSlice changes how a Node is read.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from phalanx_train.topology.builder import RAILS_ASSUMED, TopologyBuilder, assign_rails
from phalanx_train.topology.tree import natural
from phalanx_train.topology.values import Table, dig, fields, flag, items, number, origin, refusal, text

_TOPOGRAPH = [f"network.topology.nvidia.com/{level}" for level in ("core", "spine", "leaf")]
_GKE = [f"cloud.google.com/gce-topology-{level}" for level in ("block", "subblock", "host")]
_TOPOGRAPH_TIER = re.compile(r"fabric\.topograph\.run/tier-([0-9]{1,2})")  # 0 is nearest
_AWS_LAYER = re.compile(r"topology\.k8s\.aws/network-node-layer-([0-9]{1,2})")  # 1 is widest
_NVLINK = ("nvidia.com/gpu.clique", "accelerator.topograph.run/domain", "network.topology.nvidia.com/accelerator")
_HOSTNAME = "kubernetes.io/hostname"

_GPU_DRIVER = "gpu.nvidia.com"


def recognises(document: object) -> bool:
    """Whether a document is a Kubernetes object, or a list that has one."""
    if isinstance(document, list):
        return any(map(recognises, document))
    return isinstance(document, Mapping) and any(key.lower() in ("kind", "items") for key in document)


def read(documents: Iterable[Any], builder: TopologyBuilder) -> None:
    """Add the nodes in these objects, `List`s of them and plain lists. Kinds without topology are ignored."""
    objects = defaultdict(list)
    for document in documents:
        for kind, each in _flatten(document, ""):
            objects[kind].append(each)
    nodes = objects["node"] + [node for cluster in objects["cluster"] for node in _kind_nodes(cluster)]
    specs = (dig(each, "spec") for each in objects["resourceslice"])
    sliced = {text(dig(spec, "nodeName"), "nodeName") for spec in specs if dig(spec, "driver") == _GPU_DRIVER}
    _read_labels(nodes, objects["topology"], sliced, builder)
    _read_slices(objects["resourceslice"], builder)


def _flatten(value: object, implied: str) -> Iterator[tuple[str, Any]]:
    """Each object with its kind. The API leaves the kind out of the items of a NodeList, so there it is `implied`."""
    if isinstance(value, list):
        for each in value:
            yield from _flatten(each, implied)
        return
    given = fields(value, "a Kubernetes object")
    kind = text(given.get("kind"), "kind").lower()
    if "items" in given:
        yield from _flatten(items(given["items"], "items"), kind.removesuffix("list"))
    else:
        yield kind or implied, value


def _kind_nodes(cluster: object) -> Iterator[Table]:
    """The nodes that kind would make from this configuration, under the names that it would give them."""
    seen: Counter[str] = Counter()
    for entry in items(dig(cluster, "nodes"), "nodes"):
        role = text(dig(entry, "role"), "role") or "control-plane"
        seen[role] += 1
        name = f"{text(dig(cluster, 'name'), 'name') or 'kind'}-{role}{seen[role] if seen[role] > 1 else ''}"
        node = Table(metadata={"name": name, "labels": dig(entry, "labels")})
        node.origin = origin(entry)
        yield node


def _read_labels(
    nodes: Sequence[Any], topologies: Sequence[Any], sliced: Collection[str], builder: TopologyBuilder
) -> None:
    """Add each Node, placed by its labels.

    `topologies` are Kueue's. The first whose labels a node has decides its path, before any vendor's labels do. The
    `sliced` nodes have GPUs by their ResourceSlices, whatever their capacity says.
    """
    schemes = list(filter(None, map(_levels, topologies)))
    unplaced, left_out = [], []
    some_have_gpus = bool(sliced) or any(map(_gpus, nodes))
    for node in nodes:
        if not (name := text(dig(node, "metadata", "name"), "a node's name")):
            raise refusal(node, "this node has no metadata.name")
        if some_have_gpus and not _gpus(node) and name not in sliced and dig(node, "status", "capacity"):
            left_out.append(node)
            continue
        labels = _labels(node)
        path = tuple(text(labels[key], key) for key in _fabric_keys(labels, schemes))
        nvlink = next((text(labels[key], key) for key in _NVLINK if key in labels), "")
        builder.add([name], node, path=path, nvlink=nvlink, slots=_gpus(node))
        if not (nvlink or builder.node(name).path):
            unplaced.append(name)
    if left_out:
        builder.notice(left_out[0], f"this node and {len(left_out) - 1} more have no GPU, and are left out")
    builder.notice_of(unplaced, "no known label gives a place in the fabric; a Kueue Topology can name other labels")


def _labels(node: object) -> dict[str, Any]:
    return {key: value for key, value in fields(dig(node, "metadata", "labels"), "labels").items() if value}


def _gpus(node: object) -> int:
    """A Node's number of GPUs. The label comes first, since time slicing and MIG change the capacity."""
    gpus = _labels(node).get("nvidia.com/gpu.count") or dig(node, "status", "capacity", "nvidia.com/gpu")
    return number(gpus, "the number of GPUs")


def _levels(topology: object) -> list[str]:
    levels = items(dig(topology, "spec", "levels"), "levels")
    return [key for level in levels if (key := text(dig(level, "nodeLabel"), "nodeLabel").lower()) != _HOSTNAME]


def _fabric_keys(labels: dict[str, Any], schemes: list[list[str]]) -> list[str]:
    """The keys of the labels that make a node's path, widest first."""
    if whole := next((keys for keys in schemes if all(key in labels for key in keys)), None):
        return whole
    known = _numbered(_TOPOGRAPH_TIER, labels)[::-1], _TOPOGRAPH, _GKE, _numbered(_AWS_LAYER, labels), *schemes
    return next(filter(None, ([key for key in keys if key in labels] for keys in known)), [])


def _numbered(pattern: re.Pattern[str], labels: dict[str, Any]) -> list[str]:
    matches = filter(None, map(pattern.fullmatch, labels))
    return [match[0] for match in sorted(matches, key=lambda match: int(match[1]))]


@dataclass
class _Devices:
    source: object
    gpus: dict[str, dict[str, str]] = field(default_factory=dict)  # by name: its attributes
    nics: dict[str, dict[str, str]] = field(default_factory=dict)
    mig: bool = False


def _read_slices(slices: Sequence[Any], builder: TopologyBuilder) -> None:
    """Add each node's GPUs and rails from DRA ResourceSlices, which have no NVLink domain or path."""
    nodes: dict[str, _Devices] = {}
    for each in _newest(slices, builder):
        driver, owner = _driver(each), _owner(each)
        for device in items(dig(each, "spec", "devices"), "devices"):
            details = dig(device, "basic") or device
            attributes, name = _attributes(details), text(dig(device, "name"), "a device's name")
            kind = attributes.get("type", "").lower() if driver in (_GPU_DRIVER, "") else ""
            if kind not in ("gpu", "mig") and not flag(attributes.get("rdma")):
                continue
            if not (node := text(dig(details, "nodeName"), "nodeName") or owner):
                raise refusal(each, "this ResourceSlice has no spec.nodeName")
            devices = nodes.setdefault(node, _Devices(each))
            if kind == "mig":
                devices.mig = True
            else:
                (devices.gpus if kind == "gpu" else devices.nics)[name] = attributes
    assumed = []
    for node, devices in nodes.items():
        builder.add([node], devices.source, slots=len(devices.gpus))
        builder.add([node], devices.source, rails=_rails(devices))
        if devices.gpus and not builder.node(node).rails:
            assumed.append(node)
    builder.notice_of([node for node in nodes if nodes[node].mig], "MIG devices are not counted as GPUs")
    builder.notice_of(assumed, RAILS_ASSUMED)


def _newest(slices: Sequence[Any], builder: TopologyBuilder) -> Iterator[Any]:
    """The slices of each pool's newest generation. While a driver updates a pool, two generations exist."""
    pools: dict[tuple[str, str], dict[int, list[Any]]] = defaultdict(lambda: defaultdict(list))
    for each in slices:
        pool = text(dig(each, "spec", "pool", "name"), "a pool's name") or _owner(each)
        pools[_driver(each), pool][number(dig(each, "spec", "pool", "generation"), "generation")].append(each)
    for (driver, pool), generations in pools.items():
        newest = generations[max(generations)]
        if len(newest) < (whole := number(dig(newest[0], "spec", "pool", "resourceSliceCount"), "resourceSliceCount")):
            builder.notice(newest[0], f"only {len(newest)} of the {whole} slices of {driver}'s pool {pool} are given")
        yield from newest


def _driver(resource_slice: object) -> str:
    return text(dig(resource_slice, "spec", "driver"), "driver").lower()


def _owner(resource_slice: object) -> str:
    owners = items(dig(resource_slice, "metadata", "ownerReferences"), "ownerReferences")
    names = (dig(owner, "name") for owner in owners if text(dig(owner, "kind"), "kind").lower() == "node")
    return text(dig(resource_slice, "spec", "nodeName") or next(names, None), "nodeName")


def _attributes(device: object) -> dict[str, str]:
    """A device's attributes by name, in lower case and without its domain. The API wraps each value in its type."""
    return {
        key.rpartition("/")[2]: str(value)
        for key, typed in fields(dig(device, "attributes"), "attributes").items()
        for value in fields(typed, key).values()
    }


def _rails(devices: _Devices) -> tuple[str, ...]:
    by_root = defaultdict(list)
    for name, nic in _in_pci_order(devices.nics):
        if root := nic.get("pcieroot"):
            by_root[root].append(nic.get("rdmadevice") or nic.get("ifname") or name)
    return assign_rails([by_root[gpu.get("pcieroot", "")] for _, gpu in _in_pci_order(devices.gpus)])


def _in_pci_order(devices: dict[str, dict[str, str]]) -> list[tuple[str, dict[str, str]]]:
    def address(name: str) -> str:
        return (devices[name].get("pcibusid") or devices[name].get("pciaddress", "")).lower()

    return [(name, devices[name]) for name in sorted(devices, key=lambda name: (address(name), natural(name)))]
