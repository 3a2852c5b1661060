"""What has a job's pods start together: the gang controller, Kueue, or a scheduler with PodGroups."""

from dataclasses import dataclass, field

from lightkube.utils.quantity import parse_quantity

from phalanx_launcher.config.gang_api import CLAIM_LABEL, GATE, gang_claim
from phalanx_launcher.config.pod_identity import KUEUE
from phalanx_launcher.k8s.render.objects import SCHEDULERS, Object, kube_object, without_empty
from phalanx_launcher.k8s.render.request import RenderRequest


@dataclass(frozen=True, kw_only=True)
class Admission:
    """What it adds to a job's manifests."""

    objects: list[Object] = field(default_factory=list)
    jobset_labels: dict[str, str] = field(default_factory=dict)
    labels: dict[str, str] = field(default_factory=dict)  # these three are the pods'
    annotations: dict[str, str] = field(default_factory=dict)
    spec: Object = field(default_factory=dict)
    disruptions: tuple[str, ...] = ()  # the conditions with which it ends a pod that is not at fault


def admission_of(request: RenderRequest) -> Admission:
    """That which the flags have chosen; nothing if the pods are to be scheduled one by one."""
    flags = request.flags
    if flags.gang:
        return _gang(request)
    if flags.queue:
        return _kueue(request)
    return _pod_group(request) if flags.scheduler else Admission()


def _gang(request: RenderRequest) -> Admission:
    flags = request.flags
    claim = gang_claim(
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
    return Admission(objects=[claim], labels={CLAIM_LABEL: flags.name}, spec={"schedulingGates": [{"name": GATE}]})


def _kueue(request: RenderRequest) -> Admission:
    """Kueue's webhook suspends the JobSet. If the manifest did, applying it again would stop a running job."""
    flags = request.flags
    queue = {"queue-name": flags.queue, "priority-class": flags.queue_priority}
    hints = {
        "podset-required-topology": flags.require_topology,
        "podset-preferred-topology": flags.prefer_topology,
        "safe-to-forcefully-delete": "true",  # a pod that outlives its deletion is fenced
    }
    return Admission(
        jobset_labels={f"{KUEUE}/{key}": value for key, value in queue.items() if value},
        annotations={f"{KUEUE}/{key}": value for key, value in hints.items() if value},
        disruptions=("TerminatedByKueue",),
    )


def _pod_group(request: RenderRequest) -> Admission:
    """Its minimum leaves the spares out, since a replacement is bound only if it brings the group to that."""
    flags, least = request.flags, request.min_nodes
    resources = {name: f"{(parse_quantity(str(each)) or 0) * least:f}" for name, each in request.resources.items()}
    scheduler = without_empty(schedulerName=flags.scheduler_name or SCHEDULERS[flags.scheduler])

    def group(version: str, **spec: object) -> list[Object]:
        return [kube_object(version, "PodGroup", flags.name, flags.namespace, spec=without_empty(**spec))]

    if flags.scheduler == "volcano":
        more = {"queue": flags.volcano_queue, "priorityClassName": flags.priority_class}
        objects = group("scheduling.volcano.sh/v1beta1", minMember=least, minResources=resources, **more)
        return Admission(objects=objects, annotations={"scheduling.k8s.io/group-name": flags.name}, spec=scheduler)
    if flags.scheduler == "coscheduling":
        objects = group("scheduling.x-k8s.io/v1alpha1", minMember=least, minResources=resources)
        return Admission(objects=objects, labels={"scheduling.x-k8s.io/pod-group": flags.name}, spec=scheduler)
    policy = {"gang": {"minCount": least}}
    objects = group("scheduling.k8s.io/v1beta1", schedulingPolicy=policy, priorityClassName=flags.priority_class)
    return Admission(objects=objects, spec=scheduler | {"schedulingGroup": {"podGroupName": flags.name}})
