"""The `phalanx` command: one module or folder for each subcommand."""
