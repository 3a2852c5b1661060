"""The Kubernetes objects that make up a job."""

from typing import Any

from phalanx_launcher.config.gang_api import CLAIM_LABEL, GATE, GROUP, gang_claim
from phalanx_launcher.config.pod_identity import NAME_LABEL
from phalanx_launcher.k8s.render.pod import CONTAINER, pod_spec
from phalanx_launcher.k8s.render.request import REPLICATED_JOB, RenderRequest
from phalanx_train.errors import ExitCode

Object = dict[str, Any]

ETCD_CLIENT_LABEL = f"{GROUP}/etcd-client"
"""On the pods that the NetworkPolicy in k8s/ lets through to etcd."""

_RBAC = "rbac.authorization.k8s.io"


def manifests(request: RenderRequest) -> list[Object]:
    """All of a job's objects, in the order to create them: a pod must find its permissions and its claim."""
    flags = request.flags
    account = flags.service_account or f"{flags.name}-phalanx"
    return [
        *([] if flags.service_account else rbac(account, flags.namespace)),
        *([] if flags.job_secret else _secret(request.job_secret, flags.namespace)),
        *([] if flags.no_network_policy else [_network_policy(request)]),
        *([_claim(request)] if flags.gang else []),
        _jobset(request, account),
    ]


def _object(version: str, kind: str, name: str, namespace: str | None, **fields: Any) -> Object:
    metadata = {"name": name} | ({"namespace": namespace} if namespace else {})
    return {"apiVersion": version, "kind": kind, "metadata": metadata, **fields}


def rbac(account: str, namespace: str) -> list[Object]:
    """A job's ServiceAccount and roles. They are not shared, so deleting one job takes nothing from another."""
    namespaced = [{"apiGroups": [""], "resources": ["pods"], "verbs": ["get"]}]
    cluster_wide = [
        {"apiGroups": [""], "resources": ["nodes"], "verbs": ["get", "watch"]},
        {"apiGroups": ["resource.k8s.io"], "resources": ["resourceslices"], "verbs": ["list"]},
    ]
    subjects = [{"kind": "ServiceAccount", "name": account, "namespace": namespace}]
    objects = [_object("v1", "ServiceAccount", account, namespace)]
    for kind, name, scope, rules in (
        ("Role", account, namespace, namespaced),
        ("ClusterRole", f"{namespace}:{account}", None, cluster_wide),
    ):
        role = {"apiGroup": _RBAC, "kind": kind, "name": name}
        objects.append(_object(f"{_RBAC}/v1", kind, name, scope, rules=rules))
        objects.append(_object(f"{_RBAC}/v1", f"{kind}Binding", name, scope, roleRef=role, subjects=subjects))
    return objects


def _secret(name: str, namespace: str) -> list[Object]:
    """A Secret that the cluster fills, once, with the token of a ServiceAccount that has no role and no pod.

    A value drawn here would be in the manifest, and after a second apply new pods would differ from running ones.
    """
    secret = _object("v1", "Secret", name, namespace, type="kubernetes.io/service-account-token")
    secret["metadata"]["annotations"] = {"kubernetes.io/service-account.name": name}
    return [_object("v1", "ServiceAccount", name, namespace, automountServiceAccountToken=False), secret]


def _network_policy(request: RenderRequest) -> Object:
    """Admit only the job's own pods, and metrics scrapes, since MASTER_PORT, Gloo and NCCL take any caller."""
    flags = request.flags
    ours = {"matchLabels": {NAME_LABEL: flags.name}}
    ingress: list[Object] = [{"from": [{"podSelector": ours}]}]
    if request.metrics_port:
        ingress.append({"ports": [{"port": request.metrics_port}]})
    spec = {"podSelector": ours, "policyTypes": ["Ingress"], "ingress": ingress}
    return _object("networking.k8s.io/v1", "NetworkPolicy", f"{flags.name}-phalanx", flags.namespace, spec=spec)


def _claim(request: RenderRequest) -> Object:
    flags = request.flags
    return gang_claim(
        flags.name,
        flags.namespace,
        min_nodes=request.min_nodes,
        max_nodes=request.max_nodes,
        spares=flags.spares,
        workers=request.workers,
        tp=request.run.tp,
        pp=request.run.pp,
        policy=flags.gang_policy,
    )


def _jobset(request: RenderRequest, account: str) -> Object:
    """A JobSet with one Job that outlives its pods.

    If the Job failed for one dead pod, all its pods would go, and their checkpoints with them.
    """
    flags = request.flags
    labels, pod = {ETCD_CLIENT_LABEL: "true"}, pod_spec(request, account)
    if flags.gang:
        labels[CLAIM_LABEL], pod["schedulingGates"] = flags.name, [{"name": GATE}]
    fatal_codes = {"containerName": CONTAINER, "operator": "In", "values": [int(ExitCode.FAILURE), int(ExitCode.USAGE)]}
    rules = [
        {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]},
        {"action": "FailJob", "onExitCodes": fatal_codes},
    ]
    job = {
        "completionMode": "Indexed",
        "completions": request.pods,
        "parallelism": request.pods,
        "backoffLimitPerIndex": flags.max_replacements,
        "maxFailedIndexes": 0,
        "podReplacementPolicy": "Failed",
        "podFailurePolicy": {"rules": rules},
        "template": {"metadata": {"labels": labels}, "spec": pod},
    }
    spec = {
        "network": {"enableDNSHostnames": True, "publishNotReadyAddresses": True},
        "replicatedJobs": [{"name": REPLICATED_JOB, "replicas": 1, "template": {"spec": job}}],
    }
    return _object("jobset.x-k8s.io/v1alpha2", "JobSet", flags.name, flags.namespace, spec=spec)
