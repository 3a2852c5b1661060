"""The tree of a cluster's nodes. The readers that make one are in `compiler`, which this does not import."""

from phalanx_train.topology.tree import GPU, LEAF_SWITCH, NODE, NVLINK, Domain, Node, Tree

__all__ = ["GPU", "LEAF_SWITCH", "NODE", "NVLINK", "Domain", "Node", "Tree"]
