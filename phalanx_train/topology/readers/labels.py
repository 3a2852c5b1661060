"""A Kubernetes node's place, from its labels."""

import re
from collections.abc import Collection, Sequence
from typing import Any

from phalanx_train.topology.readers.survey import Survey
from phalanx_train.topology.readers.values import dig, fields, items, number, refusal, text

_TOPOGRAPH = [f"network.topology.nvidia.com/{level}" for level in ("core", "spine", "leaf")]
_GKE = [f"cloud.google.com/gce-topology-{level}" for level in ("block", "subblock", "host")]
_TOPOGRAPH_TIER = re.compile(r"fabric\.topograph\.run/tier-([0-9]{1,2})")  # 0 is nearest
_AWS_LAYER = re.compile(r"topology\.k8s\.aws/network-node-layer-([0-9]{1,2})")  # 1 is widest
_NVLINK = ("nvidia.com/gpu.clique", "accelerator.topograph.run/domain", "network.topology.nvidia.com/accelerator")
_HOSTNAME = "kubernetes.io/hostname"


def read(nodes: Sequence[Any], topologies: Sequence[Any], sliced: Collection[str], survey: Survey) -> None:
    """`topologies` are Kueue's. The first whose labels a node has decides its path, before any vendor's labels do.

    The `sliced` nodes have GPUs by their ResourceSlices, whatever their capacity says.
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
        survey.add([name], node, path=path, nvlink=nvlink, slots=_gpus(node))
        if not (nvlink or survey.node(name).path):
            unplaced.append(name)
    if left_out:
        survey.notice(left_out[0], f"this node and {len(left_out) - 1} more have no GPU, and are left out")
    survey.notice_of(unplaced, "no known label gives a place in the fabric; a Kueue Topology can name other labels")


def _labels(node: object) -> dict[str, Any]:
    return {key: value for key, value in fields(dig(node, "metadata", "labels"), "labels").items() if value}


def _gpus(node: object) -> int:
    """Time slicing and MIG change the capacity, but not the label."""
    gpus = _labels(node).get("nvidia.com/gpu.count") or dig(node, "status", "capacity", "nvidia.com/gpu")
    return number(gpus, "the number of GPUs")


def _levels(topology: object) -> list[str]:
    levels = items(dig(topology, "spec", "levels"), "levels")
    return [key for level in levels if (key := text(dig(level, "nodeLabel"), "nodeLabel").lower()) != _HOSTNAME]


def _fabric_keys(labels: dict[str, Any], schemes: list[list[str]]) -> list[str]:
    """Widest first."""
    if whole := next((keys for keys in schemes if all(key in labels for key in keys)), None):
        return whole
    known = _numbered(_TOPOGRAPH_TIER, labels)[::-1], _TOPOGRAPH, _GKE, _numbered(_AWS_LAYER, labels), *schemes
    return next(filter(None, ([key for key in keys if key in labels] for keys in known)), [])


def _numbered(pattern: re.Pattern[str], labels: dict[str, Any]) -> list[str]:
    matches = filter(None, map(pattern.fullmatch, labels))
    return [match[0] for match in sorted(matches, key=lambda match: int(match[1]))]
