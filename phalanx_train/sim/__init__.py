"""The cluster simulator. It runs the production planner on modelled failures: none of its figures is a measurement."""

MAX_NODES = 131_072  # the largest cluster that can be simulated
