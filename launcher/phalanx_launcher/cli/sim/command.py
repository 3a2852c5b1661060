"""The flags of `phalanx sim`."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from pathlib import Path

from phalanx_launcher.cli.sim import MAX_NODES
from phalanx_train.errors import ExitCode


def _between(kind: Callable[[str], float], least: float, most: float) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            if least <= (value := kind(text)) <= most:
                return value
        except ValueError:
            pass
        noun = "a whole number" if kind is int else "a number"
        raise ArgumentTypeError(f"{text!r} is not {noun} from {least:,} to {most:,}")

    return parse


_SECONDS, _HOURS = _between(float, 0, 86_400), _between(float, 0.001, 10**9)


def register(parser: ArgumentParser) -> None:
    """Add the subcommands and flags of `phalanx sim`."""
    parser.description = "Simulate failures and repairs with the production planner. No figure comes from a real job."
    parser.set_defaults(run=_run)
    commands = parser.add_subparsers(required=True, metavar="COMMAND", dest="simulation")
    for name, meaning, add_flags in (
        ("size", "how many spares your cluster needs, at what snapshot interval, for what training time", _size),
        ("replay", "run a fault trace in the InfiniteHBD format under each repair policy", _replay),
        ("placement", "compare repair policies on the same failures (the paper's 8.3 and 8.4)", _placement),
        ("ettr", "effective training time by design and by recovery time (the paper's Tables 3 and 4)", _ettr),
    ):
        command = commands.add_parser(name, help=meaning, description=f"Simulate: {meaning}.")
        add_flags(command)
        _number(command, "--seed", _between(int, 0, 2**32 - 1), 0, "N", "the same seed gives the same figures")
        command.add_argument("--json", action="store_true", help="print JSON")
        command.add_argument("--plot", type=Path, metavar="FILE", help="also draw a .png, .svg or .pdf")


def _run(flags: Namespace) -> ExitCode:
    from phalanx_launcher.cli.sim.run import simulate  # the other commands need not wait for numpy

    return simulate(flags)


def _number(
    parser: ArgumentParser, flag: str, kind: Callable[[str], float], default: float, unit: str, meaning: str
) -> None:
    parser.add_argument(flag, type=kind, default=default, metavar=unit, help=f"{meaning} (default: {default:,})")


def _cluster(parser: ArgumentParser, nodes: int | None) -> None:
    source = parser.add_mutually_exclusive_group(required=nodes is None)
    source.add_argument(
        "--nodes",
        type=_between(int, 1, MAX_NODES),
        default=nodes,
        metavar="N",
        help="all nodes, spares included, on the paper's fabric" + (f" (default: {nodes:,})" if nodes else ""),
    )
    source.add_argument("--topology", action="append", metavar="FILE", help="your own fabric; may be repeated")
    parser.add_argument(
        "--gpus-per-node", type=_between(int, 1, 1024), metavar="N", help="(default: as in the topology, or else 8)"
    )


def _fleet(parser: ArgumentParser, nodes: int) -> None:
    _cluster(parser, nodes)
    _number(parser, "--fill", _between(float, 0, 1), 0.904, "SHARE", "the share of nodes that run gangs")
    _number(parser, "--spares-per-pod", _between(int, 0, MAX_NODES), 1, "N", "nodes kept back in each pod")
    _number(parser, "--churn", _between(int, 0, 10_000), 0, "N", "gangs that end and are replaced before any failure")


def _recovery(parser: ArgumentParser) -> None:
    _number(parser, "--recovery", _SECONDS, 75, "SECONDS", "from a failure to the first new step")
    _number(parser, "--snapshot-cost", _SECONDS, 1, "SECONDS", "for how long a snapshot blocks training")
    _number(parser, "--seal-lag", _SECONDS, 0, "SECONDS", "from a snapshot until it can be restored")


def _size(parser: ArgumentParser) -> None:
    _cluster(parser, None)
    parser.add_argument(
        "--node-mtbf",
        type=_HOURS,
        metavar="HOURS",
        help="one node's time between failures (default: 50,000 / its GPUs)",
    )
    _number(parser, "--repair", _between(float, 0.001, 8760), 20, "HOURS", "until a failed node is back")
    _recovery(parser)


def _replay(parser: ArgumentParser) -> None:
    parser.add_argument("trace", type=Path, metavar="TRACE", help="a JSON list of fault_start and fault_end events")
    _fleet(parser, 400)
    _recovery(parser)
    _number(parser, "--interval", _between(float, 0.001, 86_400), 150, "SECONDS", "from one snapshot to the next")
    parser.add_argument("--no-tightening", action="store_true", help="a gang that was repaired wide stays wide")


def _placement(parser: ArgumentParser) -> None:
    _fleet(parser, 16_384)
    _number(parser, "--failures", _between(int, 1, 10**6), 10_000, "N", "how many nodes fail, one at a time")
    parser.add_argument("--by-node", action="store_true", help="draw victims by node, not by gang as the paper does")
    parser.add_argument("--timings", action="store_true", help="also time Place and Replan on this machine")


def _ettr(parser: ArgumentParser) -> None:
    _number(parser, "--runs", _between(int, 2, 10**5), 1000, "N", "executions of 54 days for each row")
    parser.add_argument("--fails-in-recovery", action="store_true", help="a failure during recovery starts it again")
    parser.add_argument("--late-seals", action="store_true", help="a snapshot is sealed one interval after it is taken")
