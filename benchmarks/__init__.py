"""Each benchmark prints its figures beside its target, and exits 1 if it misses. docs/benchmarks.md has the method."""
