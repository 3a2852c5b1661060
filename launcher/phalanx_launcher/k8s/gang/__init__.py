"""The gang controller: it holds the pods of a gang until all of them fit, and then pins each to a node.

`controller` does the I/O. Each round, it builds a `World` from the cluster's objects and etcd's records, and carries
out what the pure functions in `decide` return.
"""
