"""The objects that make up a job."""

from typing import Any

from phalanx_launcher.config.gang_api import CLAIM_LABEL, GATE, GROUP, gang_claim
from phalanx_launcher.config.pod_identity import NAME_LABEL
from phalanx_launcher.k8s.render.order import REPLICATED_JOB, RenderRequest
from phalanx_launcher.k8s.render.pod import CONTAINER, pod_spec
from phalanx_train.errors import ExitCode

Object = dict[str, Any]

ETCD_CLIENT_LABEL = f"{GROUP}/etcd-client"
"""On the pods that the NetworkPolicy in k8s/ lets through to etcd."""

_RBAC = "rbac.authorization.k8s.io"


def manifests(order: RenderRequest) -> list[Object]:
    """In the order of their creation: a pod must find its permissions and its claim."""
    flags = order.flags
    account = flags.service_account or f"{flags.name}-phalanx"
    return [
        *([] if flags.service_account else rbac(account, flags.namespace)),
        *([] if flags.job_secret else _secret(order.job_secret, flags.namespace)),
        *([] if flags.no_network_policy else [_network_policy(order)]),
        *([_claim(order)] if flags.gang else []),
        _jobset(order, account),
    ]


def _object(version: str, kind: str, name: str, namespace: str | None, **fields: Any) -> Object:
    metadata = {"name": name} | ({"namespace": namespace} if namespace else {})
    return {"apiVersion": version, "kind": kind, "metadata": metadata, **fields}


def rbac(account: str, namespace: str) -> list[Object]:
    """Each job has its own, so that deleting one job's manifests takes nothing from another."""
    near = [{"apiGroups": [""], "resources": ["pods"], "verbs": ["get"]}]
    far = [
        {"apiGroups": [""], "resources": ["nodes"], "verbs": ["get", "watch"]},
        {"apiGroups": ["resource.k8s.io"], "resources": ["resourceslices"], "verbs": ["list"]},
    ]
    subjects = [{"kind": "ServiceAccount", "name": account, "namespace": namespace}]
    objects = [_object("v1", "ServiceAccount", account, namespace)]
    for kind, name, scope, rules in (
        ("Role", account, namespace, near),
        ("ClusterRole", f"{namespace}:{account}", None, far),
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


def _network_policy(order: RenderRequest) -> Object:
    """MASTER_PORT, Gloo and NCCL take any caller."""
    flags = order.flags
    ours = {"matchLabels": {NAME_LABEL: flags.name}}
    ingress: list[Object] = [{"from": [{"podSelector": ours}]}]
    if order.metrics_port:
        ingress.append({"ports": [{"port": order.metrics_port}]})
    spec = {"podSelector": ours, "policyTypes": ["Ingress"], "ingress": ingress}
    return _object("networking.k8s.io/v1", "NetworkPolicy", f"{flags.name}-phalanx", flags.namespace, spec=spec)


def _claim(order: RenderRequest) -> Object:
    flags = order.flags
    return gang_claim(
        flags.name,
        flags.namespace,
        min_nodes=order.min_nodes,
        max_nodes=order.max_nodes,
        spares=flags.spares,
        workers=order.workers,
        tp=order.run.tp,
        pp=order.run.pp,
        policy=flags.gang_policy,
    )


def _jobset(order: RenderRequest, account: str) -> Object:
    """One Job that outlives its pods: were it to fail for a dead one, all would go, and their checkpoints with them."""
    flags = order.flags
    labels, pod = {ETCD_CLIENT_LABEL: "true"}, pod_spec(order, account)
    if flags.gang:
        labels[CLAIM_LABEL], pod["schedulingGates"] = flags.name, [{"name": GATE}]
    hopeless = {"containerName": CONTAINER, "operator": "In", "values": [int(ExitCode.FAILURE), int(ExitCode.USAGE)]}
    rules = [
        {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]},
        {"action": "FailJob", "onExitCodes": hopeless},
    ]
    job = {
        "completionMode": "Indexed",
        "completions": order.pods,
        "parallelism": order.pods,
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
