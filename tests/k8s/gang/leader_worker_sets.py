"""The test plays the LeaderWorkerSet controller, its webhook, and the StatefulSets that they make."""

import copy
import os
from pathlib import Path

from phalanx_launcher.config.gang_api import LWS_PREFIX
from tests.harness.machine import eventually

_ANYTHING = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
_STAND_IN = {
    "apiVersion": "apiextensions.k8s.io/v1",
    "kind": "CustomResourceDefinition",
    "metadata": {"name": "leaderworkersets.leaderworkerset.x-k8s.io"},
    "spec": {
        "group": "leaderworkerset.x-k8s.io",
        "scope": "Namespaced",
        "names": {"kind": "LeaderWorkerSet", "plural": "leaderworkersets"},
        "versions": [{"name": "v1", "served": True, "storage": True, "schema": _ANYTHING}],
    },
}


def install_crd(kube):
    """LeaderWorkerSet's own where there are samples, and otherwise one that takes anything."""
    samples = os.environ.get("PHALANX_SAMPLES")
    if samples and (real := Path(samples, "lws", "leaderworkerset-crd.yaml")).exists():
        kube.kubectl("apply", "--server-side", f"--filename={real}")
    else:
        kube.apply(_STAND_IN)
    eventually(lambda: kube.kubectl("get", "leaderworkersets", "--output=json", check=False), "the CRD")


def pod_of(owner, group, index, revision="one"):
    """The manifest of one pod. It has the same name each time that it is made."""
    templates, name = owner["spec"]["leaderWorkerTemplate"], owner["metadata"]["name"]
    pod = copy.deepcopy((index == 0 and templates.get("leaderTemplate")) or templates["workerTemplate"])
    labels = {"name": name, "group-index": group, "worker-index": index, "template-revision-hash": revision}
    metadata = pod.setdefault("metadata", {})
    metadata["name"] = f"{name}-{group}" + (f"-{index}" if index else "")
    metadata.setdefault("labels", {}).update({LWS_PREFIX + key: str(value) for key, value in labels.items()})
    metadata.setdefault("annotations", {})[f"{LWS_PREFIX}size"] = str(templates["size"])
    return pod
