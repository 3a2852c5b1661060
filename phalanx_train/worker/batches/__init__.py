"""`state.epochs` and `state.batches`."""
