"""The `phalanx k8s controller` command."""

import asyncio
import contextlib
import os
import signal
from argparse import ArgumentParser, Namespace

from phalanx_launcher.util.jobs import connected, endpoint_of
from phalanx_train.errors import ExitCode, UsageError
from phalanx_train.store.endpoint import Endpoint


def register(parser: ArgumentParser) -> None:
    """Add the command's flags to its parser."""
    parser.description = "Hold the pods of each GangClaim until all of them fit, and pin them to nodes by topology."
    for name, meaning in ("endpoint", "the jobs' etcd, as etcd://HOST:PORT"), ("conf", "TLS files and user for etcd"):
        default = os.environ.get(f"PET_RDZV_{name.upper()}", "")
        parser.add_argument(f"--rdzv-{name}", f"--rdzv_{name}", default=default, help=meaning)
    parser.add_argument(
        "--kubeconfig",
        default=os.environ.get("KUBECONFIG"),
        metavar="FILE",
        help="default: $KUBECONFIG, or else the pod's service account",
    )
    parser.add_argument(
        "--progress-every",
        type=float,
        default=5.0,
        metavar="SECONDS",
        help="how often a job's RRP epoch and last seal are copied to its claim (default: 5)",
    )
    parser.set_defaults(run=_run)


def _run(flags: Namespace) -> ExitCode:
    if not flags.rdzv_endpoint or (endpoint := endpoint_of(flags)).embedded:
        raise UsageError("the controller keeps its records in the jobs' etcd; give --rdzv-endpoint etcd://HOST:PORT")
    if not 0.1 <= flags.progress_every <= 86400:
        raise UsageError("--progress-every must be from 0.1 to 86400 seconds")
    with contextlib.suppress(asyncio.CancelledError):
        asyncio.run(_control(endpoint, flags))
    return ExitCode.SUCCESS


async def _control(endpoint: Endpoint, flags: Namespace) -> None:
    from phalanx_launcher.k8s.gang.api_server import ApiServer
    from phalanx_launcher.k8s.gang.controller import Controller

    async with contextlib.aclosing(ApiServer(flags.kubeconfig)) as server, connected(endpoint) as store:
        running = asyncio.create_task(Controller(server, store, flags.progress_every).run())
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, running.cancel)
        await running
