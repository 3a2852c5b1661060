"""Exact resume for DataLoaders that a script iterates without `state.batches`. Begin with `iterators.py`."""
