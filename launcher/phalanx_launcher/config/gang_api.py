"""The gang controller's API: its group, and the gate, label and annotations that it uses on pods."""

from typing import Any

GROUP = "phalanx.dev"
VERSION = "v1alpha1"

GATE = f"{GROUP}/gang"
"""The scheduling gate behind which a pod waits for its gang."""

CLAIM_LABEL = f"{GROUP}/claim"
"""On a pod: the name of its GangClaim, which is in its namespace."""

LEVELS_ANNOTATION = f"{GROUP}/levels"
"""Set on a pod as it is pinned, if its policy has levels: their Node labels, widest first, with commas between."""

NODE_ANNOTATION = f"{GROUP}/node"
"""Set on a pod as it is pinned: its node."""

LWS_PREFIX = "leaderworkerset.sigs.k8s.io/"
"""Of the labels and annotations by which a LeaderWorkerSet tells its groups apart."""


def gang_claim(
    name: str,
    namespace: str | None,
    *,
    min_nodes: int,
    max_nodes: int,
    spares: int = 0,
    workers: int = 1,
    tp: int = 1,
    pp: int = 1,
    policy: str | None = None,
) -> dict[str, Any]:
    """The manifest of a claim for `max_nodes + spares` pods, each with a node of its own and `workers` ranks."""
    spec = {
        "nodes": {"min": min_nodes, "max": max_nodes},
        "spares": spares,
        "workersPerNode": workers,
        "tp": tp,
        "pp": pp,
    }
    return {
        "apiVersion": f"{GROUP}/{VERSION}",
        "kind": "GangClaim",
        "metadata": {"name": name} | ({"namespace": namespace} if namespace else {}),
        "spec": spec | ({"policy": policy} if policy else {}),
    }
