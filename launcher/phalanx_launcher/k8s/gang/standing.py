"""What a claim's status should say."""

from dataclasses import dataclass
from enum import StrEnum

from phalanx_launcher.config.gang_api import GATE
from phalanx_launcher.k8s.gang.allocation import Tenure
from phalanx_launcher.k8s.gang.decide import least_of, why_never, why_not_now
from phalanx_launcher.k8s.gang.model import Condition, GangClaim, Stage, Status, Want
from phalanx_launcher.k8s.gang.requests import want_of
from phalanx_launcher.k8s.gang.world import Gang, World
from phalanx_train.protocol.obstacles import names
from phalanx_train.topology import Tree

_MAX_MESSAGE = 1000


class Phase(StrEnum):
    INVALID = "Invalid"
    IMPOSSIBLE = "Impossible"
    GATHERING = "Gathering"
    QUEUED = "Queued"
    BINDING = "Binding"
    PLACED = "Placed"
    DEGRADED = "Degraded"
    ENDED = "Ended"


_HOLDING = Phase.BINDING, Phase.PLACED, Phase.DEGRADED
TROUBLED = Phase.INVALID, Phase.IMPOSSIBLE, Phase.DEGRADED


@dataclass(frozen=True)
class _Standing:
    phase: Phase
    message: str
    pods: str = ""
    span: str = ""


def status_of(world: World, gang: Gang, claim: GangClaim, timestamp: str) -> Status:
    """It rests on nothing that one replica alone knows, or two would overwrite each other for ever."""
    standing = _held(gang, gang.tenure.record) if gang.tenure else _waiting(world, gang, claim)
    admitted = str(standing.phase in _HOLDING)
    since = next((each.last_transition_time for each in claim.status.conditions if each.status == admitted), timestamp)
    condition = Condition(
        "Admitted", admitted, standing.phase, standing.message[:_MAX_MESSAGE], since, claim.generation
    )
    return Status(standing.phase, standing.pods, standing.span, (condition,))


def _held(gang: Gang, tenure: Tenure) -> _Standing:
    pods, size = {pod.uid: pod for pod in gang.pods}, tenure.want.size
    seated = [pods[seat.pod] for seat in tenure.seats if seat.pod in pods and not seat.evicting]
    bound = sum(pod.stage is Stage.BOUND for pod in seated)
    span = str(Tree(seat.place for seat in tenure.seats).span(tenure.nodes))
    if stalled := next((pod for pod in seated if pod.stalled), None):
        phase, message = Phase.DEGRADED, f"{stalled.name} cannot start on {stalled.node}: {stalled.stalled}"
    elif bound >= size:
        phase, message = Phase.PLACED, f"on {names(tenure.nodes)}"
    elif stuck := next((pod for pod in seated if pod.unschedulable), None):
        phase, message = Phase.DEGRADED, f"{stuck.name} cannot be bound to {stuck.node}: {stuck.unschedulable}"
    elif len(seated) >= size:
        phase, message = Phase.BINDING, f"pinned to {names(tenure.nodes)}"
    else:
        phase, message = Phase.DEGRADED, f"{len(seated)} of {size} pods have a node"
        if waiting := {pod.uid for pod in gang.at(Stage.WAITING)} - {pod.uid for pod in seated}:
            message += f", and {len(waiting)} more wait for one"
    return _Standing(phase, message, f"{bound}/{size}", span)


def _waiting(world: World, gang: Gang, claim: GangClaim) -> _Standing:
    if not isinstance(want := want_of(claim, world.policies), Want):
        return _Standing(Phase.INVALID, want)
    waiting, pods = len(gang.at(Stage.WAITING)), f"0/{want.size}"
    has_run = claim.status.phase in (*_HOLDING, Phase.ENDED) or any(pod.node for pod in gang.at(Stage.OVER))
    if has_run and not waiting:
        return _Standing(Phase.ENDED, "its pods have ended, and its nodes are free", pods)
    if world.is_unreadable(gang):
        return _Standing(Phase.INVALID, "its record in etcd cannot be read; upgrade the controller", pods)
    want = least_of(gang, want)
    if why := why_never(world, gang, want):
        return _Standing(Phase.IMPOSSIBLE, f"even with no other job running, {why}", pods)
    if waiting < want.size:
        message = f"{waiting} of {want.size} pods are here"
        if others := len(gang.at(Stage.ELSEWHERE)):
            message += f"; {others} more lack the scheduling gate {GATE}, or have another too"
        return _Standing(Phase.GATHERING, message, pods)
    return _Standing(Phase.QUEUED, why_not_now(world, gang, want) or "it is the turn of an earlier claim", pods)
