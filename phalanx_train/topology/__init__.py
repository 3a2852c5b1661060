"""The tree of a cluster's nodes, and the code that reads one from files. To add a format, see `readers/registry.py`.

The names here are the types that the planner takes. `compiler` is not imported, since YAML is slow to import.
"""

from phalanx_train.topology.tree import Domain, Node, Tree

__all__ = ["Domain", "Node", "Tree"]
