"""An agent's lease in the store."""

import asyncio
import contextlib
import math
import time

from phalanx_train.store.mirror import RETRY_INTERVAL
from phalanx_train.store.types import LeaseLostError, Store, StoreFullError, StoreUnavailableError
from phalanx_train.util.aio import Notifier


class AgentLease:
    """Keeps the lease alive, and takes a new one if it has expired in an outage (rule 8)."""

    def __init__(self, store: Store, ttl: int, notifier: Notifier) -> None:
        self.id = 0  # until the first is granted
        self.outage: StoreUnavailableError | None = None
        self.refusal: StoreFullError | None = None  # why the store did not take the agent's last report
        self._store = store
        self._ttl = ttl
        self._notifier = notifier
        self._renewed_at = self._unbroken_since = time.monotonic()

    @property
    def silence(self) -> float:
        """Seconds since the store last renewed the lease."""
        return time.monotonic() - self._renewed_at

    @property
    def reachable_since(self) -> float:
        """Since when the lease has been renewed without a break; infinity during one."""
        return math.inf if self.outage or self.silence > self._ttl else self._unbroken_since

    async def keep_alive(self) -> None:
        """Renew the lease four times in each TTL, for ever."""
        while True:
            try:
                await self._renew()
            except StoreUnavailableError as error:
                self.outage = error
            else:
                self.outage = None
            self._notifier.notify()
            await asyncio.sleep(RETRY_INTERVAL if self.outage else self._ttl / 4)

    async def _renew(self) -> None:
        asked_at = time.monotonic()
        renewed = False
        if self.id:
            with contextlib.suppress(LeaseLostError):
                await self._store.renew(self.id)
                renewed = True
        if not renewed:
            self.id = await self._store.grant(self._ttl)
        if self.refusal:
            raise self.refusal.with_traceback(None)  # a store that takes no report counts as unavailable
        if not renewed or self.reachable_since == math.inf:
            self._unbroken_since = time.monotonic()
        self._renewed_at = asked_at
