"""One epoch's worker processes on a node: starting and stopping them, their environment, logs and failures."""
