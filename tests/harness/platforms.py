"""Plays Kueue and Kubeflow Trainer, whose own controllers cannot be had, on the real API server."""

import copy

from tests.harness.machine import eventually

_KUEUE = "kueue.x-k8s.io"
_INDEX = "batch.kubernetes.io/job-completion-index"
_HOST = "kubernetes.io/hostname"


def template_of(jobset):
    return jobset["spec"]["replicatedJobs"][0]["template"]["spec"]["template"]


class Kueue:
    """Its topology-aware scheduling, down to Nodes: each completion index has one, and keeps it until a swap."""

    def __init__(self, cluster, nodes):
        self._cluster, self.nodes = cluster, list(nodes)

    def admit(self, jobset):
        assert jobset["metadata"]["labels"][f"{_KUEUE}/queue-name"]
        template = template_of(jobset)
        template["metadata"]["annotations"][f"{_KUEUE}/workload"] = "jobset-train"
        template["spec"]["schedulingGates"] = [{"name": f"{_KUEUE}/topology"}]
        return jobset

    def ungate(self, count):
        """Wait for so many gated pods, give each its index's Node, and return them."""

        def gated():
            found = [pod for pod in self._cluster.pods() if pod["spec"].get("schedulingGates")]
            return len(found) >= count and found

        for pod in (pods := eventually(gated, f"{count} gated pods")):
            node = self.nodes[int(pod["metadata"]["annotations"][_INDEX])]
            patch = {"spec": {"schedulingGates": None, "nodeSelector": {_HOST: node}}}
            self._cluster.kube.call("PATCH", f"{self._cluster.path}/pods/{pod['metadata']['name']}", patch)
        return pods

    def fail_stranded(self, pod):
        """Fail a pod that cannot be bound to the Node that it was given."""
        status = {"phase": "Failed", "conditions": [{"type": "TerminatedByKueue", "status": "True"}]}
        path = f"{self._cluster.path}/pods/{pod['metadata']['name']}/status"
        self._cluster.kube.call("PATCH", path, {"status": status})


def jobset_of(trainjob, runtime):
    """The JobSet that Trainer's controller makes of a TrainJob with a torch runtime, on CPUs."""
    spec, trainer = copy.deepcopy(runtime["spec"]["template"]["spec"]), trainjob["spec"]["trainer"]
    name, count = trainjob["metadata"]["name"], trainer.get("numNodes", runtime["spec"]["mlPolicy"]["numNodes"])
    (replicated,) = spec["replicatedJobs"]
    assert replicated["template"]["metadata"]["labels"] == {"trainer.kubeflow.org/trainjob-ancestor-step": "trainer"}
    replicated["replicas"] = 1
    replicated["template"]["spec"] |= {"parallelism": count, "completions": count}
    (container,) = replicated["template"]["spec"]["template"]["spec"]["containers"]
    assert replicated["name"] == container["name"] == "node"
    container |= {field: trainer[field] for field in ("image", "command", "args") if field in trainer}
    given = {"PET_NNODES": count, "PET_NPROC_PER_NODE": trainer.get("numProcPerNode", 1)}
    given |= {"PET_MASTER_ADDR": f"{name}-node-0-0.{name}", "PET_MASTER_PORT": 29500}
    added = [*trainer.get("env", []), *({"name": key, "value": str(value)} for key, value in given.items())]
    index = {"fieldRef": {"fieldPath": f"metadata.annotations['{_INDEX}']"}}
    added.append({"name": "PET_NODE_RANK", "valueFrom": index})
    container["env"] = list({each["name"]: each for each in (*container["env"], *added)}.values())
    container["ports"].append({"containerPort": 29500})
    metadata = {"name": name, "namespace": trainjob["metadata"]["namespace"]}
    return {"apiVersion": "jobset.x-k8s.io/v1alpha2", "kind": "JobSet", "metadata": metadata, "spec": spec}
