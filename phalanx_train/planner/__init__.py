"""HDF-B: which nodes a gang runs on, and where its checkpoints are copied. Pure."""

from phalanx_train.planner.cluster import Cluster
from phalanx_train.planner.costs import Workload, bandwidth, step_seconds, volume_cost
from phalanx_train.planner.gang import Layout, Placement
from phalanx_train.planner.placement import place, why_not
from phalanx_train.planner.queue import FairQueue
from phalanx_train.planner.repair import Remedy, Repair, replan
from phalanx_train.planner.replicas import replica_holders
from phalanx_train.planner.reshape import grow, tighten

__all__ = [
    "Cluster",
    "FairQueue",
    "Layout",
    "Placement",
    "Remedy",
    "Repair",
    "Workload",
    "bandwidth",
    "grow",
    "place",
    "replan",
    "replica_holders",
    "step_seconds",
    "tighten",
    "volume_cost",
    "why_not",
]
