"""How long the planner takes on this machine. These alone are measured, and differ from run to run."""

import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from phalanx_train.planner import Cluster, Remedy, place, replan
from phalanx_train.sim.experiments import InjectedFailure
from phalanx_train.sim.fleet import Fleet


@dataclass(frozen=True)
class Latency:
    """The distribution of the time of one kind of call, in microseconds."""

    calls: int
    median_us: float
    p99_us: float
    worst_us: float

    @classmethod
    def of(cls, seconds: Sequence[float]) -> "Latency":
        """The latency of calls that took these many seconds."""
        return cls(len(seconds), *(1e6 * np.quantile(seconds, [0.5, 0.99, 1])).tolist())


def time_place(fleet: Fleet) -> list[float]:
    """The seconds of each call of `place`, as the fleet's gangs fill an empty cluster."""
    tree, seconds = fleet.cluster.tree, []
    cluster = Cluster(tree, tree.nodes, fleet.cluster.spares)
    for gang in fleet.gangs:
        began = time.perf_counter()
        placement = place(cluster, fleet.layout, len(gang.nodes), len(gang.nodes))
        seconds.append(time.perf_counter() - began)
        cluster.take(placement.nodes if placement else ())
    return seconds


def time_replan(
    fleet: Fleet, failures: Iterable[InjectedFailure], span_known: bool = True
) -> dict[Remedy, list[float]]:
    """By remedy: the seconds of each call of `replan`, with the tree and the free counts already built."""
    seconds = defaultdict(list)
    for placed, node in failures:
        gang = replace(placed)  # a copy has no cached span
        if span_known:
            _ = gang.span
        began = time.perf_counter()
        repair = replan(fleet.cluster, gang, fleet.layout, [node], len(gang.nodes))
        ended = time.perf_counter()
        if repair:
            seconds[repair.remedy].append(ended - began)
    return {remedy: seconds[remedy] for remedy in Remedy if remedy in seconds}
