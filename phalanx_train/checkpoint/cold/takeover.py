"""How a launch becomes the owner of a cold folder."""

import asyncio
import contextlib
import logging
import secrets
import time
from collections.abc import Sequence

from phalanx_train.checkpoint.cold.launch import FolderClaim, Launch, Request, plan, prefix_of, step_of
from phalanx_train.checkpoint.cold.registry import OwnerStatus
from phalanx_train.checkpoint.cold.store import ColdStore
from phalanx_train.errors import InfrastructureError, SupersededError, UsageError
from phalanx_train.util.aio import in_background
from phalanx_train.util.command import Command

log = logging.getLogger(__name__)

_POLL_INTERVAL = 0.2
_ADVICE = "give each run a --cold-dir of its own"


async def await_vacancy(cold: ColdStore, launch_id: str, silence: float, timeout: float) -> int:
    """Return the number to claim, once no other job uses the folder; refuse if one goes on running.

    An owner that gives no answer for `silence` seconds counts as dead: if it is not, the fence stops it. One that
    is writing its last checkpoint is waited for, up to `timeout`.
    """
    registry, began, told = cold.registry, time.monotonic(), False
    while True:
        number, claim = await in_background(registry.owner) or (0, None)
        if claim is None or claim.id == launch_id:
            return number + (claim is None)
        status = await _ask(cold, claim, silence)
        if status is OwnerStatus.GONE:
            return number + 1
        if status is OwnerStatus.RUNNING:
            raise await in_background(_in_use, cold, claim)
        if time.monotonic() - began > timeout:
            raise InfrastructureError(f"the job on {claim.host} has not finished writing to {cold.backend}")
        if not told:
            told = True
            log.info("waiting for the job on %s to finish writing to %s", claim.host, cold.backend)


async def _ask(cold: ColdStore, claim: FolderClaim, silence: float) -> OwnerStatus:
    registry, name = cold.registry, secrets.token_hex(8)
    if await in_background(registry.status, claim.id) is OwnerStatus.GONE:
        return OwnerStatus.GONE
    try:
        await in_background(registry.ping, name)
        deadline = time.monotonic() + silence
        while True:
            await asyncio.sleep(_POLL_INTERVAL)
            is_late = time.monotonic() > deadline
            if (status := await in_background(registry.status, claim.id)) is OwnerStatus.GONE:
                return status
            if answer := await in_background(registry.answer_to, name):
                return answer
            if is_late:
                return OwnerStatus.RUNNING if status is OwnerStatus.RUNNING else OwnerStatus.GONE
    finally:
        with contextlib.suppress(OSError):
            await in_background(registry.withdraw_ping, name)


def take(
    cold: ColdStore, launch_id: str, number: int, request: Request, commands: Sequence[Command], salt: str
) -> Launch:
    """Claim the folder, and record the launch. A launch that is refused has changed nothing."""
    registry = cold.registry

    def decide() -> tuple[Launch | None, Launch]:
        last, listing = registry.last_launch(), cold.listing()
        if last and last.id == launch_id:  # another agent of this job was quicker
            return None, last
        taken = {*map(prefix_of, (*listing.finished, *listing.half_written)), *((last.prefix,) if last else ())}
        while (prefix := secrets.token_hex(3)[:5]) in taken:
            pass
        try:
            names = {"launch_id": launch_id, "prefix": prefix, "salt": salt}
            return last, plan(last, listing, request, commands, number=number, **names)
        except UsageError as error:
            raise UsageError(f"{cold.backend} {error}") from None

    decide()
    registry.claim(number, launch_id)
    _check(cold, launch_id)
    last, launch = decide()  # again, since until the claim the previous owner could write and prune
    registry.record(launch)
    _check(cold, launch_id)
    if last and launch.inherited and not all(any(map(each.matches, last.commands)) for each in commands):
        step, before = step_of(launch.inherited[0]), last.commands[0]
        log.info("the run of `%s` goes on from step %s as `%s`", before, step, launch.commands[0])
    return registry.last_launch() or launch


def _check(cold: ColdStore, launch_id: str) -> None:
    try:
        cold.registry.check(launch_id)
    except SupersededError:
        raise UsageError(f"{cold.backend} is in use by another job, launched just now; {_ADVICE}") from None


def _in_use(cold: ColdStore, claim: FolderClaim) -> UsageError:
    last = cold.registry.last_launch()
    command = f", `{last.commands[0]}`" if last and last.id == claim.id else ""
    return UsageError(f"{cold.backend} is in use by a job that is running on {claim.host}{command}; {_ADVICE}")
