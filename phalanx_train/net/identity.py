"""The address at which the job's other agents reach this one."""

import asyncio
import time
from collections.abc import Sequence

from phalanx_train.errors import InfrastructureError, UsageError
from phalanx_train.net.address import Address, is_local, is_loopback, resolve, route_to


async def own_address(given: str | None, store: Sequence[Address], timeout: float) -> str:
    if not given:
        return await asyncio.to_thread(_towards, store)
    deadline = time.monotonic() + timeout
    while True:
        try:
            ip = await asyncio.to_thread(resolve, given)
        except OSError as error:  # a pod's name resolves only a moment after the pod has started
            if time.monotonic() > deadline:
                raise UsageError(f"--local-addr {given} does not resolve ({error})") from None
            await asyncio.sleep(0.5)
        else:
            if not is_local(ip):
                raise UsageError(f"--local-addr {given} is not an address of this machine")
            return given


def _towards(store: Sequence[Address]) -> str:
    """The address from which this machine reaches the store."""
    problem: OSError | None = None
    for member in store:
        try:
            ip = route_to(member)
        except OSError as error:
            problem = error
        else:
            # The store's own host may know its name as a loopback address, which is no use to the others.
            return member.host if is_loopback(ip) and not is_loopback(member.host) else ip
    raise InfrastructureError(f"cannot tell this node's address ({problem}); give --local-addr")
