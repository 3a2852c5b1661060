"""The cluster simulator. It runs the production planner on modelled failures: none of its figures is a measurement."""
