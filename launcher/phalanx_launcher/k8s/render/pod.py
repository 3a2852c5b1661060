"""The spec of a job's pod, which meets the restricted Pod Security level."""

from typing import Any

from phalanx_launcher.config import pod_identity
from phalanx_launcher.config.pod_identity import LIVE, READY
from phalanx_launcher.k8s.render.request import ETCD_USER, SECRETS, SHARED_MEMORY, RenderRequest, pairs
from phalanx_train.store.secret import VARIABLE

Object = dict[str, Any]

CONTAINER = "node"

_GPU = "nvidia.com/gpu"


def pod_spec(request: RenderRequest, account: str) -> Object:
    """The spec of each of the job's pods, to run as the ServiceAccount `account`."""
    flags = request.flags
    volumes, mounts = _volumes(request)
    tolerated = dict.fromkeys([_GPU, *flags.tolerate] if flags.gpus else flags.tolerate)
    return _without_empty(
        restartPolicy="Never",
        serviceAccountName=account,
        automountServiceAccountToken=True,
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
        containers=[_container(request, mounts)],
        volumes=volumes,
    )


def _without_empty(**fields: Any) -> Object:
    return {name: value for name, value in fields.items() if value}


def _literal(text: str) -> str:
    """Escape text for the kubelet, which would expand $(NAME) and halve $$."""
    return text.replace("$", "$$")


def _anti_affinity(request: RenderRequest) -> Object:
    """Keep the pods on separate Nodes, so that a Node's loss does not take both copies of a shard."""
    ours = {"matchLabels": {pod_identity.NAME_LABEL: request.flags.name}}
    term = {"labelSelector": ours, "topologyKey": "kubernetes.io/hostname"}
    if request.flags.share_nodes:
        preference = {"weight": 100, "podAffinityTerm": term}
        return {"podAntiAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [preference]}}
    return {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}


def _container(request: RenderRequest, mounts: list[Object]) -> Object:
    flags = request.flags

    def probe(path: str, period: int, failures: int) -> Object:
        action = {"path": path, "port": "probes"}
        return {"httpGet": action, "periodSeconds": period, "timeoutSeconds": 5, "failureThreshold": failures}

    ports = _without_empty(probes=flags.probe_port, metrics=request.metrics_port)
    limits = _without_empty(memory=flags.memory, **{_GPU: flags.gpus}) | pairs(flags.resource)
    return _without_empty(
        name=CONTAINER,
        image=flags.image,
        command=["phalanx-run"],
        args=list(map(_literal, request.command)),
        env=_variables(request),
        envFrom=[{"secretRef": {"name": name}} for name in flags.env_secret],
        ports=[{"name": name, "containerPort": port} for name, port in ports.items()],
        resources=_without_empty(requests=_without_empty(cpu=flags.cpu, memory=flags.memory), limits=limits),
        startupProbe=probe(LIVE, 5, 120),  # torch is slow to import from an image that is still being fetched
        livenessProbe=probe(LIVE, 10, 6),
        readinessProbe=probe(READY, 5, 3),
        terminationMessagePolicy="FallbackToLogsOnError",
        securityContext={"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
        volumeMounts=mounts,
    )


def _variables(request: RenderRequest) -> list[Object]:
    downward = [*pod_identity.DOWNWARD.values(), (pod_identity.POD_IP, "status.podIP")]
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
