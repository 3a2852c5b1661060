"""What a claim's status should say."""

from dataclasses import dataclass, replace
from enum import StrEnum

from phalanx_launcher.config.gang_api import CLAIM_LABEL, GATE, LWS_PREFIX
from phalanx_launcher.k8s.gang.allocation import Allocation
from phalanx_launcher.k8s.gang.decide import least_of, why_never, why_not_now
from phalanx_launcher.k8s.gang.model import (
    ClaimStatus,
    Condition,
    GangClaim,
    GangRequest,
    LeaderWorkerSet,
    PodStage,
    request_of,
)
from phalanx_launcher.k8s.gang.world import GangState, World
from phalanx_train.protocol.obstacles import names
from phalanx_train.topology import Tree

_MAX_MESSAGE = 1000


class GangPhase(StrEnum):
    """A GangClaim's `status.phase`."""

    INVALID = "Invalid"
    IMPOSSIBLE = "Impossible"
    GATHERING = "Gathering"
    QUEUED = "Queued"
    BINDING = "Binding"
    PLACED = "Placed"
    DEGRADED = "Degraded"
    ENDED = "Ended"


_HOLDING = GangPhase.BINDING, GangPhase.PLACED, GangPhase.DEGRADED
WARNING_PHASES = GangPhase.INVALID, GangPhase.IMPOSSIBLE, GangPhase.DEGRADED
_WORST_FIRST = *WARNING_PHASES, GangPhase.QUEUED, GangPhase.GATHERING, GangPhase.BINDING, GangPhase.PLACED

_NO_LEADER_READY = "set its startupPolicy to LeaderCreated"
_NO_EXCLUSIVE = f"remove its annotation {LWS_PREFIX}exclusive-topology, and give the claim a policy with an alignment"


@dataclass(frozen=True)
class _Summary:
    phase: GangPhase
    message: str
    bound: int = 0
    size: int = 0
    span: str = ""


def status_of(world: World, claim: GangClaim, timestamp: str) -> ClaimStatus:
    """The status that a claim should have.

    It uses nothing that only one replica knows, or two would overwrite each other for ever.
    """
    gangs = world.gangs_by_claim[claim.uid]
    parts = [_held(gang, gang.allocation.record) if gang.allocation else _waiting(world, gang) for gang in gangs]
    summary = _of_groups(world, claim, gangs, parts) if claim.leader_worker_set else _of_one(gangs[0], parts[0])
    admitted = str(all(part.phase in _HOLDING for part in parts or [summary]))
    since = next((each.last_transition_time for each in claim.status.conditions if each.status == admitted), timestamp)
    condition = Condition(
        type="Admitted",
        status=admitted,
        reason=summary.phase,
        message=summary.message[:_MAX_MESSAGE],
        last_transition_time=since,
        observed_generation=claim.generation,
    )
    pods = f"{summary.bound}/{summary.size}" if summary.size else ""
    return ClaimStatus(summary.phase, pods, summary.span, (condition,))


def _of_one(gang: GangState, summary: _Summary) -> _Summary:
    roles = [pod.role for pod in gang.pods if pod.role]
    if len({role.group for role in roles}) < 2:
        return summary
    advice = f"it takes several groups for one gang: set leaderWorkerSet to {min(role.owner for role in roles)}"
    return replace(summary, message=f"{advice}, in place of nodes; {summary.message}")


def _of_groups(world: World, claim: GangClaim, gangs: list[GangState], parts: list[_Summary]) -> _Summary:
    """The phase of the group that is worst off, and what each group says, the worst first."""
    pods = world.pods_naming(claim.namespace, claim.name)
    strays = [pod.name for pod in pods if not pod.role or pod.role.owner != claim.leader_worker_set]
    ignored = [f"ignoring {names(strays)}: not of {claim.leader_worker_set}"] if strays else []
    if not gangs:
        nobody = f"no pod of LeaderWorkerSet {claim.leader_worker_set} has the label {CLAIM_LABEL}={claim.name}"
        return _Summary(GangPhase.GATHERING, "; ".join([nobody, *ignored]))
    ranked = sorted(zip(gangs, parts, strict=True), key=lambda each: _WORST_FIRST.index(each[1].phase))
    alike: dict[str, list[str]] = {}
    for gang, part in ranked:
        alike.setdefault(part.message, []).append(str(gang.group))
    said = (f"group{'s' * (len(groups) > 1)} {names(groups)}: {message}" for message, groups in alike.items())
    placed = f"{sum(part.phase is GangPhase.PLACED for part in parts)} of {len(parts)} groups are placed"
    spans = {part.span for part in parts if part.span}
    return _Summary(
        phase=ranked[0][1].phase,
        message="; ".join([placed, *ignored, *said]),
        bound=sum(part.bound for part in parts),
        size=sum(part.size for part in parts),
        span=names(spans) if spans else "",
    )


def _held(gang: GangState, allocation: Allocation) -> _Summary:
    pods, size = {pod.uid: pod for pod in gang.pods}, allocation.want.size
    seated = [pods[seat.pod] for seat in allocation.seats if seat.pod in pods and not seat.evicting]
    bound = sum(pod.stage is PodStage.BOUND for pod in seated)
    span = str(Tree(seat.place for seat in allocation.seats).span(seat.node for seat in allocation.seats))
    if stalled := next((pod for pod in seated if pod.stalled), None):
        phase, message = GangPhase.DEGRADED, f"{stalled.name} cannot start on {stalled.node}: {stalled.stalled}"
    elif bound >= size:
        phase, message = GangPhase.PLACED, f"on {names(allocation.nodes)}"
        if creating := [pod.node for pod in seated if pod.creating]:
            message += f"; containers are still being created on {names(creating)}"
    elif stuck := next((pod for pod in seated if pod.unschedulable), None):
        phase, message = GangPhase.DEGRADED, f"{stuck.name} cannot be bound to {stuck.node}: {stuck.unschedulable}"
    elif len(seated) >= size:
        phase, message = GangPhase.BINDING, f"pinned to {names(allocation.nodes)}"
    else:
        phase, message = GangPhase.DEGRADED, f"{len(seated)} of {size} pods have a node"
        if waiting := {pod.uid for pod in gang.at(PodStage.WAITING)} - {pod.uid for pod in seated}:
            message += f", and {len(waiting)} more wait for one"
    return _Summary(phase, message, bound, size, span)


def _waiting(world: World, gang: GangState) -> _Summary:
    claim = gang.claim
    assert claim
    if not isinstance(want := request_of(claim, world.policies), GangRequest):
        return _Summary(GangPhase.INVALID, want)
    phase, message = _why_waiting(world, gang, claim, want)
    return _Summary(phase, message, size=want.size)


def _why_waiting(world: World, gang: GangState, claim: GangClaim, want: GangRequest) -> tuple[GangPhase, str]:
    waiting, owner = len(gang.waiting), world.set_of(claim)
    has_run = claim.status.phase in (*_HOLDING, GangPhase.ENDED) or any(pod.node for pod in gang.at(PodStage.OVER))
    if has_run and not waiting and gang.group is None:
        return GangPhase.ENDED, "its pods have ended, and its nodes are free"
    if world.is_unreadable(gang):
        return GangPhase.INVALID, "its record in etcd cannot be read; upgrade the controller"
    want = least_of(gang, want)
    if owner and waiting < want.size and want.size > 1 and (why := _why_no_workers(owner)):
        return GangPhase.INVALID, why
    if why := why_never(world, gang, want):
        return GangPhase.IMPOSSIBLE, f"even with no other job running, {why}"
    if waiting < want.size:
        message = f"{waiting} of {want.size} pods are here"
        if others := len(gang.at(PodStage.ELSEWHERE)):
            message += f"; {others} more lack the scheduling gate {GATE}, or have another too"
        elif gang.group is not None and waiting == 1 and not owner:
            message += f"; if no worker comes, look at the LeaderWorkerSet: {_NO_LEADER_READY}; {_NO_EXCLUSIVE}"
        elif gang.group is not None and waiting == 1:
            message += f"; both templates need the label {CLAIM_LABEL}"
        return GangPhase.GATHERING, message
    return GangPhase.QUEUED, why_not_now(world, gang, want) or "it is the turn of an earlier claim"


def _why_no_workers(owner: LeaderWorkerSet) -> str:
    fixes = [_NO_LEADER_READY] * owner.leader_ready + [_NO_EXCLUSIVE] * owner.exclusive
    why = f"LeaderWorkerSet {owner.name} makes no worker until the leader has a node, and the leader waits for them"
    return f"{why}: {'; '.join(fixes)}" if fixes else ""
