"""Loaders that a script iterates by itself, without `state.batches`."""
