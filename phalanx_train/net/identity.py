"""The address at which the job's other agents reach this one."""

import asyncio
from collections.abc import Sequence

from tenacity import AsyncRetrying, retry_if_exception_type, stop_after_delay, wait_fixed

from phalanx_train.errors import InfrastructureError, UsageError
from phalanx_train.net.address import Address, is_local, is_loopback, resolve, route_to


async def own_address(given: str | None, store: Sequence[Address], timeout: float) -> str:
    """`--local-addr`, once it resolves to this machine; or else the address from which the store is reached."""
    if not given:
        return await asyncio.to_thread(_towards, store)
    # A pod's name resolves only a moment after the pod has started.
    retrying = AsyncRetrying(
        retry=retry_if_exception_type(OSError), wait=wait_fixed(0.5), stop=stop_after_delay(timeout), reraise=True
    )
    try:
        ip: str = await retrying(asyncio.to_thread, resolve, given)
    except OSError as error:
        raise UsageError(f"--local-addr {given} does not resolve ({error})") from None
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
