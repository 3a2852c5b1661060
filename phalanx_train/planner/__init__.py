"""Which nodes a gang runs on, and where its checkpoints are copied. Pure."""

from phalanx_train.planner.placement import Placement, place, replan
from phalanx_train.planner.replicas import replica_holders

__all__ = ["Placement", "place", "replan", "replica_holders"]
