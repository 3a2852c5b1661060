"""The ways of repairing a gang that are compared, and how a repair is scored."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from enum import StrEnum
from random import Random

import numpy as np

from phalanx_train.planner import Cluster, Layout, Placement, Workload, replan
from phalanx_train.planner.costs import step_seconds
from phalanx_train.topology.tree import NODE

_WORKLOAD = Workload()


class RepairPolicy(StrEnum):
    """A way to choose the nodes that replace lost ones."""

    PHALANX = "phalanx"  # the production planner, which may move a whole gang to keep its level
    PAPER = "paper"  # the same with spare repairs alone
    BLIND = "blind"  # any free node

    def repair(
        self, cluster: Cluster, gang: Placement, layout: Layout, lost: Collection[str], rng: Random
    ) -> Placement | None:
        """The gang at its full size again, or None if it must wait. The cluster is left as it was."""
        if self is not RepairPolicy.BLIND:
            workload = _WORKLOAD if self is RepairPolicy.PHALANX else None
            repair = replan(cluster, gang, layout, lost, len(gang.nodes), workload=workload)
            return repair.placement if repair else None
        if len(cluster.free) < len(lost):
            return None
        spares = iter(rng.sample(sorted(cluster.free), len(lost)))
        return Placement(gang.tree, tuple(next(spares) if node in lost else node for node in gang.nodes))


@dataclass(frozen=True)
class RepairOutcome:
    """What one repair cost."""

    level_kept: bool
    inflation: float  # of a step's communication time
    ranks_moved: int


@dataclass(frozen=True)
class Score:
    """Statistics over the repairs that a policy made. They are None if it made none."""

    repairs: int
    level_kept: float | None = None
    median_inflation: float | None = None
    p95_inflation: float | None = None
    mean_ranks_moved: float | None = None
    most_ranks_moved: int | None = None


def inflation(gang: Placement, level: int, tp_level: int = NODE) -> float:
    """A step's communication time if the gang were at these levels, over what it is."""
    dp = len(gang.nodes)
    return step_seconds(_WORKLOAD, dp, level, tp_level) / step_seconds(_WORKLOAD, dp, gang.level)


def judge(reference: Placement, before: Placement, after: Placement, layout: Layout) -> RepairOutcome:
    """The cost of the repair from `before` to `after`, with its level and inflation relative to `reference`.

    A rank has moved if its node is another, even one that the gang already had.
    """
    moved = sum(map(str.__ne__, before.nodes, after.nodes)) * layout.slots
    return RepairOutcome(after.level <= reference.level, inflation(reference, after.level), moved)


def scatter(free: Sequence[str], gang: Placement, layout: Layout, lost: str, rng: Random) -> RepairOutcome | None:
    """The paper's baseline: any free GPUs, so that the lost node's TP group is split over the fabric."""
    if not free:
        return None
    hosts = {free[gpu // layout.slots] for gpu in rng.sample(range(len(free) * layout.slots), layout.slots)}
    group = Placement(gang.tree, tuple(hosts))
    after = Placement(gang.tree, (*(node for node in gang.nodes if node != lost), *hosts))
    return RepairOutcome(after.level <= gang.level, inflation(gang, after.level, group.level), layout.slots)


def score(outcomes: Sequence[RepairOutcome]) -> Score:
    """The statistics of these repairs."""
    if not outcomes:
        return Score(repairs=0)
    median, p95 = np.quantile([each.inflation for each in outcomes], [0.5, 0.95], method="inverted_cdf")
    moved = [each.ranks_moved for each in outcomes]
    kept = sum(each.level_kept for each in outcomes)
    return Score(len(moved), kept / len(moved), float(median), float(p95), sum(moved) / len(moved), max(moved))
