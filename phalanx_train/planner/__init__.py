"""The planner (the paper's HDF-B): which nodes a gang runs on, and where its checkpoints are copied. It does no I/O.

These are its public names: `place`, `replan` and `FairQueue`, with the types that they take and return.
"""

from phalanx_train.planner.cluster import Cluster
from phalanx_train.planner.costs import Workload
from phalanx_train.planner.gang import Layout, Placement
from phalanx_train.planner.placement import place
from phalanx_train.planner.queue import FairQueue
from phalanx_train.planner.repair import Remedy, Repair, replan

__all__ = ["Cluster", "FairQueue", "Layout", "Placement", "Remedy", "Repair", "Workload", "place", "replan"]
