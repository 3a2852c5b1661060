"""The entry points of the two commands."""

from collections.abc import Sequence

from phalanx_launcher.cli.console import run_command


def phalanx_run(argv: Sequence[str] | None = None) -> int:
    """The `phalanx-run` command."""
    from phalanx_launcher.cli.run import run

    return run_command("phalanx-run", run, argv)


def phalanx(argv: Sequence[str] | None = None) -> int:
    """The `phalanx` command."""
    from phalanx_launcher.cli.main import run_operator

    return run_command("phalanx", run_operator, argv)
