"""What a placement costs. These are models, with the paper's constants: nothing here was measured."""

from dataclasses import dataclass
from itertools import pairwise

from phalanx_train.planner.gang import Layout, Placement
from phalanx_train.topology.tree import LEAF_SWITCH, NODE, NVLINK


@dataclass(frozen=True)
class Workload:
    """A job's traffic and step time. Gigabytes are for each GPU. The defaults are a 70B-parameter model's at TP 8."""

    tp_gb: float = 4.0  # activations, each step
    dp_gb: float = 17.5  # gradients, each step
    pp_gb: float = 0.5
    state_gb: float = 120.0  # what a rank must fetch when it moves
    compute_seconds: float = 1.0  # of a step, besides communication
    horizon_seconds: float = 3600.0  # for how long a repair is expected to stand


def bandwidth(level: int) -> float:
    """GB/s for each GPU, between two at this distance."""
    if level <= NVLINK:
        return 900.0
    return 50.0 if level == LEAF_SWITCH else 12.5 / 2.0 ** (level - LEAF_SWITCH - 1)


def step_seconds(workload: Workload, dp: int, dp_level: int, tp_level: int = NODE) -> float:
    """The seconds of communication in a step. Each collective runs at the bandwidth of its slowest link."""
    return workload.tp_gb / bandwidth(tp_level) + 2 * (dp - 1) / dp * workload.dp_gb / bandwidth(dp_level)


def volume_cost(placement: Placement, layout: Layout, workload: Workload, ranks: int | None = None) -> float:
    """The cost C: each ring's traffic between neighbouring ranks, weighted by 1 / bandwidth. In GPU-seconds a step."""
    nodes, total = placement.nodes, 0.0
    for dimension, groups in layout.groups(ranks or len(nodes) * layout.slots):
        size = len(groups[0])
        volume = {"tp": workload.tp_gb, "dp": 2 * (size - 1) / size * workload.dp_gb, "pp": workload.pp_gb}[dimension]
        for group in groups if size > 1 else ():
            hosts = [nodes[rank // layout.slots] for rank in group + (group[:1] if dimension != "pp" else [])]
            total += sum(volume / bandwidth(placement.tree.distance(*link)) for link in pairwise(hosts))
    return total


def is_worth_moving(workload: Workload, dp: int, kept_level: int, wider_level: int, distance: int) -> bool:
    """Whether fetching every rank's state over `distance` loses less time than running at the wider level would."""
    kept, wider = (workload.compute_seconds + step_seconds(workload, dp, level) for level in (kept_level, wider_level))
    return workload.horizon_seconds * (1 - kept / wider) > workload.state_gb / bandwidth(distance)
