"""From the API's JSON to the records in `model`. Nothing else of an object is kept."""

import re
import sys
from collections import Counter
from collections.abc import Mapping
from datetime import datetime
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

import msgspec
from lightkube.utils.quantity import parse_quantity

from phalanx_launcher.config.gang_api import CLAIM_LABEL, GATE, LWS_PREFIX, NODE_ANNOTATION
from phalanx_launcher.config.pod_identity import ATTEMPT_LABEL, UID_LABEL, PodIdentity
from phalanx_launcher.k8s.gang import model
from phalanx_launcher.k8s.gang.model import DEVICES, Amounts, PodStage

Json = Mapping[str, Any]
T = TypeVar("T")

_ONE = 1000
_NUMBER = re.compile(r"[0-9]{1,9}")
_STARTING = "ContainerCreating", "PodInitializing"


class PodInfo(NamedTuple):
    """What is kept of a pod: its load if it holds part of a node, and its details if it names a claim."""

    load: model.Load | None
    pod: model.Pod | None


def kube_node(node: Json) -> model.KubeNode:
    """Parse a Node."""
    spec, status = node.get("spec", {}), node.get("status", {})
    labels, ready = node["metadata"].get("labels", {}), _condition(status, "Ready")
    return model.KubeNode(
        name=node["metadata"]["name"],
        labels={sys.intern(key): sys.intern(value) for key, value in labels.items()},
        allocatable={**_amounts(status.get("allocatable")), DEVICES: _ONE},
        taints=msgspec.convert(spec.get("taints", ()), tuple[model.Taint, ...]),
        ready=ready.get("status") == "True" and "deletionTimestamp" not in node["metadata"],
        cordoned=spec.get("unschedulable", False),
        ready_since=datetime.fromisoformat(since).timestamp() if (since := ready.get("lastTransitionTime")) else 0.0,
    )


def resource_slice(given: Json) -> model.Slice | None:
    """Parse a ResourceSlice; None if it is not of one Node."""
    node = given["spec"].get("nodeName")
    return model.Slice(node, msgspec.json.encode(given["spec"])) if node else None


def pod_info(pod: Json) -> PodInfo | None:
    """Parse a Pod; None if it neither holds part of a node nor names a claim."""
    metadata, spec, status = pod["metadata"], pod["spec"], pod.get("status", {})
    labels, gates = metadata.get("labels", {}), [gate["name"] for gate in spec.get("schedulingGates", ())]
    pinned = metadata.get("annotations", {}).get(NODE_ANNOTATION, "") if CLAIM_LABEL in labels and not gates else ""
    ended, deleted = status.get("phase") in ("Succeeded", "Failed"), "deletionTimestamp" in metadata
    daemon = any(owner["kind"] == "DaemonSet" for owner in metadata.get("ownerReferences", ()))
    requests = _requests(spec, daemon)
    # A pod that is being deleted holds its node until it has gone.
    node = spec.get("nodeName") or ("" if deleted else pinned or status.get("nominatedNodeName"))
    uid, unverified = metadata["uid"] if pinned else "", bool(pinned) and not spec.get("nodeName")
    load = model.Load(sys.intern(node), requests, daemon, uid, unverified) if node and not ended else None
    if CLAIM_LABEL not in labels:
        return PodInfo(load, None) if load else None

    if ended or deleted:
        stage = PodStage.OVER
    elif pinned:
        stage = PodStage.BOUND if spec.get("nodeName") else PodStage.PINNED
    else:
        stage = PodStage.WAITING if gates == [GATE] else PodStage.ELSEWHERE
    scheduled = _condition(status, "PodScheduled")
    member = model.Pod(
        uid=metadata["uid"],
        namespace=metadata["namespace"],
        name=metadata["name"],
        version=metadata["resourceVersion"],
        claim=labels[CLAIM_LABEL],
        stage=stage,
        needs=_needs(spec, requests, pinned) if stage in (PodStage.WAITING, PodStage.BOUND) else model.Needs(),
        node=pinned and spec.get("nodeName", pinned),
        unschedulable=scheduled.get("message", "no reason") if scheduled.get("reason") == "Unschedulable" else "",
        job_id=PodIdentity(jobset=labels.get(UID_LABEL, ""), attempt=labels.get(ATTEMPT_LABEL, "")).job_id,
        stalled=_stalled(status) if status.get("phase") == "Pending" else "",
        ran=ended or status.get("phase") == "Running",
        creating=status.get("phase") == "Pending" and _is_creating(spec, status),
        failed=_has_failed(status, deleted),
        role=_role(metadata),
    )
    return PodInfo(load, member)


def claim(given: Json) -> model.GangClaim | None:
    """Parse a GangClaim; None if it is being deleted."""
    metadata, status = given["metadata"], given.get("status", {})
    if "deletionTimestamp" in metadata:
        return None
    shown, progress = _read(status, model.ClaimStatus), _read(status.get("job", {}), model.JobProgress)
    return model.GangClaim(
        uid=metadata["uid"],
        namespace=metadata["namespace"],
        name=metadata["name"],
        version=metadata["resourceVersion"],
        created=metadata["creationTimestamp"],
        spec=_read(given.get("spec"), model.ClaimSpec),
        generation=metadata["generation"],
        status=shown if isinstance(shown, model.ClaimStatus) else model.ClaimStatus(),
        progress=progress if isinstance(progress, model.JobProgress) else model.JobProgress(),
    )


def policy(given: Json) -> model.Policy:
    """Parse a TopologyPolicy."""
    return model.Policy(given["metadata"]["name"], _read(given.get("spec", {}), model.PolicySpec))


def leader_worker_set(given: Json) -> model.LeaderWorkerSet:
    """Parse a LeaderWorkerSet."""
    metadata, spec = given["metadata"], given.get("spec", {})
    return model.LeaderWorkerSet(
        namespace=metadata["namespace"],
        name=metadata["name"],
        replicas=replicas if isinstance(replicas := spec.get("replicas"), int) else 1,
        leader_ready=spec.get("startupPolicy") == "LeaderReady",
        exclusive=f"{LWS_PREFIX}exclusive-topology" in metadata.get("annotations", {}),
    )


def device_class(given: Json) -> frozenset[str]:
    """The resources by which a pod with no resource claim can ask for the devices of a DeviceClass."""
    implicit = f"deviceclass.resource.kubernetes.io/{given['metadata']['name']}"
    return frozenset({implicit, given.get("spec", {}).get("extendedResourceName") or implicit})


def _read(value: object, kind: type[T]) -> T | str:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        return str(error)


def _condition(status: Json, kind: str) -> Json:
    return next((each for each in status.get("conditions") or () if each["type"] == kind), {})


def _containers(status: Json) -> tuple[Json, ...]:
    return *status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())


def _waits(status: Json) -> list[str]:
    reasons = (each.get("state", {}).get("waiting", {}).get("reason") for each in _containers(status))
    return [reason for reason in reasons if reason]


def _stalled(status: Json) -> str:
    return next((reason for reason in _waits(status) if reason not in _STARTING), "")


def _is_creating(spec: Json, status: Json) -> bool:
    """Whether a pod waits for the kubelet. One with init containers says PodInitializing, also while they run."""
    sidecars = {each["name"] for each in spec.get("initContainers", ()) if each.get("restartPolicy") == "Always"}
    running = {each["name"] for each in status.get("initContainerStatuses", ()) if "running" in each.get("state", {})}
    return running <= sidecars and any(reason in _STARTING for reason in _waits(status))


def _has_failed(status: Json, deleted: bool) -> bool:
    """A LeaderWorkerSet's pod never ends: a container restarts, and then the pod is deleted with its group."""
    if _condition(status, "DisruptionTarget").get("status") == "True":
        return False
    restarted = any(each.get("restartCount") for each in _containers(status))
    return restarted or (status.get("phase") == "Failed" and not deleted)


def _role(metadata: Json) -> model.GroupRole | None:
    labels, size = metadata["labels"], metadata.get("annotations", {}).get(f"{LWS_PREFIX}size", "")
    owner, group, index, revision = (
        labels.get(LWS_PREFIX + key, "") for key in ("name", "group-index", "worker-index", "template-revision-hash")
    )
    if not owner or not all(map(_NUMBER.fullmatch, (group, index, size))):
        return None
    return model.GroupRole(owner, int(group), int(index), int(size), revision)


def _needs(spec: Json, requests: Amounts, pinned: str) -> model.Needs:
    """What the pod asked for before it was pinned, as its replacement will."""
    required = spec.get("affinity", {}).get("nodeAffinity", {}).get("requiredDuringSchedulingIgnoredDuringExecution")
    terms = msgspec.convert((required or {}).get("nodeSelectorTerms") or (), tuple[model.Term, ...])
    if pinned:
        unpinned = tuple(model.Term(term.match_expressions, term.match_fields[:-1]) for term in terms)
        terms = () if unpinned == (model.Term(),) else unpinned
    return model.Needs(
        requests=requests,
        selector=tuple(sorted(spec.get("nodeSelector", {}).items())),
        terms=terms,
        tolerations=msgspec.convert(spec.get("tolerations", ()), tuple[model.Toleration, ...]),
    )


def _requests(spec: Json, daemon: bool) -> Amounts:
    """A pod's requests as the scheduler sums them: the most that runs at once, with sidecars from their start."""
    running: Counter[str] = Counter()
    peak: Counter[str] = Counter()
    for container in spec.get("initContainers", ()):
        peak |= running + _asked(container)
        if container.get("restartPolicy") == "Always":
            running += _asked(container)
    for container in spec["containers"]:
        running += _asked(container)
    total = Counter({**(peak | running), **_asked(spec)}) + _amounts(spec.get("overhead"))
    total["pods"] = _ONE
    if spec.get("resourceClaims") and not daemon:
        total[DEVICES] = _ONE
    return _shared(tuple(sorted(total.items())))


@lru_cache(maxsize=1024)
def _shared(amounts: Amounts) -> Amounts:
    """Intern the amounts, so that all the pods of a template share one copy."""
    return amounts


def _asked(holder: Json) -> Counter[str]:
    return _amounts(holder.get("resources", {}).get("requests"))


def _amounts(quantities: Json | None) -> Counter[str]:
    return Counter({sys.intern(name): _thousandths(quantity) for name, quantity in (quantities or {}).items()})


@lru_cache(maxsize=1024)
def _thousandths(quantity: str) -> int:
    try:
        return int((parse_quantity(quantity) or 0) * _ONE)
    except ValueError:  # the API server has checked its form, so it has too many digits
        return 10**30
