"""The commands: one module or folder for each subcommand of `phalanx`, listed in `main`; `run` is `phalanx-run`."""
