"""The controller's decisions, as pure functions: what to write to the store, and what to do to pods."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache

from msgspec.structs import replace

from phalanx_launcher.k8s.gang.allocation import QUEUE, Allocation, Queue, Seat, free, hold, keys_of
from phalanx_launcher.k8s.gang.groups import reconcile_group
from phalanx_launcher.k8s.gang.model import GangRequest, Pod, PodStage, request_of
from phalanx_launcher.k8s.gang.placement import choose, shortfall
from phalanx_launcher.k8s.gang.reconcile import adopt, new_allocation, reconcile
from phalanx_launcher.k8s.gang.shunning import failing_nodes
from phalanx_launcher.k8s.gang.tightening import move_spares
from phalanx_launcher.k8s.gang.world import Counting, GangState, World
from phalanx_train.planner import FairQueue
from phalanx_train.protocol.decision import Decision
from phalanx_train.protocol.keys import CLAIMS
from phalanx_train.protocol.obstacles import names
from phalanx_train.protocol.records import encode
from phalanx_train.store.types import Delete, Put, Span, Txn, unchanged, unwritten_since
from phalanx_train.topology import Node


@dataclass(frozen=True)
class Pin:
    """Tie a waiting pod to its node, and lift its gate."""

    pod: Pod
    node: str
    levels: tuple[str, ...]


@dataclass(frozen=True)
class Evict:
    """Evict a pod that cannot use the node that it was given, or a spare whose seat has moved to `node`."""

    pod: Pod
    node: str


@dataclass(frozen=True)
class Release:
    """Lift the gate with no pin: the pod has only to learn its job's verdict, and exit."""

    pod: Pod


def decide(world: World) -> Iterator[tuple[GangState, Decision]]:
    """The possible next writes, the most urgent first, so that a replacement never waits behind the queue."""
    for gang in world.gangs:
        if not world.is_unreadable(gang) and (decision := _maintain(world, gang)):
            yield gang, decision
    yield from _admit(world)
    for gang in world.gangs:
        if gang.claim and gang.allocation and (after := move_spares(world, gang, gang.allocation.record)):
            nearer = names(node for node in after.nodes if node not in gang.allocation.record.nodes)
            yield gang, _guarded(world, gang, f"Tighten: {gang} moves spares to {nearer}", hold(after))


def pod_actions(gang: GangState) -> Iterator[Pin | Evict | Release]:
    """What the gang's record, or its job's verdict, requires to be done to its pods."""
    if gang.claim and (job := gang.claim.progress).is_settled and job.launch:
        seated = {seat.pod for seat in gang.allocation.record.seats} if gang.allocation else set()
        yield from (
            Release(pod) for pod in gang.at(PodStage.WAITING) if pod.job_id == job.launch and pod.uid not in seated
        )
    if gang.allocation is None:
        return
    pods = {pod.uid: pod for pod in gang.pods if pod.stage is not PodStage.OVER}
    for seat in gang.allocation.record.seats:
        if (pod := pods.get(seat.pod)) and seat.evicting:
            yield Evict(pod, seat.node)
        elif pod and pod.stage is PodStage.WAITING:
            yield Pin(pod, seat.node, gang.allocation.record.want.levels)


def least_of(gang: GangState, want: GangRequest) -> GangRequest:
    """The smallest request that the gang can be admitted with.

    A job that has run needs only its minimum: it may have a pod that stays Terminating, and is not replaced.
    """
    return replace(want, most=want.least, spares=0) if gang.has_run else want


def why_never(world: World, gang: GangState, want: GangRequest) -> str:
    """Why the gang would not fit even if no other ran; "" if it would."""
    return _why_not(world, want, world.objections(gang.waiting[: want.size], Counting.DAEMONS))


def why_not_now(world: World, gang: GangState, want: GangRequest) -> str:
    """Why the gang does not fit beside what runs now; "" if it does."""
    return _why_not(world, want, _objections(world, gang, want))


def _maintain(world: World, gang: GangState) -> Decision | None:
    if gang.allocation is None:
        want = request_of(gang.claim, world.policies) if gang.claim else ""
        found = adopt(world, gang, want) if isinstance(want, GangRequest) else None
        return _guarded(world, gang, f"Adopt: {gang} runs on {names(found.nodes)}", hold(found)) if found else None
    before = gang.allocation.record
    is_group = gang.claim is not None and gang.group is not None
    if (after := (reconcile_group if is_group else reconcile)(world, gang, before)) is None:
        why = "has no pod on its nodes" if is_group else "has ended" if gang.claim else "is deleted"
        return _guarded(world, gang, f"Free: {gang} {why}", free(gang.uid))
    return _guarded(world, gang, _describe_change(gang, before, after), hold(after)) if after != before else None


def _describe_change(gang: GangState, before: Allocation, after: Allocation) -> str:
    changed = set(after.seats) - set(before.seats)
    if nodes := [seat.node for seat in changed if seat.evicting]:
        return f"Evict: {gang} gives up on its pods for {names(nodes)}"
    if nodes := [seat.node for seat in changed if seat.pod]:
        return f"Replan: {gang} has replacements for {names(nodes)}"
    if changed:
        return f"Vacate: {gang} has lost its pods on {names([seat.node for seat in changed])}"
    return f"Start: {gang} is bound" if after.started and not before.started else f"Update: the record of {gang}"


def _admit(world: World) -> Iterator[tuple[GangState, Decision]]:
    queue: FairQueue[str] = FairQueue()
    counts = world.queue.record.overtaken
    entries: dict[str, tuple[GangState, GangRequest]] = {}
    for gang in world.gangs:
        want = request_of(gang.claim, world.policies) if gang.claim and not gang.allocation else ""
        if not isinstance(want, GangRequest) or world.is_unreadable(gang):
            continue
        if len(gang.waiting) >= (least := least_of(gang, want)).size and not why_never(world, gang, least):
            entries[gang.uid] = gang, want
            queue.add(gang.uid, want.layout, want.size, counts.get(gang.uid, 0))

    @cache
    def wanted(uid: str) -> frozenset[str]:
        return _wanted_nodes(world, *entries[uid])

    def competes(earlier: str, later: str) -> bool:
        return not wanted(earlier).isdisjoint(wanted(later))

    if not (turn := next(queue.serve(lambda uid, *_: _fit(world, *entries[uid]), competes), None)):
        return
    (gang, want), nodes = entries[turn[0]], turn[1]
    seats = tuple(Seat.at(node, pod.uid) for node, pod in zip(nodes, gang.waiting, strict=False))
    # A gang that is out of the queue for a moment, as while a node is not ready, keeps its count.
    others = {each.uid for each in world.gangs if each.claim and not each.allocation} - {gang.uid}
    counts = counts | dict(queue.overtaken())
    counts = {uid: times for uid, times in counts.items() if times and uid in others}
    queue_write = Put(QUEUE, encode(Queue(overtaken=counts))) if counts else Delete(Span(QUEUE))
    says = f"Admit: {gang} gets {names([node.name for node in nodes])}"
    yield gang, _guarded(world, gang, says, (*hold(new_allocation(gang, want, seats)), queue_write))


def _fit(world: World, gang: GangState, want: GangRequest) -> list[Node] | None:
    """Nodes for the whole gang, or else for its minimum, whose other pods are seated later as replacements are."""
    tree, here = world.inventory.tree(want.levels), len(gang.waiting)
    failing = failing_nodes(gang)
    for each in (each for each in dict.fromkeys((want, least_of(gang, want))) if each.size <= here):
        usable = _free(_objections(world, gang, each))
        if nodes := choose(tree, usable, each):
            return (choose(tree, [node for node in usable if node not in failing], each) if failing else None) or nodes
    return None


def _wanted_nodes(world: World, gang: GangState, want: GangRequest) -> frozenset[str]:
    """The nodes that it could use if the other gangs ended; none if it would not fit even then."""
    tree, least = world.inventory.tree(want.levels), least_of(gang, want)
    objections = world.objections(gang.waiting[: least.size], Counting.NO_GANGS)
    nodes = [node for node in _free(objections) if node in tree.home and node not in world.taken_by_jobs]
    return frozenset(nodes if choose(tree, nodes, least) else ())


def _guarded(world: World, gang: GangState, says: str, writes: Iterable[Put | Delete]) -> Decision:
    guards = (
        unchanged(keys_of(gang.uid).claim, gang.allocation.revision if gang.allocation else 0),
        unwritten_since(CLAIMS, world.revision),
        unchanged(QUEUE, world.queue.revision),
    )
    return Decision(says, Txn(guards, tuple(writes)))


def _objections(world: World, gang: GangState, want: GangRequest) -> dict[str, str]:
    pods = gang.waiting[: want.size]
    lasting, found = world.objections(pods, Counting.DAEMONS), world.objections(pods)
    return {node: lasting[node] or ("owned by others" if node in world.taken else why) for node, why in found.items()}


def _free(objections: dict[str, str]) -> list[str]:
    return [node for node, why in objections.items() if not why]


def _why_not(world: World, want: GangRequest, objections: dict[str, str]) -> str:
    tree, free = world.inventory.tree(want.levels), _free(objections)
    if choose(tree, free, want):
        return ""
    causes = Counter(
        why or "without the policy's labels" for node, why in objections.items() if why or node not in tree.home
    )
    others = ", ".join(f"{count} {why}" for why, count in sorted(causes.items(), key=lambda each: (-each[1], each))[:6])
    return shortfall(tree, free, want) + (f" ({others})" if others else "")
