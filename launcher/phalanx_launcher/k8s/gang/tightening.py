"""Brings a widened job's idle spares to nearer Nodes that have come free, so that the job can move onto them."""

from msgspec.structs import replace

from phalanx_launcher.k8s.gang.allocation import Allocation, Seat
from phalanx_launcher.k8s.gang.model import PodStage
from phalanx_launcher.k8s.gang.placement import tighter_nodes
from phalanx_launcher.k8s.gang.reconcile import usable_nodes, with_nodes
from phalanx_launcher.k8s.gang.shunning import FAILURE_MEMORY, failing_nodes
from phalanx_launcher.k8s.gang.world import GangState, World


def move_spares(world: World, gang: GangState, allocation: Allocation) -> Allocation | None:
    """The allocation with spares' seats moved, and their pods to be evicted; None unless that lets the job tighten.

    A seat keeps its pod until that has gone, and the replacement then takes it as it would any other.
    """
    job, want, seats = world.wide.get(gang.uid), allocation.want, {seat.pod: seat for seat in allocation.seats}
    if not job or allocation.staying < want.size or seats.keys() != {*job.members, *job.spares}:
        return None
    tree, members = world.inventory.tree(want.levels), [seats[pod].place for pod in job.members]
    nodes = {name: node for name, node in world.inventory.nodes.items() if node.ready and not node.cordoned}
    spares = [seats[pod].node for pod in job.spares if seats[pod].node in nodes and pod not in job.barred]
    if tighter_nodes(tree, spares, want, members):
        return None  # the job moves by itself
    pods = [pod for pod in gang.at(PodStage.BOUND) if pod.uid in job.idle]
    tried = {node: until for node, until in allocation.tried if until > world.now}
    usable = usable_nodes(world, allocation, pods).difference(allocation.nodes, failing_nodes(gang), tried)
    steady = [node for node in usable if world.now >= nodes[node].ready_since + want.bind_timeout]
    wanted = {node.name: node for node in tighter_nodes(tree, [*spares, *steady], want, members)}
    lacking = [node for name, node in wanted.items() if name not in spares]
    movable = [pod.uid for pod in pods if seats[pod.uid].node not in wanted]
    if not lacking or len(movable) < len(lacking):
        return None
    seats |= {pod: replace(Seat.at(node, pod), evicting=True) for pod, node in zip(movable, lacking, strict=False)}
    tried |= {node.name: world.now + FAILURE_MEMORY for node in lacking}
    return with_nodes(gang, replace(allocation, seats=tuple(seats.values()), tried=tuple(tried.items())))
