"""The command line of `phalanx drill`."""

import re
from argparse import REMAINDER, ArgumentParser, ArgumentTypeError, Namespace
from dataclasses import dataclass
from pathlib import Path

from phalanx_launcher.cli.drill.faults import DEFAULT, FaultRequest, Kind
from phalanx_launcher.util.arguments import positive_seconds, whole
from phalanx_train.errors import UsageError

MAX_RANKS = 256
_count = whole(1)
_PASSED_ON = ("snapshot-every", "tp", "pp", "replicas", "lease-ttl", "hang-timeout", "max-restarts")
_MEETING = ("nnodes", "nproc-per-node", "node-id", "node-rank", "local-addr", "standalone", "master-addr")
# The flags of phalanx-run that a drill cannot take, and why.
RESERVED = {
    **dict.fromkeys(
        (*_MEETING, "master-port", "rdzv-endpoint", "rdzv-id", "rdzv-backend", "rdzv-conf", "topology"),
        "the drill makes its own nodes",
    ),
    **dict.fromkeys(
        ("cold-dir", "cold-every", "cold-timeout", "cold-resume", "cold-keep"),
        "the second run would resume from the first",
    ),
    "metrics-port": "the nodes would all want the one port",
}


@dataclass(frozen=True)
class Plan:
    """A drill's checked flags."""

    command: tuple[str, ...]  # the script, and its arguments
    run_flags: tuple[str, ...]  # for phalanx-run
    nodes: int
    workers: int  # on each node
    requests: tuple[FaultRequest, ...]
    stop_after: int | None
    timeout: float
    ignored: tuple[str, ...]
    reset: str | None
    log_dir: Path | None

    @property
    def ranks(self) -> int:
        """The world size."""
        return self.nodes * self.workers

    @property
    def restarts(self) -> int | None:
        """The value of --max-restarts, if it is given."""
        given = re.findall(r"--max.restarts=(\d{1,9})\b", " ".join(self.run_flags))
        return int(given[-1]) if given else None


def add_flags(parser: ArgumentParser) -> None:
    """Add the flags of `phalanx drill`."""
    parser.allow_abbrev = False  # or one of the script's own flags could be refused as ambiguous
    parser.usage = "%(prog)s [flags] SCRIPT [the script's arguments]"
    add = parser.add_argument
    add(
        "--fault",
        action="append",
        type=_fault_request,
        default=[],
        metavar="KIND[@STEP]",
        help=f"{', '.join(Kind)}; repeat it for several (default: {', '.join(request.kind for request in DEFAULT)}, "
        "with kills aimed at the end of a pass and into an accumulation)",
    )
    add("--nnodes", type=_count, default=2, metavar="N", help="nodes that train (default 2); spares are added")
    add("--nproc-per-node", "--nproc_per_node", type=_count, default=2, metavar="N", help="workers on each (default 2)")
    add("--stop-after", type=_count, metavar="STEP", help="end both runs at this step")
    add("--timeout", type=positive_seconds, default=600.0, metavar="SECONDS", help="for each run (default 600)")
    add("--ignore", action="append", default=[], metavar="PATTERN", help="entries or files that may differ")
    add("--reset", metavar="COMMAND", help="a shell command, run between the runs, that removes what the first wrote")
    add("--log-dir", type=Path, metavar="FOLDER", help="keep the logs in a new folder under this one, pass or fail")
    add("--json", action="store_true", help="print JSON")
    add = parser.add_argument_group("for phalanx-run").add_argument
    for name in _PASSED_ON:
        add(*dict.fromkeys([f"--{name}", f"--{name.replace('-', '_')}"]), metavar="N")
    add("-m", "--module", action="store_true", help="SCRIPT is a module")
    add("--run-flag", action="append", default=[], metavar="NAME[=VALUE]", help="any other, such as no-warm-start")
    add("command", nargs=REMAINDER, metavar="SCRIPT ...", help="everything after the script's name is the script's")


def plan_of(flags: Namespace) -> Plan:
    """Check the flags against each other. Raises `UsageError`."""
    command = flags.command[1:] if flags.command[:1] == ["--"] else flags.command
    if not command:
        raise UsageError("name the script to drill; see phalanx drill --help")
    if flags.nnodes * flags.nproc_per_node > MAX_RANKS:
        raise UsageError(f"a drill runs on this machine alone, with {MAX_RANKS} ranks at most")
    steps = [request.step for request in flags.fault if request.step is not None]
    if len(set(steps)) < len(steps):
        raise UsageError("each --fault needs a step of its own")
    if flags.stop_after is not None and max(steps, default=0) >= flags.stop_after:
        raise UsageError(f"a --fault at step {max(steps)} does not come before --stop-after {flags.stop_after}")
    given = {name: getattr(flags, name.replace("-", "_")) for name in _PASSED_ON}
    run_flags = [f"--{name}={value}" for name, value in given.items() if value is not None]
    run_flags += map(_run_flag, flags.run_flag)
    if flags.module:
        run_flags.append("--module")
    return Plan(
        command=tuple(command),
        run_flags=tuple(run_flags),
        nodes=flags.nnodes,
        workers=flags.nproc_per_node,
        requests=tuple(flags.fault),
        stop_after=flags.stop_after,
        timeout=flags.timeout,
        ignored=tuple(flags.ignore),
        reset=flags.reset,
        log_dir=flags.log_dir,
    )


def _run_flag(text: str) -> str:
    name = text.lstrip("-").partition("=")[0].replace("_", "-")
    for reserved, why in RESERVED.items():
        if reserved.startswith(name):  # phalanx-run takes abbreviations
            raise UsageError(f"--run-flag {text}: a drill cannot take --{reserved}, since {why}")
    return f"--{text.lstrip('-')}"


def _fault_request(text: str) -> FaultRequest:
    name, at, step = text.partition("@")
    if name not in list(Kind):
        raise ArgumentTypeError(f"{name!r} is not one of {', '.join(Kind)}")
    return FaultRequest(Kind(name), _count(step) if at else None)
