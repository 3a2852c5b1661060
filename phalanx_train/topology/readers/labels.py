"""A Kubernetes node's place, from its labels."""

import re
from collections.abc import Sequence
from typing import Any

from phalanx_train.topology.readers.survey import Survey
from phalanx_train.topology.readers.values import dig, fields, items, number, refusal, text

_TOPOGRAPH = [f"network.topology.nvidia.com/{level}" for level in ("core", "spine", "leaf")]
_GKE = [f"cloud.google.com/gce-topology-{level}" for level in ("block", "subblock", "host")]
_TOPOGRAPH_TIER = re.compile(r"fabric\.topograph\.run/tier-([0-9]{1,2})")  # 0 is nearest
_AWS_LAYER = re.compile(r"topology\.k8s\.aws/network-node-layer-([0-9]{1,2})")  # 1 is widest
_NVLINK = ("nvidia.com/gpu.clique", "accelerator.topograph.run/domain", "network.topology.nvidia.com/accelerator")
_HOSTNAME = "kubernetes.io/hostname"


def read(nodes: Sequence[Any], topologies: Sequence[Any], survey: Survey) -> None:
    """`topologies` are Kueue's. The first whose labels a node has decides its path, before any vendor's labels do."""
    schemes = list(filter(None, map(_levels, topologies)))
    unplaced = []
    for node in nodes:
        if not (name := text(dig(node, "metadata", "name"), "a node's name")):
            raise refusal(node, "this node has no metadata.name")
        labels = {key: value for key, value in fields(dig(node, "metadata", "labels"), "labels").items() if value}
        path = tuple(text(labels[key], key) for key in _fabric_keys(labels, schemes))
        nvlink = next((text(labels[key], key) for key in _NVLINK if key in labels), "")
        # Time slicing and MIG change the capacity, but not the label.
        gpus = labels.get("nvidia.com/gpu.count") or dig(node, "status", "capacity", "nvidia.com/gpu")
        survey.add([name], node, path=path, nvlink=nvlink, slots=number(gpus, "the number of GPUs"))
        if not (nvlink or survey.node(name).path):
            unplaced.append(name)
    survey.notice_of(unplaced, "no known label gives a place in the fabric; a Kueue Topology can name other labels")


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
