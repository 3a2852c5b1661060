"""Updates the allocation of a LeaderWorkerSet's group, which serves only whole and is restarted rather than ended.

Its owner may replace one worker, or delete all its pods and make them again under the same names.
"""

from msgspec.structs import replace

from phalanx_launcher.k8s.gang.allocation import Allocation, Seat
from phalanx_launcher.k8s.gang.model import GangClaim, GangRequest, PodStage, request_of
from phalanx_launcher.k8s.gang.placement import choose, patch_group
from phalanx_launcher.k8s.gang.reconcile import unseated, unseated_bound, usable_nodes, vacate
from phalanx_launcher.k8s.gang.shunning import failing_nodes, give_up_on_stuck, note_failures
from phalanx_launcher.k8s.gang.world import Counting, GangState, World
from phalanx_train.planner import Placement
from phalanx_train.topology import Node, Tree


def reconcile_group(world: World, gang: GangState, allocation: Allocation) -> Allocation | None:
    """The allocation as it should now be; None if its nodes are to be freed."""
    assert gang.claim
    allocation = give_up_on_stuck(world, gang, vacate(gang, note_failures(world, gang, allocation)))
    want = request_of(gang.claim, world.policies)
    if isinstance(want, GangRequest) and _shape(want) == _shape(allocation.want):
        allocation = replace(allocation, want=want)
    # A group whose policy has gone is repaired as it was placed.
    reshaped = want != allocation.want if isinstance(want, GangRequest) else _is_resized(gang, allocation)

    if any(seat.pod for seat in allocation.seats):
        bound = unseated_bound(world, gang, allocation.want, allocation.seats)
        allocation = _replace_workers(world, gang, replace(allocation, seats=allocation.seats + bound))
    elif reshaped or _is_scaled_away(world, gang.claim, allocation):
        return None
    elif len(gang.waiting) >= allocation.want.size:
        allocation = _place_again(world, gang, allocation)
    return _wait_or_give_up(world, gang, replace(allocation, nodes=tuple(seat.node for seat in allocation.seats)))


def _shape(want: GangRequest) -> tuple[object, ...]:
    return want.size, want.layout, want.levels, want.depth


def _is_resized(gang: GangState, allocation: Allocation) -> bool:
    return any(pod.role and pod.role.size != allocation.want.size for pod in gang.waiting)


def _is_scaled_away(world: World, claim: GangClaim, allocation: Allocation) -> bool:
    owner = world.set_of(claim)
    return owner is not None and allocation.group not in range(owner.replicas)


def _replace_workers(world: World, gang: GangState, allocation: Allocation) -> Allocation:
    """Seat new workers, if that makes the group whole. A new leader waits: its old workers are about to go."""
    want, waiting = allocation.want, unseated(gang, allocation)
    vacant = [seat.node for seat in allocation.seats if not seat.pod]
    if not waiting or any(pod.role and pod.role.index == 0 for pod in waiting):
        return allocation
    if allocation.staying + len(waiting) < want.size or any(seat.evicting for seat in allocation.seats):
        return allocation
    tree, usable = world.inventory.tree(want.levels), usable_nodes(world, allocation, waiting)
    places = [seat.place for seat in allocation.seats]
    for free in dict.fromkeys((usable - failing_nodes(gang), usable)):
        if nodes := patch_group(tree, free, want, places, set(vacant) - free):
            staying, pods = {seat.node: seat for seat in allocation.seats if seat.pod}, iter(waiting)
            seats = [staying.get(node.name) or Seat.at(node, next(pods).uid) for node in nodes]
            return replace(allocation, seats=tuple(seats))
    return allocation


def _place_again(world: World, gang: GangState, allocation: Allocation) -> Allocation:
    """Seat a group all of whose pods are new."""
    tree, usable = world.inventory.tree(allocation.want.levels), usable_nodes(world, allocation, gang.waiting)
    for free in dict.fromkeys((usable - failing_nodes(gang), usable)):
        if nodes := _whole(tree, free, allocation):
            seats = (Seat.at(node, pod.uid) for node, pod in zip(nodes, gang.waiting, strict=False))
            return replace(allocation, seats=tuple(seats), started=False)
    return allocation


def _whole(tree: Tree, free: frozenset[str], allocation: Allocation) -> list[Node] | None:
    """As many of its own nodes as can be, which have its image and weights, unless others are closer together."""
    want, free = allocation.want, free.intersection(tree.nodes)
    places = [tree.nodes.get(seat.node, seat.place) for seat in allocation.seats]
    patched = patch_group(tree, free, want, places, set(allocation.nodes) - free)
    fresh, unreserved = choose(tree, free, want), replace(want, reserves=())
    if not patched or not choose(tree, (node.name for node in patched), unreserved):  # a Node's labels may change
        return fresh or choose(tree, free, unreserved)
    return fresh if fresh and _level(tree, fresh) < _level(tree, patched) else patched


def _level(tree: Tree, nodes: list[Node]) -> int:
    return Placement(tree, tuple(node.name for node in nodes)).level


def _wait_or_give_up(world: World, gang: GangState, allocation: Allocation) -> Allocation | None:
    """Keep the nodes of a group that is not whole for one bind timeout. Then free them, or evict what is left of it."""
    if allocation.staying >= allocation.want.size:
        bound = {pod.uid for pod in gang.at(PodStage.BOUND)}
        started = allocation.started or all(seat.pod in bound for seat in allocation.seats)
        return replace(allocation, started=started, short_since=None)
    if any(seat.evicting for seat in allocation.seats) or _is_stopping(world, gang):
        return replace(allocation, short_since=None)
    if allocation.short_since is None:
        return replace(allocation, short_since=world.now)
    if world.now < allocation.short_since + allocation.want.bind_timeout:
        return allocation
    if not allocation.staying:
        return None
    if allocation.started and not _could_move(world, gang, allocation):
        return allocation
    seats = (replace(seat, evicting=bool(seat.pod)) for seat in allocation.seats)
    return replace(allocation, seats=tuple(seats), short_since=None)


def _is_stopping(world: World, gang: GangState) -> bool:
    """Whether a deleted pod is still in its grace period. One on a dead node may never go, and is not waited for."""
    nodes = world.inventory.nodes
    deleted = {pod.uid for pod in gang.at(PodStage.OVER) if pod.node in nodes and nodes[pod.node].ready}
    return bool(deleted) and any(load.pod in deleted for load in world.loads)


def _could_move(world: World, gang: GangState, allocation: Allocation) -> bool:
    """Whether the pods that it lacks have come, and all would have a place if the rest were evicted."""
    want, waiting = allocation.want, unseated(gang, allocation)
    if allocation.staying + len(waiting) < want.size:
        return False
    once_evicted = world.objections(waiting, Counting.NO_GANGS)
    own = {seat.node for seat in allocation.seats if seat.pod and once_evicted.get(seat.node) == ""}
    return bool(_whole(world.inventory.tree(want.levels), usable_nodes(world, allocation, waiting) | own, allocation))
