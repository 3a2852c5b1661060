"""`phalanx restart`: has a running job go on with the code that is now on disk."""

import logging
from argparse import ArgumentParser, Namespace
from functools import partial
from typing import Any

from phalanx_launcher.cli.orders import Orders, run_order
from phalanx_launcher.observe.recovery_log import headline
from phalanx_launcher.util.jobs import add_job_flags, connected, endpoint_of
from phalanx_train.errors import PhalanxError
from phalanx_train.protocol import orders, trials
from phalanx_train.protocol.decision import Decision
from phalanx_train.protocol.records import Job, Phase
from phalanx_train.protocol.view import View

log = logging.getLogger(__name__)


def register(parser: ArgumentParser) -> None:
    """Add the flags of `phalanx restart`."""
    parser.description = (
        "Run edited code on the job's nodes, from its current step. If that code fails before it has sealed a step, "
        "the job holds its checkpoint and waits for another try."
    )
    parser.add_argument("--now", action="store_true", help="wait for no step, and go back to the last seal")
    parser.add_argument("--no-wait", action="store_true", help="return before the new code has been tried")
    add_job_flags(parser)
    parser.set_defaults(run=partial(run_order, _order))


async def _order(flags: Namespace) -> dict[str, Any]:
    def order(view: View) -> Decision:
        is_under_torchrun = bool(view.job.members) and not view.job.commands  # whose agent takes no part in a move
        if decision := orders.restart(view, flags.now or is_under_torchrun):
            return decision
        raise PhalanxError(f"{view.keys.title} is stopping")

    async with connected(endpoint := endpoint_of(flags)) as store:
        job = Orders(store, endpoint, flags.rdzv_id)
        if flags.no_wait:
            before = (await job.give(order)).job
            return _result("asked", before, "the job is restarting; `phalanx status` shows how the new code does")
        log.info("waiting for the new code to be tried; the restart stands if this is interrupted")
        given, last = await job.see_through(order, _is_settled)
    return _outcome(given.job.generation + 1, last.job)


def _is_settled(given: View, view: View) -> bool:
    job, generation = view.job, given.job.generation + 1
    is_tried = job.generation == generation and (not job.on_trial or trials.is_held(job))
    return is_tried or job.generation > generation or job.phase.final


def _outcome(generation: int, job: Job) -> dict[str, Any]:
    """What has become of the code of this generation."""
    if job.generation > generation:
        return _result("replaced", job, "another restart has taken the place of this one")
    if job.generation == generation and job.phase is Phase.SUCCEEDED:
        return _result("running", job, f"the new code has run to its end: {headline(job)}")
    if job.generation == generation and not job.on_trial:
        return _result("running", job, _describe_success(job))
    if not trials.is_held(job):
        ending = headline(job) if job.phase.final else "the job's agents have ended"
        when = "before the restart" if job.generation < generation else "with the new code on trial"
        return _result("ended", job, f"{when}, {ending}")
    assert job.cause
    for line in job.cause.failure.trace.splitlines() if job.cause.failure else ():
        log.error("%s", line)
    message = f"{job.cause}; {job.reason}. It gives up after {job.spec.join_timeout:g} s"
    return _result("failed", job, message)


def _describe_success(job: Job) -> str:
    if not job.stateful:
        return "the new code runs; without a State, it begins from whatever the script has saved"
    return "the new code trains" + (f" from step {job.restore.step}" if job.restore.step else "")


def _result(outcome: str, job: Job, message: str) -> dict[str, Any]:
    step = job.restore.step if outcome in ("running", "failed") and job.restore.step else None
    is_ok = outcome in ("asked", "running")
    return {"ok": is_ok, "outcome": outcome, "step": step, "epoch": job.epoch, "message": message}
