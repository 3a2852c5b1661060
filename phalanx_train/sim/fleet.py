"""A cluster to experiment on, filled with gangs by the production queue and planner."""

from dataclasses import dataclass
from random import Random

from phalanx_train.errors import UsageError
from phalanx_train.planner import Cluster, FairQueue, Layout, Placement
from phalanx_train.sim import Track, untracked
from phalanx_train.topology import Domain, Node, Tree
from phalanx_train.topology.tree import LEAF_SWITCH

RAIL_GROUP, POD = 32, 256  # nodes
GANG_NODES = tuple(4 << doubling for doubling in range(9))
"""The paper gives no job mix, only 260 gangs of 32 to 8,192 GPUs. Weights of 1 / sqrt(size) give about 230."""


@dataclass(frozen=True)
class Fleet:
    """A cluster, and the gangs that run on it."""

    cluster: Cluster
    layout: Layout
    gangs: list[Placement]

    @property
    def fill(self) -> float:
        """The share of the nodes that run gangs."""
        return sum(len(gang.nodes) for gang in self.gangs) / len(self.cluster.tree.nodes)


def reference_tree(nodes: int, gpus_per_node: int = 8) -> Tree:
    """The paper's fabric, cut off after this many nodes."""
    return Tree(
        Node(f"node{index}", gpus_per_node, path=(f"pod{index // POD}", f"rail{index % POD // RAIL_GROUP}"))
        for index in range(nodes)
    )


def node_wide_tp(tree: Tree) -> Layout:
    """The paper's layout, for a tree of equal nodes: one TP group on each."""
    slots = next(iter(tree.nodes.values())).slots
    return Layout(slots, tp=slots)


def populate(
    tree: Tree, fill: float, spares_per_pod: int, seed: int, churn: int = 0, track: Track = untracked
) -> Fleet:
    """Admit gangs up to a share of the nodes. Then, `churn` times, end one at random and admit those next in line."""
    rng, layout = Random(f"gangs {seed}"), node_wide_tp(tree)
    cluster = Cluster(tree, tree.nodes, spares=dict.fromkeys(_pods(tree.root), spares_per_pod))
    room = budget = min(round(fill * len(tree.nodes)), cluster.capacities(layout.block)[tree.root])
    if budget < GANG_NODES[0]:
        raise UsageError(
            f"the smallest gang has {GANG_NODES[0]} nodes, and the fill and the spares leave {budget} "
            f"of {len(tree.nodes)} for gangs"
        )
    queue: FairQueue[None] = FairQueue()
    gangs: list[Placement] = []

    def admit(size: int) -> None:
        nonlocal room
        queue.add(None, layout, size)
        gangs.extend(gang for _, gang in queue.admit(cluster))
        room -= size

    def top_up() -> None:
        while room >= GANG_NODES[0]:
            admit(_draw_size(room, rng))

    top_up()
    # The next gang waits for its room. Drawing only sizes that fit would grind the mix down to the smallest.
    waiting = _draw_size(budget, rng)
    for _ in track(range(churn), "Churn"):
        ended = gangs.pop(rng.randrange(len(gangs)))
        cluster.release(ended.nodes)
        room += len(ended.nodes)
        while waiting <= room:
            admit(waiting)
            waiting = _draw_size(budget, rng)
    top_up()
    return Fleet(cluster, layout, gangs)


def _pods(domain: Domain) -> list[Domain]:
    """The switches just above the leaf switches, or the widest domains where the tree is not that deep."""
    if domain.level <= LEAF_SWITCH + 1:
        return [domain]
    return [pod for child in domain.children for pod in _pods(child)]


def _draw_size(most: int, rng: Random) -> int:
    sizes = [size for size in GANG_NODES if size <= most]
    return rng.choices(sizes, [size**-0.5 for size in sizes])[0]
