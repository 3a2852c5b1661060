"""`phalanx-run`. It imports late, so that the first zygote can import torch while the agent does."""

import contextlib
import os
import signal
import sys
from collections.abc import Sequence

from phalanx_launcher.cli.console import set_label
from phalanx_train.compat import versions
from phalanx_train.errors import UsageError


def run(arguments: Sequence[str]) -> int:
    """Run this node's agent until its job ends. Returns the exit code."""
    if sys.platform != "linux":
        raise UsageError(f"phalanx-run needs Linux, and this is {sys.platform}")
    _open_closed_streams()
    for warning in (signal.SIGUSR1, signal.SIGUSR2):  # there are no workers to pass it to yet
        signal.signal(warning, lambda *_: None)
    from phalanx_launcher.config import pod_identity
    from phalanx_launcher.k8s import container

    if in_pod := pod_identity.identify():
        container.fork_from_init()
    from phalanx_launcher.zygote.preloaded import frozen_afterwards
    from phalanx_launcher.zygote.starter import Starter

    with (
        contextlib.closing(Starter()) as starter,
        container.reporting_exit(starter.close) if in_pod else contextlib.nullcontext(),
    ):
        starter.start_early(arguments)
        with frozen_afterwards():
            import torch

            versions.check(torch.__version__)
            from phalanx_launcher.agent.loop import run_agent
            from phalanx_launcher.config.options import parse_options

        options = parse_options(arguments)
        set_label(f"phalanx[{options.settings.node}]")
        return run_agent(options, starter)


def _open_closed_streams() -> None:
    """Open /dev/null on each closed standard stream, or the first file that we open would become a worker's."""
    while (lowest := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(lowest, True)
    os.close(lowest)
