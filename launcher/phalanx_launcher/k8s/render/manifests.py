"""The Kubernetes objects that make up a job. Its pods meet the restricted Pod Security level."""

from phalanx_launcher.config.gang_api import GROUP
from phalanx_launcher.config.pod_identity import DOWNWARD, LIVE, NAME_LABEL, POD_IP, READY
from phalanx_launcher.k8s.render.admission import Admission, admission_of
from phalanx_launcher.k8s.render.objects import Object, kube_object, without_empty
from phalanx_launcher.k8s.render.request import (
    ETCD_USER,
    GPU,
    REPLICATED_JOB,
    SECRETS,
    SHARED_MEMORY,
    RenderRequest,
    pairs,
)
from phalanx_train.errors import ExitCode, UsageError
from phalanx_train.store.secret import VARIABLE

ETCD_CLIENT_LABEL = f"{GROUP}/etcd-client"
"""On the pods that the NetworkPolicy in k8s/ lets through to etcd."""

_RBAC = "rbac.authorization.k8s.io"
_CONTAINER = "node"
_JOBSETS = "jobset.sigs.k8s.io/"


def manifests(request: RenderRequest) -> list[Object]:
    """All of a job's objects, in the order to create them: a pod must find its permissions and its claim."""
    flags = request.flags
    account, admission = flags.service_account or f"{flags.name}-phalanx", admission_of(request)
    return [
        *([] if flags.service_account else rbac(account, flags.namespace)),
        *([] if flags.job_secret else _secret(request.job_secret, flags.namespace)),
        *([] if flags.no_network_policy else [_network_policy(request)]),
        *([] if flags.no_disruption_budget or request.pods == 1 else [_disruption_budget(request)]),
        *admission.objects,
        _jobset(request, account, admission),
    ]


def rbac(account: str, namespace: str) -> list[Object]:
    """A job's ServiceAccount and roles. They are not shared, so deleting one job takes nothing from another."""
    namespaced = [{"apiGroups": [""], "resources": ["pods"], "verbs": ["get"]}]
    cluster_wide = [
        {"apiGroups": [""], "resources": ["nodes"], "verbs": ["get", "watch"]},
        {"apiGroups": ["resource.k8s.io"], "resources": ["resourceslices"], "verbs": ["list"]},
    ]
    subjects = [{"kind": "ServiceAccount", "name": account, "namespace": namespace}]
    objects = [kube_object("v1", "ServiceAccount", account, namespace)]
    for kind, name, scope, rules in (
        ("Role", account, namespace, namespaced),
        ("ClusterRole", f"{namespace}:{account}", None, cluster_wide),
    ):
        role = {"apiGroup": _RBAC, "kind": kind, "name": name}
        objects.append(kube_object(f"{_RBAC}/v1", kind, name, scope, rules=rules))
        objects.append(kube_object(f"{_RBAC}/v1", f"{kind}Binding", name, scope, roleRef=role, subjects=subjects))
    return objects


def _secret(name: str, namespace: str) -> list[Object]:
    """A Secret that the cluster fills, once, with the token of a ServiceAccount that has no role and no pod.

    A value drawn here would be in the manifest, and after a second apply new pods would differ from running ones.
    """
    secret = kube_object("v1", "Secret", name, namespace, type="kubernetes.io/service-account-token")
    secret["metadata"]["annotations"] = {"kubernetes.io/service-account.name": name}
    return [kube_object("v1", "ServiceAccount", name, namespace, automountServiceAccountToken=False), secret]


def _network_policy(request: RenderRequest) -> Object:
    """Admit only the job's own pods, and metrics scrapes, since MASTER_PORT, Gloo and NCCL take any caller."""
    flags = request.flags
    ours = {"matchLabels": {NAME_LABEL: flags.name}}
    ingress: list[Object] = [{"from": [{"podSelector": ours}]}]
    if request.metrics_port:
        ingress.append({"ports": [{"port": request.metrics_port}]})
    spec = {"podSelector": ours, "policyTypes": ["Ingress"], "ingress": ingress}
    return kube_object("networking.k8s.io/v1", "NetworkPolicy", f"{flags.name}-phalanx", flags.namespace, spec=spec)


def _disruption_budget(request: RenderRequest) -> Object:
    """Let drains take one pod at a time, since two may hold both copies of a shard.

    It cannot say `maxUnavailable`, which needs an owner that can be scaled, and a Job cannot be.
    """
    flags = request.flags
    ours = {"matchLabels": {NAME_LABEL: flags.name}}
    spec = {"selector": ours, "minAvailable": request.pods - 1, "unhealthyPodEvictionPolicy": "AlwaysAllow"}
    return kube_object("policy/v1", "PodDisruptionBudget", f"{flags.name}-phalanx", flags.namespace, spec=spec)


def _jobset(request: RenderRequest, account: str, admission: Admission) -> Object:
    """A JobSet with one Job that outlives its pods.

    If the Job failed for one dead pod, all its pods would go, and their checkpoints with them.
    """
    flags = request.flags
    metadata = without_empty(
        labels=_with_users("--label", flags.label, {ETCD_CLIENT_LABEL: "true"} | admission.labels),
        annotations=_with_users("--annotation", flags.annotation, admission.annotations),
    )
    disruptions = [{"type": each, "status": "True"} for each in ("DisruptionTarget", *admission.disruptions)]
    fatal = {"containerName": _CONTAINER, "operator": "In", "values": [int(ExitCode.FAILURE), int(ExitCode.USAGE)]}
    rules = [
        {"action": "Ignore", "onPodConditions": disruptions},
        {"action": "FailJob", "onExitCodes": fatal},
    ]
    job = {
        "completionMode": "Indexed",
        "completions": request.pods,
        "parallelism": request.pods,
        "backoffLimitPerIndex": flags.max_replacements,
        "maxFailedIndexes": 0,
        "podReplacementPolicy": "Failed",
        "podFailurePolicy": {"rules": rules},
        "template": {"metadata": metadata, "spec": _pod_spec(request, account) | admission.spec},
    }
    spec = {
        "network": {"enableDNSHostnames": True, "publishNotReadyAddresses": True},
        "replicatedJobs": [{"name": REPLICATED_JOB, "replicas": 1, "template": {"spec": job}}],
    }
    jobset = kube_object("jobset.x-k8s.io/v1alpha2", "JobSet", flags.name, flags.namespace, spec=spec)
    jobset["metadata"] |= without_empty(labels=admission.jobset_labels)
    return jobset


def _with_users(flag: str, given: list[str], ours: dict[str, str]) -> dict[str, str]:
    """Our labels or annotations, and those that the user has given with `flag`."""
    if clash := [key for key in pairs(given) if key in ours or key.startswith(_JOBSETS)]:
        raise UsageError(f"{flag} cannot set {clash[0]}, on which the rendered JobSet relies")
    return ours | pairs(given)


def _pod_spec(request: RenderRequest, account: str) -> Object:
    """The spec of each of the job's pods, to run as the ServiceAccount `account`."""
    flags = request.flags
    volumes, mounts = _volumes(request)
    tolerated = dict.fromkeys([GPU, *flags.tolerate] if flags.gpus else flags.tolerate)
    return without_empty(
        restartPolicy="Never",
        serviceAccountName=account,
        automountServiceAccountToken=True,
        priorityClassName=flags.priority_class,
        runtimeClassName=flags.runtime_class,
        schedulerName=flags.scheduler_name,
        # One timeout for the step that a stop waits for, and one for the script's own handler.
        terminationGracePeriodSeconds=2 * request.shutdown_timeout + request.cold_timeout,
        securityContext={
            "runAsNonRoot": True,
            "runAsUser": flags.user,
            "runAsGroup": flags.user,
            "fsGroup": flags.user,
            "fsGroupChangePolicy": "OnRootMismatch",
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        imagePullSecrets=[{"name": name} for name in dict.fromkeys(flags.pull_secret)],
        nodeSelector=pairs(flags.node_selector),
        tolerations=[{"key": key, "operator": "Exists"} for key in tolerated],
        affinity={} if flags.gang else _anti_affinity(request),
        resourceClaims=[{"name": name, "resourceClaimTemplateName": each} for name, each in request.claims.items()],
        containers=[_container(request, mounts)],
        volumes=volumes,
    )


def _literal(text: str) -> str:
    """Escape text for the kubelet, which would expand $(NAME) and halve $$."""
    return text.replace("$", "$$")


def _anti_affinity(request: RenderRequest) -> Object:
    """Keep the pods on separate Nodes, so that a Node's loss does not take both copies of a shard.

    Kueue chooses Nodes without regard to this, and a pod that may not run on its Node would stay Pending.
    """
    ours = {"matchLabels": {NAME_LABEL: request.flags.name}}
    term = {"labelSelector": ours, "topologyKey": "kubernetes.io/hostname"}
    if request.flags.share_nodes or request.flags.queue:
        preference = {"weight": 100, "podAffinityTerm": term}
        return {"podAntiAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [preference]}}
    return {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}


def _container(request: RenderRequest, mounts: list[Object]) -> Object:
    flags = request.flags

    def probe(path: str, period: int, failures: int) -> Object:
        action = {"path": path, "port": "probes"}
        return {"httpGet": action, "periodSeconds": period, "timeoutSeconds": 5, "failureThreshold": failures}

    ports = without_empty(probes=flags.probe_port, metrics=request.metrics_port)
    resources = without_empty(
        requests=without_empty(cpu=flags.cpu, memory=flags.memory),
        limits={name: amount for name, amount in request.resources.items() if name != "cpu"},
        claims=[{"name": name} for name in request.claims],
    )
    return without_empty(
        name=_CONTAINER,
        image=flags.image,
        command=["phalanx-run"],
        args=list(map(_literal, request.command)),
        env=_variables(request),
        envFrom=[{"secretRef": {"name": name}} for name in flags.env_secret],
        ports=[{"name": name, "containerPort": port} for name, port in ports.items()],
        resources=resources,
        startupProbe=probe(LIVE, 5, 120),  # torch is slow to import from an image that is still being fetched
        livenessProbe=probe(LIVE, 10, 6),
        readinessProbe=probe(READY, 5, 3),
        terminationMessagePolicy="FallbackToLogsOnError",
        securityContext={"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
        volumeMounts=mounts,
    )


def _variables(request: RenderRequest) -> list[Object]:
    downward = [*DOWNWARD.values(), (POD_IP, "status.podIP")]
    variables: list[Object] = [{"name": name, "valueFrom": {"fieldRef": {"fieldPath": at}}} for name, at in downward]
    variables.append({"name": VARIABLE, "valueFrom": {"secretKeyRef": {"name": request.job_secret, "key": "token"}}})
    if secret := request.flags.etcd_user_secret:
        variables.append({"name": ETCD_USER, "valueFrom": {"secretKeyRef": {"name": secret, "key": "username"}}})
    return variables + [{"name": name, "value": _literal(value)} for name, value in request.env.items()]


def _volumes(request: RenderRequest) -> tuple[list[Object], list[Object]]:
    flags = request.flags
    # A container's own is 64 MB, too little for NCCL and for a loader's workers.
    volumes: list[Object] = [{"name": "shm", "emptyDir": {"medium": "Memory"}}]
    mounts: list[Object] = [{"name": "shm", "mountPath": SHARED_MEMORY}]
    secrets = {
        "etcd-ca": (flags.etcd_ca_secret, ["ca.crt"]),
        "etcd-cert": (flags.etcd_cert_secret, ["tls.crt", "tls.key"]),
        "etcd-user": (flags.etcd_user_secret, ["password"]),
    }
    for name, (secret, keys) in secrets.items():
        if secret:
            items = [{"key": key, "path": key} for key in keys]
            volumes.append({"name": name, "secret": {"secretName": secret, "items": items, "defaultMode": 0o440}})
            mounts.append({"name": name, "mountPath": f"{SECRETS}/{name}", "readOnly": True})
    names = {claim: f"claim-{index}" for index, claim in enumerate(dict.fromkeys(request.volumes.values()))}
    volumes += [{"name": name, "persistentVolumeClaim": {"claimName": claim}} for claim, name in names.items()]
    return volumes, mounts + [{"name": names[claim], "mountPath": path} for path, claim in request.volumes.items()]
