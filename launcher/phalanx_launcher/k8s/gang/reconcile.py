"""What becomes of an admitted gang: vacated seats, replacements, pods that cannot be bound, and its end."""

import math

from msgspec.structs import replace

from phalanx_launcher.k8s.gang.allocation import Seat, Tenure
from phalanx_launcher.k8s.gang.model import Stage, Want
from phalanx_launcher.k8s.gang.requests import want_of
from phalanx_launcher.k8s.gang.seating import replace_nodes
from phalanx_launcher.k8s.gang.world import Gang, World
from phalanx_train.topology import Node

_LIVE = Stage.WAITING, Stage.PINNED, Stage.BOUND
SHUNNED_FOR = 5  # bind timeouts
START_TIMEOUT = 10  # likewise


def tend(world: World, gang: Gang, tenure: Tenure) -> Tenure | None:
    """The record as it should be; None if its nodes are to be freed."""
    tenure = _give_up_on_stuck(world, gang, _vacate(gang, tenure))
    seated = {seat.pod for seat in tenure.seats if seat.pod}
    if gang.claim is None:
        # An admission is always finished, since a paused replica may yet send its pins.
        return tenure if any(pod.uid in seated for pod in gang.at(Stage.WAITING)) else None
    if not seated:
        return None
    if isinstance(want := want_of(gang.claim, world.policies), Want):
        tenure = replace(tenure, want=want if want.levels == tenure.want.levels else tenure.want)
    if _staying(tenure):
        strays = _strays(world, gang, tenure.want, tenure.seats)  # they were not yet bound when it was adopted
        tenure = _refill(world, gang, replace(tenure, seats=tenure.seats + strays))
    return _listed(_start_or_withdraw(world, gang, tenure))


def adopt(world: World, gang: Gang, want: Want) -> Tenure | None:
    """A record for pods that are bound and have none, as when their claim was made again or the store was lost."""
    return new_tenure(gang, want, seats, started=True) if (seats := _strays(world, gang, want, ())) else None


def new_tenure(gang: Gang, want: Want, seats: tuple[Seat, ...], started: bool = False) -> Tenure:
    nodes = tuple(seat.node for seat in seats)
    return Tenure(
        nodes=nodes, uid=gang.uid, namespace=gang.namespace, name=gang.name, want=want, seats=seats, started=started
    )


def _strays(world: World, gang: Gang, want: Want, seats: tuple[Seat, ...]) -> tuple[Seat, ...]:
    """Seats for bound pods on nodes that nobody owns. That a pod is pinned is only its own word."""
    tree = world.fleet.tree(want.levels)
    pods = {pod.node: pod for pod in gang.at(Stage.BOUND) if pod.node not in world.taken}
    found = tuple(Seat.at(tree.nodes[node], pod.uid) for node, pod in pods.items() if node in tree.nodes)
    return found[: max(0, want.size - len(seats))]


def _listed(tenure: Tenure) -> Tenure:
    return replace(tenure, nodes=tuple(seat.node for seat in tenure.seats))


def _staying(tenure: Tenure) -> int:
    return sum(bool(seat.pod) and not seat.evicting for seat in tenure.seats)


def _vacate(gang: Gang, tenure: Tenure) -> Tenure:
    """The node stays the gang's, so that no waiting gang takes it before the replacement comes."""
    live = {pod.uid for pod in gang.pods if pod.stage in _LIVE}
    seats = (seat if seat.pod in live else replace(seat, pod="", evicting=False) for seat in tenure.seats)
    return replace(tenure, seats=tuple(seats))


def _give_up_on_stuck(world: World, gang: Gang, tenure: Tenure) -> Tenure:
    """A pin cannot be changed, so the pod must go, and its replacement gets another node."""
    timeout = tenure.want.bind_timeout
    limits = {pod.uid: timeout for pod in gang.pods if pod.stage is Stage.WAITING or pod.unschedulable}
    limits |= {pod.uid: START_TIMEOUT * timeout for pod in gang.pods if pod.stalled}
    overdue = {uid for uid, limit in limits.items() if world.now >= world.stuck_since.get(uid, math.inf) + limit}
    stuck = {seat.node for seat in tenure.seats if seat.pod in overdue and not seat.evicting}
    shunned = {node: until for node, until in tenure.shunned if until > world.now}
    shunned |= dict.fromkeys(sorted(stuck), world.now + SHUNNED_FOR * timeout)
    seats = (replace(seat, evicting=True) if seat.node in stuck else seat for seat in tenure.seats)
    return replace(tenure, seats=tuple(seats), shunned=tuple(shunned.items()))


def _refill(world: World, gang: Gang, tenure: Tenure) -> Tenure:
    """Seat the replacements: on a vacated node that can still take one, or else where Replan says."""
    want, seats = tenure.want, {seat.node: seat for seat in tenure.seats}
    for surplus in [node for node in reversed(seats) if not seats[node].pod][: max(0, len(seats) - want.size)]:
        del seats[surplus]
    seated = {seat.pod for seat in seats.values()}
    waiting = [pod for pod in gang.at(Stage.WAITING) if pod.uid not in seated]
    vacant, missing = [node for node in seats if not seats[node].pod], max(0, want.size - len(seats))
    if not waiting or not (vacant or missing):
        return replace(tenure, seats=tuple(seats.values()))

    fitting = {node for node, why in world.objections(waiting).items() if not why} - dict(tenure.shunned).keys()
    heirs = {node: seats[node].place for node in [node for node in vacant if node in fitting][: len(waiting)]}
    lost = [node for node in vacant if node not in fitting][: len(waiting) - len(heirs)]
    added: list[Node] = []
    if (more := min(missing, len(waiting) - len(heirs) - len(lost))) or lost:
        tree, places = world.fleet.tree(want.levels), [seat.place for seat in seats.values()]
        found, added = replace_nodes(tree, fitting - world.taken, want, places, lost, more)
        heirs |= found
    if _staying(tenure) + len(heirs) + len(added) < want.least:  # more nodes would only be held idle
        return tenure
    pods = (pod.uid for pod in waiting)
    kept = [Seat.at(heirs[node], next(pods)) if node in heirs else seat for node, seat in seats.items()]
    return replace(tenure, seats=(*kept, *(Seat.at(node, next(pods)) for node in added)))


def _start_or_withdraw(world: World, gang: Gang, tenure: Tenure) -> Tenure:
    """A gang that cannot start gives all of its nodes back. One that has started holds checkpoints, and is left be."""
    want, bound = tenure.want, {pod.uid for pod in gang.pods if pod.stage is Stage.BOUND}
    if tenure.started or sum(seat.pod in bound and not seat.evicting for seat in tenure.seats) >= want.least:
        return replace(tenure, started=True, short_since=None)
    if _staying(tenure) >= want.least:
        return replace(tenure, short_since=None)
    if tenure.short_since is None:
        return replace(tenure, short_since=world.now)
    if world.now < tenure.short_since + want.bind_timeout:
        return tenure
    return replace(tenure, seats=tuple(replace(seat, evicting=bool(seat.pod)) for seat in tenure.seats))
