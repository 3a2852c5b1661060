"""The tokens that etcd's members give for a password."""

import asyncio
import functools
from collections.abc import Callable, Coroutine
from typing import Any

from phalanx_train.net.address import Address
from phalanx_train.store.failures import DeniedError

DENIAL_PAUSE = 2.0  # seconds for which a refused password is not offered again


class Tokens:
    """A cache of each member's token. One login at a time goes to a member, and it goes on if its callers give up.

    A login costs etcd a bcrypt. A large job's agents all want one at once, and would never get it if each short timeout
    sent them to the back of the queue.
    """

    def __init__(self, log_in: Callable[[Address], Coroutine[Any, Any, str]]) -> None:
        self._log_in = log_in
        self._tokens: dict[Address, str] = {}
        self._logins: dict[Address, asyncio.Task[str]] = {}

    async def get(self, member: Address) -> str:
        """The member's token, after a login if none is cached."""
        if member in self._tokens:
            return self._tokens[member]
        if member not in self._logins:
            self._logins[member] = asyncio.create_task(self._log_in(member))
            self._logins[member].add_done_callback(functools.partial(self._finished, member))
        login = self._logins[member]
        await asyncio.wait([login])
        if error := login.exception():
            raise error.with_traceback(None)
        return login.result()

    def forget(self, member: Address, token: str | None = None) -> None:
        """Drop the member's token. If a `token` is named, a newer one is kept."""
        if token in (None, self._tokens.get(member)):
            self._tokens.pop(member, None)

    async def close(self) -> None:
        """Cancel the logins that are under way."""
        for login in self._logins.values():
            login.cancel()
        await asyncio.gather(*self._logins.values(), return_exceptions=True)

    def _finished(self, member: Address, login: asyncio.Task[str]) -> None:
        if login.cancelled():
            return
        if isinstance(login.exception(), DeniedError):
            asyncio.get_running_loop().call_later(DENIAL_PAUSE, self._logins.pop, member)
            return
        del self._logins[member]
        if not login.exception():
            self._tokens[member] = login.result()
