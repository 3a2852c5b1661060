"""What a claim's status should say."""

from dataclasses import dataclass
from enum import StrEnum

from phalanx_launcher.config.gang_api import GATE
from phalanx_launcher.k8s.gang.allocation import Allocation
from phalanx_launcher.k8s.gang.decide import least_of, why_never, why_not_now
from phalanx_launcher.k8s.gang.model import ClaimStatus, Condition, GangClaim, GangRequest, PodStage, request_of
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


@dataclass(frozen=True)
class _Summary:
    phase: GangPhase
    message: str
    pods: str = ""
    span: str = ""


def status_of(world: World, gang: GangState, claim: GangClaim, timestamp: str) -> ClaimStatus:
    """The status that a claim should have.

    It uses nothing that only one replica knows, or two would overwrite each other for ever.
    """
    summary = _held(gang, gang.allocation.record) if gang.allocation else _waiting(world, gang, claim)
    admitted = str(summary.phase in _HOLDING)
    since = next((each.last_transition_time for each in claim.status.conditions if each.status == admitted), timestamp)
    condition = Condition(
        type="Admitted",
        status=admitted,
        reason=summary.phase,
        message=summary.message[:_MAX_MESSAGE],
        last_transition_time=since,
        observed_generation=claim.generation,
    )
    return ClaimStatus(summary.phase, summary.pods, summary.span, (condition,))


def _held(gang: GangState, allocation: Allocation) -> _Summary:
    pods, size = {pod.uid: pod for pod in gang.pods}, allocation.want.size
    seated = [pods[seat.pod] for seat in allocation.seats if seat.pod in pods and not seat.evicting]
    bound = sum(pod.stage is PodStage.BOUND for pod in seated)
    span = str(Tree(seat.place for seat in allocation.seats).span(allocation.nodes))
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
    return _Summary(phase, message, f"{bound}/{size}", span)


def _waiting(world: World, gang: GangState, claim: GangClaim) -> _Summary:
    if not isinstance(want := request_of(claim, world.policies), GangRequest):
        return _Summary(GangPhase.INVALID, want)
    waiting, pods = len(gang.at(PodStage.WAITING)), f"0/{want.size}"
    has_run = claim.status.phase in (*_HOLDING, GangPhase.ENDED) or any(pod.node for pod in gang.at(PodStage.OVER))
    if has_run and not waiting:
        return _Summary(GangPhase.ENDED, "its pods have ended, and its nodes are free", pods)
    if world.is_unreadable(gang):
        return _Summary(GangPhase.INVALID, "its record in etcd cannot be read; upgrade the controller", pods)
    want = least_of(gang, want)
    if why := why_never(world, gang, want):
        return _Summary(GangPhase.IMPOSSIBLE, f"even with no other job running, {why}", pods)
    if waiting < want.size:
        message = f"{waiting} of {want.size} pods are here"
        if others := len(gang.at(PodStage.ELSEWHERE)):
            message += f"; {others} more lack the scheduling gate {GATE}, or have another too"
        return _Summary(GangPhase.GATHERING, message, pods)
    return _Summary(GangPhase.QUEUED, why_not_now(world, gang, want) or "it is the turn of an earlier claim", pods)
