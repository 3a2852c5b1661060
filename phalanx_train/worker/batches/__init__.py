"""`state.epochs` and `state.batches`, which keep the position in the data and resume from it."""
