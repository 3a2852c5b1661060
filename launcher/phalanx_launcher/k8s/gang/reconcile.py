"""Updates an admitted gang's allocation: for pods that are gone, replacements, pods that are stuck, and its end."""

from msgspec.structs import replace

from phalanx_launcher.k8s.gang.allocation import Allocation, Seat
from phalanx_launcher.k8s.gang.model import GangRequest, Pod, PodStage, request_of
from phalanx_launcher.k8s.gang.placement import replace_nodes
from phalanx_launcher.k8s.gang.shunning import failing_nodes, give_up_on_stuck
from phalanx_launcher.k8s.gang.world import GangState, World
from phalanx_train.topology import Node

_LIVE = PodStage.WAITING, PodStage.PINNED, PodStage.BOUND


def reconcile(world: World, gang: GangState, allocation: Allocation) -> Allocation | None:
    """The allocation as it should now be; None if its nodes are to be freed."""
    allocation = give_up_on_stuck(world, gang, _keep_busy_spares(world, gang, vacate(gang, allocation)))
    seated = {seat.pod for seat in allocation.seats if seat.pod}
    if gang.claim is None:
        # An admission is always finished, since a paused replica may yet send its pins.
        return allocation if any(pod.uid in seated for pod in gang.at(PodStage.WAITING)) else None
    if not seated:
        return None
    if isinstance(want := request_of(gang.claim, world.policies), GangRequest):
        allocation = replace(allocation, want=want if want.levels == allocation.want.levels else allocation.want)
    if allocation.staying:
        # These were not yet bound when it was adopted.
        bound = unseated_bound(world, gang, allocation.want, allocation.seats)
        allocation = _refill(world, gang, replace(allocation, seats=allocation.seats + bound))
    return with_nodes(gang, _start_or_withdraw(world, gang, allocation))


def with_nodes(gang: GangState, allocation: Allocation) -> Allocation:
    """The allocation as the owner of its seats' nodes, and of those that its spares have yet to leave."""
    return replace(allocation, nodes=(*(seat.node for seat in allocation.seats), *_moving(gang, allocation).values()))


def _moving(gang: GangState, allocation: Allocation) -> dict[Seat, str]:
    """By each seat that has moved ahead of its pod, that pod's node."""
    nodes = {pod.uid: pod.node for pod in gang.at(PodStage.BOUND)}
    evicting = (seat for seat in allocation.seats if seat.evicting)
    return {seat: node for seat in evicting if (node := nodes.get(seat.pod, seat.node)) != seat.node}


def _keep_busy_spares(world: World, gang: GangState, allocation: Allocation) -> Allocation:
    """A disruption budget can hold up a spare's eviction for minutes. Call it off if the job may now need that pod."""
    if not (moving := _moving(gang, allocation)):
        return allocation
    job, places = world.wide.get(gang.uid), world.inventory.tree(allocation.want.levels).nodes
    busy = (seat for seat, node in moving.items() if node in places and not (job and seat.pod in job.idle))
    back = {seat.node: Seat.at(places[moving[seat]], seat.pod) for seat in busy}
    tried = tuple((node, until) for node, until in allocation.tried if node not in back)
    return replace(allocation, seats=tuple(back.get(seat.node, seat) for seat in allocation.seats), tried=tried)


def adopt(world: World, gang: GangState, want: GangRequest) -> Allocation | None:
    """A record for pods that are bound and have none, as when their claim was made again or the store was lost."""
    seats = unseated_bound(world, gang, want, ())
    return new_allocation(gang, want, seats, started=True) if seats else None


def new_allocation(gang: GangState, want: GangRequest, seats: tuple[Seat, ...], started: bool = False) -> Allocation:
    """An allocation of these seats to the gang."""
    nodes = tuple(seat.node for seat in seats)
    return Allocation(
        nodes=nodes,
        uid=gang.uid,
        namespace=gang.namespace,
        name=gang.name,
        want=want,
        seats=seats,
        started=started,
        group=gang.group,
    )


def unseated_bound(world: World, gang: GangState, want: GangRequest, seats: tuple[Seat, ...]) -> tuple[Seat, ...]:
    """Seats for bound pods on nodes that nobody owns. A pin does not count, since anyone can annotate a pod."""
    tree = world.inventory.tree(want.levels)
    pods = {pod.node: pod for pod in gang.at(PodStage.BOUND) if pod.node not in world.taken}
    found = tuple(Seat.at(tree.nodes[node], pod.uid) for node, pod in pods.items() if node in tree.nodes)
    return found[: max(0, want.size - len(seats))]


def vacate(gang: GangState, allocation: Allocation) -> Allocation:
    """Empty the seats of pods that are gone. The node stays the gang's, for the replacement."""
    live = {pod.uid for pod in gang.pods if pod.stage in _LIVE}
    seats = (seat if seat.pod in live else replace(seat, pod="", evicting=False) for seat in allocation.seats)
    return replace(allocation, seats=tuple(seats))


def _refill(world: World, gang: GangState, allocation: Allocation) -> Allocation:
    """Seat the replacements, on nodes where its pods keep failing only as a last resort."""
    want, seats = allocation.want, {seat.node: seat for seat in allocation.seats}
    for surplus in [node for node in reversed(seats) if not seats[node].pod][: max(0, len(seats) - want.size)]:
        del seats[surplus]
    refilled = replace(allocation, seats=tuple(seats.values()))
    waiting = unseated(gang, refilled)
    if not waiting or (len(seats) >= want.size and all(seat.pod for seat in seats.values())):
        return refilled

    usable = usable_nodes(world, allocation, waiting)
    for nodes in dict.fromkeys((usable - failing_nodes(gang), usable)):
        refilled = _seat(world, refilled, unseated(gang, refilled), nodes)
    return refilled if refilled.staying >= want.least else allocation  # more nodes would only be held idle


def unseated(gang: GangState, allocation: Allocation) -> list[Pod]:
    """The gang's waiting pods that have no seat."""
    seated = {seat.pod for seat in allocation.seats}
    return [pod for pod in gang.waiting if pod.uid not in seated]


def usable_nodes(world: World, allocation: Allocation, pods: list[Pod]) -> frozenset[str]:
    """The nodes, its own or nobody's, that can take any one of these pods and are not shunned."""
    barred = world.taken.difference(allocation.nodes).union(node for node, _ in allocation.shunned)
    return frozenset(node for node, why in world.objections(pods).items() if not why) - barred


def _seat(world: World, allocation: Allocation, waiting: list[Pod], usable: frozenset[str]) -> Allocation:
    """Seat as many as can be: on a vacated node that is usable, or else where Replan says."""
    want, seats = allocation.want, {seat.node: seat for seat in allocation.seats}
    vacant, missing = [node for node in seats if not seats[node].pod], max(0, want.size - len(seats))
    replacements = {node: seats[node].place for node in [node for node in vacant if node in usable][: len(waiting)]}
    lost = [node for node in vacant if node not in usable][: len(waiting) - len(replacements)]
    added: list[Node] = []
    if (more := min(missing, len(waiting) - len(replacements) - len(lost))) or lost:
        tree, places = world.inventory.tree(want.levels), [seat.place for seat in seats.values()]
        found, added = replace_nodes(tree, usable.difference(seats), want, places, lost, more)
        replacements |= found
    pods = (pod.uid for pod in waiting)
    kept = [Seat.at(replacements[node], next(pods)) if node in replacements else seat for node, seat in seats.items()]
    return replace(allocation, seats=(*kept, *(Seat.at(node, next(pods)) for node in added)))


def _start_or_withdraw(world: World, gang: GangState, allocation: Allocation) -> Allocation:
    """Mark the gang as started, or evict it if it cannot start. A started one holds checkpoints, and stays."""
    want, bound = allocation.want, {pod.uid for pod in gang.pods if pod.stage is PodStage.BOUND}
    if allocation.started or sum(seat.pod in bound and not seat.evicting for seat in allocation.seats) >= want.least:
        return replace(allocation, started=True, short_since=None)
    if allocation.staying >= want.least:
        return replace(allocation, short_since=None)
    if allocation.short_since is None:
        return replace(allocation, short_since=world.now)
    if world.now < allocation.short_since + want.bind_timeout:
        return allocation
    return replace(allocation, seats=tuple(replace(seat, evicting=bool(seat.pod)) for seat in allocation.seats))
