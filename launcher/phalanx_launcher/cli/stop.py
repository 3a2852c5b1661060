"""`phalanx stop`: ends a running job after its current step."""

import logging
from argparse import ArgumentParser, Namespace
from functools import partial
from typing import Any

from phalanx_launcher.cli.orders import Orders, run_order
from phalanx_launcher.observe.recovery_log import headline
from phalanx_launcher.util.jobs import add_job_flags, connected, endpoint_of
from phalanx_train.errors import PhalanxError
from phalanx_train.protocol import orders
from phalanx_train.protocol.records import Phase

log = logging.getLogger(__name__)


def register(parser: ArgumentParser) -> None:
    """Add the flags of `phalanx stop`."""
    parser.description = "Stop a job after its current step, which it writes to its --cold-dir."
    parser.add_argument("--no-wait", action="store_true", help="return before the job has stopped")
    add_job_flags(parser)
    parser.set_defaults(run=partial(run_order, _order))


async def _order(flags: Namespace) -> dict[str, Any]:
    async with connected(endpoint := endpoint_of(flags)) as store:
        job = Orders(store, endpoint, flags.rdzv_id)
        if flags.no_wait:
            view = await job.give(orders.stop)
            return {"stopped": False, "step": None, "epoch": view.job.epoch, "message": "the job is stopping"}
        log.info("waiting for the job to end; the stop stands if this is interrupted")
        _, view = await job.see_through(orders.stop)
    if view.job.phase is not Phase.STOPPED:
        raise PhalanxError(headline(view.job) if view.job.phase.final else "the job's agents ended before it stopped")
    step = view.seals[0].checkpoint.step if view.seals and view.job.spec.cold_every is not None else None
    message = headline(view.job) + ("; it has no --cold-dir" if view.job.spec.cold_every is None else "")
    return {"stopped": True, "step": step, "epoch": view.job.epoch, "message": message}
