"""The pods that a gang gives up on, and the nodes that it avoids."""

import math
from collections import Counter

from msgspec.structs import replace

from phalanx_launcher.k8s.gang.allocation import Allocation
from phalanx_launcher.k8s.gang.model import PodStage
from phalanx_launcher.k8s.gang.world import GangState, World

SHUNNED_FOR = 5  # bind timeouts
START_TIMEOUT = 10  # likewise
FAILURES_TO_SHUN = 2  # one failure is as likely to be the job's, or a peer's
FAILURE_MEMORY = 86400  # seconds


def give_up_on_stuck(world: World, gang: GangState, allocation: Allocation) -> Allocation:
    """Evict the pods that have been stuck too long, since a pin cannot be changed, and avoid their nodes."""
    want = allocation.want
    limits = {pod.uid: want.bind_timeout for pod in gang.pods if pod.stage is PodStage.WAITING or pod.unschedulable}
    limits |= {pod.uid: START_TIMEOUT * want.bind_timeout for pod in gang.pods if pod.stalled}
    overdue = {uid for uid, limit in limits.items() if world.now >= world.stuck_since.get(uid, math.inf) + limit}
    creating = (pod.uid for pod in gang.pods if pod.creating)
    overdue |= {uid for uid in creating if world.now >= world.creating_since.get(uid, math.inf) + want.create_timeout}
    stuck = {seat.node for seat in allocation.seats if seat.pod in overdue and not seat.evicting}
    shunned = {node: until for node, until in allocation.shunned if until > world.now}
    shunned |= dict.fromkeys(sorted(stuck), world.now + SHUNNED_FOR * want.bind_timeout)
    seats = (replace(seat, evicting=True) if seat.node in stuck else seat for seat in allocation.seats)
    return replace(allocation, seats=tuple(seats), shunned=tuple(shunned.items()))


def note_failures(world: World, gang: GangState, allocation: Allocation) -> Allocation:
    """Record the pods that have failed, for a gang whose owner deletes them."""
    failures = [(node, uid, until) for node, uid, until in allocation.failures if until > world.now]
    for pod in gang.pods:
        if pod.failed and pod.node:
            known = [uid for node, uid, _ in failures if node == pod.node]
            if pod.uid not in known and len(known) < FAILURES_TO_SHUN:
                failures.append((pod.node, pod.uid, world.now + FAILURE_MEMORY))
    return replace(allocation, failures=tuple(failures))


def failing_nodes(gang: GangState) -> set[str]:
    """The nodes on which the gang's pods keep failing. It uses them only if it has nowhere else to go.

    A Job keeps its failed pods, so those need no record, and outlast one.
    """
    noted = {(node, uid) for node, uid, _ in gang.allocation.record.failures} if gang.allocation else set()
    counts = Counter(node for node, _ in noted | {(pod.node, pod.uid) for pod in gang.pods if pod.failed})
    return {node for node, count in counts.items() if count >= FAILURES_TO_SHUN}
