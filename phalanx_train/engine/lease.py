"""An agent's lease, and its record under that lease."""

import asyncio
import contextlib
import math
import time
from typing import Any

from msgspec.structs import replace

from phalanx_train.errors import SupersededError
from phalanx_train.protocol import agent as actions
from phalanx_train.protocol.keys import Keys
from phalanx_train.protocol.records import AgentRecord, decode
from phalanx_train.store.interface import Store
from phalanx_train.store.mirror import RETRY_INTERVAL
from phalanx_train.store.types import LeaseLostError, Span, StoreFullError, StoreUnavailableError
from phalanx_train.util.aio import Notifier


class AgentLease:
    """Keeps the lease alive and the record current. After an outage it registers again (rule 8)."""

    def __init__(self, store: Store, keys: Keys, ttl: int, notifier: Notifier) -> None:
        self.lease = 0
        self.record: AgentRecord
        self.outage: StoreUnavailableError | None = None
        self._store = store
        self._keys = keys
        self._ttl = ttl
        self._notifier = notifier
        self._renewed_at = self._unbroken_since = time.monotonic()
        self._published: tuple[AgentRecord, int] | None = None  # with the lease that it is under
        self._revision = 0
        self._full: StoreFullError | None = None  # why the last report was refused

    @property
    def silence(self) -> float:
        """Seconds since the store last renewed the lease."""
        return time.monotonic() - self._renewed_at

    @property
    def reachable_since(self) -> float:
        """Since when the lease has been renewed without a break; infinity during one."""
        return math.inf if self.outage or self.silence > self._ttl else self._unbroken_since

    def registered(self, record: AgentRecord, revision: int) -> None:
        self.record, self._published, self._revision = record, (record, self.lease), revision

    def update(self, **changes: Any) -> None:
        self.record = replace(self.record, **changes)
        self._notifier.ring()

    async def keep_alive(self) -> None:
        while True:
            try:
                await self._renew()
            except StoreUnavailableError as error:
                self.outage = error
            else:
                self.outage = None
            self._notifier.ring()
            await asyncio.sleep(RETRY_INTERVAL if self.outage else self._ttl / 4)

    async def _renew(self) -> None:
        asked_at = time.monotonic()
        renewed = False
        if self.lease:
            with contextlib.suppress(LeaseLostError):
                await self._store.renew(self.lease)
                renewed = True
        if not renewed:
            self.lease = await self._store.grant(self._ttl)
        if self._full:
            raise self._full.with_traceback(None)  # a store that takes no report is as good as away
        if not renewed or self.reachable_since == math.inf:
            self._unbroken_since = time.monotonic()
        self._renewed_at = asked_at

    async def publish(self) -> None:
        while True:
            await self._notifier.until(lambda: self._published != (self.record, self.lease))
            record, lease = self.record, self.lease
            try:
                if revision := await self._store.transact(actions.report(self._keys, record, self._revision, lease)):
                    self._published, self._revision = (record, lease), revision
                else:
                    self._revision = await self._read_revision()
                self._full = None
            except (StoreUnavailableError, LeaseLostError) as error:
                self._full = error if isinstance(error, StoreFullError) else None
                self._published = None  # what the store holds is unknown
                await asyncio.sleep(RETRY_INTERVAL)

    async def _read_revision(self) -> int:
        me = self.record.peer
        for entry in (await self._store.read(Span(self._keys.agent(me.node)))).entries:
            if decode(entry.key, entry.value, AgentRecord).peer != me:
                raise SupersededError(f"another agent has joined the job as {me.node} while this one was cut off")
            return entry.revision
        return 0
