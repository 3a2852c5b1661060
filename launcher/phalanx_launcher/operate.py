"""The `phalanx` command."""

from argparse import ArgumentParser
from collections.abc import Sequence
from typing import NoReturn

from phalanx_launcher import status
from phalanx_train import __version__
from phalanx_train.errors import UsageError


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}; see {self.prog} --help")


def run_operator(argv: Sequence[str]) -> int:
    parser = _Parser(prog="phalanx", description="Look at jobs that phalanx-run runs.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    status.register(commands.add_parser("status", help="show a job's epoch, nodes and last seal"))
    flags = parser.parse_args(argv)
    return int(flags.run(flags))
