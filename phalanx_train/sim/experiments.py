"""The experiments of the paper's sections 8.3 and 8.4. Every repair starts from the same, unchanged cluster."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from random import Random
from typing import NamedTuple

from phalanx_train.planner import Cluster, Placement
from phalanx_train.sim import Track, untracked
from phalanx_train.sim.fleet import Fleet
from phalanx_train.sim.policies import RepairOutcome, RepairPolicy, Score, judge, scatter, score


class InjectedFailure(NamedTuple):
    """A node that fails, and its gang."""

    gang: Placement
    node: str


@dataclass(frozen=True)
class Occupancy:
    """How full the cluster is once its gangs are placed, and what is left free."""

    gpus: int
    gangs: int
    fill: float
    spare_share: float
    pods: int
    pods_with_their_spares: int
    largest_free_domain_gpus: int


@dataclass(frozen=True)
class Experiments:
    """Each policy's score in both experiments."""

    cluster: Occupancy
    by_node: bool
    all_gangs: dict[str, Score]  # section 8.3
    gangs_of_64_ranks_up: dict[str, Score]  # section 8.4


def run_experiments(
    fleet: Fleet, failures: int, seed: int, by_node: bool = False, track: Track = untracked
) -> Experiments:
    """Run both experiments. Section 8.4 has a fifth of the failures of 8.3, as in the paper."""
    large = [gang for gang in fleet.gangs if len(gang.nodes) * fleet.layout.slots >= 64]
    return Experiments(
        occupancy(fleet),
        by_node,
        compare(fleet, track(draw(fleet.gangs, failures, seed, by_node), "All gangs"), seed),
        compare(fleet, track(draw(large, max(failures // 5, 1), seed, by_node), "Gangs of 64 ranks up"), seed),
    )


def draw(gangs: Sequence[Placement], count: int, seed: int, by_node: bool) -> list[InjectedFailure]:
    """Draw `count` failures. Every gang is equally likely, as in the paper; or with `by_node`, every node."""
    rng = Random(f"failures {seed}")
    victims = rng.choices(gangs, [len(gang.nodes) if by_node else 1 for gang in gangs], k=count) if gangs else []
    return [InjectedFailure(gang, rng.choice(gang.nodes)) for gang in victims]


def compare(fleet: Fleet, failures: Iterable[InjectedFailure], seed: int) -> dict[str, Score]:
    """Score each policy, and the paper's `scatter` baseline, on the same failures."""
    rng, free = Random(f"blind {seed}"), sorted(fleet.cluster.free)
    outcomes: dict[str, list[RepairOutcome]] = {name: [] for name in (*map(str, RepairPolicy), "scatter")}
    for gang, node in failures:
        for policy in RepairPolicy:
            if after := policy.repair(fleet.cluster, gang, fleet.layout, [node], rng):
                outcomes[policy].append(judge(gang, gang, after, fleet.layout))
        if scattered := scatter(free, gang, fleet.layout, node, rng):
            outcomes["scatter"].append(scattered)
    return {name: score(each) for name, each in outcomes.items()}


def occupancy(fleet: Fleet) -> Occupancy:
    """Measure how full a fleet's cluster is."""
    cluster, tree = fleet.cluster, fleet.cluster.tree
    sizes = Cluster(tree, tree.nodes).counts
    whole = max((size for domain, size in sizes.items() if cluster.counts[domain] == size), default=0)
    return Occupancy(
        gpus=len(tree.nodes) * fleet.layout.slots,
        gangs=len(fleet.gangs),
        fill=fleet.fill,
        spare_share=sum(min(spares, sizes[pod]) for pod, spares in cluster.spares.items()) / len(tree.nodes),
        pods=len(cluster.spares),
        pods_with_their_spares=sum(cluster.counts[pod] >= spares for pod, spares in cluster.spares.items()),
        largest_free_domain_gpus=whole * fleet.layout.slots,
    )
