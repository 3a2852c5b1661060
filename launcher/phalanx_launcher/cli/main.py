"""The `phalanx` command's parser, which lists its subcommands."""

import io
import os
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from typing import NoReturn

from phalanx_launcher.cli import defrag, drain, export, plan, restart, status, stop, topology
from phalanx_launcher.cli.doctor import command as doctor
from phalanx_launcher.cli.drill import command as drill
from phalanx_launcher.cli.report import command as report
from phalanx_launcher.cli.sim import command as sim
from phalanx_launcher.config import pod_identity
from phalanx_launcher.k8s.gang import command as controller
from phalanx_launcher.k8s.render import command as render
from phalanx_train import __version__
from phalanx_train.errors import UsageError
from phalanx_train.protocol.keys import UNNAMED
from phalanx_train.util.command import masked


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        if message.startswith(("unrecognized arguments", "ambiguous option")):  # these repeat whatever was typed
            message = " ".join(masked(message.split(" "), os.environ))
        raise UsageError(f"{message}; see {self.prog} --help")


def _parser() -> ArgumentParser:
    parser = _Parser(
        prog="phalanx", description="Look at jobs that phalanx-run runs, and at the clusters that they run on."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    status.register(commands.add_parser("status", help="show a job's RRP epoch, nodes and last seal"))
    drain.register(commands.add_parser("drain", help="move a job off a node, without losing a step"))
    restart.register(commands.add_parser("restart", help="run edited code from a job's current step"))
    stop.register(commands.add_parser("stop", help="stop a job, with its current step saved"))
    defrag.register(commands.add_parser("defrag", help="move the cheapest job to a tighter placement"))
    report.register(commands.add_parser("report", help="draw a run's timeline from its event logs, as HTML"))
    drill.register(commands.add_parser("drill", help="try on this machine whether a script survives faults"))
    doctor.register(commands.add_parser("doctor", help="check whether a job could run on this node"))
    topology.register(commands.add_parser("topology", help="compile topology files, and draw the tree"))
    plan.register(commands.add_parser("plan", help="show a placement or a repair, and why it was chosen"))
    sim.register(commands.add_parser("sim", help="simulate failures: spares, snapshot intervals and repairs"))
    export.register(commands.add_parser("export", help="write a cold checkpoint for from_pretrained, PEFT or DCP"))
    _register_k8s(commands.add_parser("k8s", help="render a JobSet, or run the gang controller"))
    return parser


def _register_k8s(parser: ArgumentParser) -> None:
    parser.description = "Run jobs on Kubernetes."
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    render.register(commands.add_parser("render", help="write a JobSet, with all that its pods need"))
    controller.register(commands.add_parser("controller", help="admit whole gangs, and place them by topology"))


def run_operator(argv: Sequence[str]) -> int:
    """Run the subcommand of `phalanx` that `argv` names. Returns the exit code."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # it is None if it was closed
        sys.stdout.reconfigure(errors="backslashreplace")
    flags = _parser().parse_args(argv)
    _default_to_pod_job(flags)
    return int(flags.run(flags))


def _default_to_pod_job(flags: Namespace) -> None:
    """Under `kubectl exec`, default --rdzv-id to the pod's job, and keep a drill's agents from joining that job."""
    if pod := pod_identity.identify():
        if pod.job_id and getattr(flags, "rdzv_id", None) == UNNAMED:
            flags.rdzv_id = pod.job_id
        os.environ[pod_identity.SWITCH] = "0"
