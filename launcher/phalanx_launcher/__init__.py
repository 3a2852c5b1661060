"""The `phalanx-run` and `phalanx` commands, and the agent that `phalanx-run` starts."""
