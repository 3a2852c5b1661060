"""A namespace with Nodes of its own, in which the test plays the JobSet controller."""

import contextlib
import copy
import hashlib
import io
import os
import secrets
from pathlib import Path

import yaml

from phalanx_launcher.cli.main import run_operator
from tests.harness.kube import RefusedError
from tests.harness.machine import eventually

OWNER = "test.phalanx.dev/cluster"

_ANYTHING = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
CRDS = {  # by its file among the samples: the API, the kind and the scope
    "jobset/jobset-crd.yaml": ("jobset.x-k8s.io/v1alpha2", "JobSet", "Namespaced"),
    "volcano/podgroup-crd.yaml": ("scheduling.volcano.sh/v1beta1", "PodGroup", "Namespaced"),
    "coscheduling/podgroup-crd.yaml": ("scheduling.x-k8s.io/v1alpha1", "PodGroup", "Namespaced"),
    "kubeflow/clustertrainingruntime-crd.yaml": ("trainer.kubeflow.org/v1alpha1", "ClusterTrainingRuntime", "Cluster"),
    "kubeflow/trainjob-crd.yaml": ("trainer.kubeflow.org/v1alpha1", "TrainJob", "Namespaced"),
}


def install_crd(kube, file="jobset/jobset-crd.yaml"):
    """The project's own where the samples have it, and otherwise one that takes anything."""
    api, kind, scope = CRDS[file]
    (group, version), plural, samples = api.split("/"), f"{kind.lower()}s", os.environ.get("PHALANX_SAMPLES")
    if samples and (real := Path(samples, file)).exists():
        kube.kubectl("apply", "--server-side", f"--filename={real}")
    else:
        versions = [{"name": version, "served": True, "storage": True, "schema": _ANYTHING}]
        spec = {"group": group, "scope": scope, "names": {"kind": kind, "plural": plural}, "versions": versions}
        crd = {"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition"}
        kube.apply(crd | {"metadata": {"name": f"{plural}.{group}"}, "spec": spec})
    eventually(lambda: kube.kubectl("get", f"{plural}.{group}", "--output=json", check=False), f"the {kind} CRD")


def render(*arguments):
    """What `phalanx k8s render` prints."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert run_operator(["k8s", "render", *map(str, arguments)]) == 0
    return printed.getvalue()


def job_of(jobset, attempt=0):
    """The Job that JobSet's webhook and controller make of a JobSet with one."""
    (replicated,), meta = jobset["spec"]["replicatedJobs"], jobset["metadata"]
    name, spec = f"{meta['name']}-{replicated['name']}-0", copy.deepcopy(replicated["template"]["spec"])
    marks = {
        "jobset-name": meta["name"],
        "jobset-uid": meta["uid"],
        "replicatedjob-name": replicated["name"],
        "restart-attempt": str(attempt),
        "job-key": hashlib.sha1(f"{meta['namespace']}/{name}".encode()).hexdigest(),
        "group-name": "default",
        **dict.fromkeys(("replicatedjob-replicas", "global-replicas", "group-replicas"), "1"),
        **dict.fromkeys(("job-index", "job-global-index", "job-group-index"), "0"),
    }
    marks = {f"jobset.sigs.k8s.io/{key}": value for key, value in marks.items()}
    owner = {"apiVersion": jobset["apiVersion"], "kind": "JobSet", "name": meta["name"], "uid": meta["uid"]}
    metadata = {"name": name, "namespace": meta["namespace"], "ownerReferences": [owner | {"controller": True}]}
    for each in (metadata, spec["template"].setdefault("metadata", {})):
        each |= {field: each.get(field, {}) | marks for field in ("labels", "annotations")}
    spec.setdefault("completionMode", "Indexed")
    spec["template"]["spec"].setdefault("restartPolicy", "OnFailure")
    spec["template"]["spec"]["subdomain"] = meta["name"]
    return {"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": spec}


class Cluster:
    def __init__(self, kube):
        self.kube, self.namespace = kube, f"test-{secrets.token_hex(4)}"
        self.path = f"/api/v1/namespaces/{self.namespace}"
        self._jobs = f"/apis/batch/v1/namespaces/{self.namespace}/jobs"
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        kube.call("POST", "/api/v1/namespaces", {"metadata": {"name": self.namespace, "labels": labels}})

    def close(self):
        self.delete_job()
        for kind in ("/api/v1/nodes", "/apis/resource.k8s.io/v1/resourceslices"):
            self.kube.call("DELETE", f"{kind}?labelSelector={OWNER}={self.namespace}")

    def add_node(self, name, labels=None, taints=(), gpus=0):
        name = f"{name}.{self.namespace}"
        labels = {OWNER: self.namespace, "kubernetes.io/hostname": name} | (labels or {})
        room = {"cpu": "64", "memory": "1Ti", "pods": "10"} | ({"nvidia.com/gpu": str(gpus)} if gpus else {})
        status = {"capacity": room, "allocatable": room, "conditions": [{"type": "Ready", "status": "True"}]}
        self.kube.call("POST", "/api/v1/nodes", {"metadata": {"name": name, "labels": labels}, "status": status})
        self.change_node(name, taints=list(taints))  # in place of not-ready
        return name

    def change_node(self, name, **spec):
        self.kube.call("PATCH", f"/api/v1/nodes/{name}", {"spec": spec})

    def render(self, *arguments, etcd="etcd://127.0.0.1:1"):
        ours = f"--namespace={self.namespace}", f"--node-selector={OWNER}={self.namespace}", f"--etcd={etcd}"
        return render("--name=train", "--image=registry.example/train", *ours, *arguments)

    def add_volume(self, claim, path="/unused"):
        """A claim that is bound already, since nothing here provides volumes."""
        modes, size = {"accessModes": ["ReadWriteMany"]}, {"storage": "1Gi"}
        volume = modes | {"capacity": size, "hostPath": {"path": str(path)}}
        self.kube.call("POST", "/api/v1/persistentvolumes", {"metadata": {"name": self.namespace}, "spec": volume})
        metadata = {"name": claim, "annotations": {"pv.kubernetes.io/bind-completed": "yes"}}
        spec = modes | {"volumeName": self.namespace, "resources": {"requests": size}}
        self.kube.call("POST", f"{self.path}/persistentvolumeclaims", {"metadata": metadata, "spec": spec})

    def suspend(self, is_suspended):
        """What JobSet's controller does to the Job when its JobSet is suspended, or resumed."""
        self.kube.call("PATCH", f"{self._jobs}/train-node-0", {"spec": {"suspend": is_suspended}})

    def submit(self, manifests, admit=lambda jobset: jobset):
        """Apply the text, and return the JobSet as it is stored, once it has its Job. `admit` is as a queue's edit."""
        self.kube.kubectl("apply", "--server-side", "--validate=strict", "--filename=-", input=manifests)
        (name,) = (each["metadata"]["name"] for each in yaml.safe_load_all(manifests) if each["kind"] == "JobSet")
        jobset = self.kube.call("GET", f"/apis/jobset.x-k8s.io/v1alpha2/namespaces/{self.namespace}/jobsets/{name}")
        self.kube.call("POST", self._jobs, job_of(admit(copy.deepcopy(jobset))))
        return jobset

    def restart(self, jobset, attempt):
        self.delete_job()
        self.kube.call("POST", self._jobs, job_of(jobset, attempt))

    def delete_job(self):
        self.kube.call("DELETE", self._jobs, {"propagationPolicy": "Background"})
        self.kube.call("DELETE", f"{self.path}/pods", {"gracePeriodSeconds": 0})

    def pods(self):
        return self.kube.call("GET", f"{self.path}/pods")["items"]

    def bound(self, count=1):
        def probe():
            pods = [pod for pod in self.pods() if "nodeName" in pod["spec"]]
            return pods if len(pods) >= count else None

        return eventually(probe, f"{count} bound pods")

    def delete_pod(self, name, **options):
        with contextlib.suppress(RefusedError):  # it is gone already
            self.kube.call("DELETE", f"{self.path}/pods/{name}", options)

    def outcome(self):
        """The condition with which the Job ends."""

        def probe():
            (job,) = self.kube.call("GET", self._jobs)["items"]
            conditions = job["status"].get("conditions", [])
            return next((each for each in conditions if each["type"] in ("Complete", "Failed")), None)

        return eventually(probe, "the Job's end")
