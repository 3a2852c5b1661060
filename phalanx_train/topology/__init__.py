"""The tree of a cluster's nodes."""

from phalanx_train.topology.tree import Node, Tree

__all__ = ["Node", "Tree"]
