"""An agent's copy of the job's record and of the accusations. It follows the record by its amendments."""

import asyncio
import time
from collections.abc import Callable

from phalanx_train.protocol.amendment import amend
from phalanx_train.protocol.view import RecordCache
from phalanx_train.store.mirror import RETRY_INTERVAL, Mirror
from phalanx_train.store.types import Change, Span, Store, StoreUnavailableError, Txn, unchanged
from phalanx_train.util.aio import Notifier, Tasks


class JobWatcher:
    """Keeps a `RecordCache` current. Its job is always a record that the store has held, with that revision."""

    def __init__(
        self, store: Store, record_cache: RecordCache, audit_every: float, on_change: Callable[[], None]
    ) -> None:
        """`on_change` is first called once the record has been read."""
        self._store = store
        self._record_cache = record_cache
        self._keys = record_cache.keys
        self._audit_every = audit_every
        self._on_change = on_change
        self._mirror = Mirror(store, self._keys.notices, self._apply)
        self._notifier = Notifier()
        self._read_at = 0  # the store's revision when the whole record was last read
        self._missed = 0  # the revision of the latest amendment that could not be applied

    def start(self, tasks: Tasks) -> None:
        """Begin to watch, until `tasks` are closed."""
        tasks.spawn(self._mirror.run())
        tasks.spawn(self._catch_up())

    def _apply(self, changes: list[Change]) -> None:
        now = time.monotonic()
        self._record_cache.apply(changes, now)
        for change in changes:
            seen = self._record_cache.job
            if change.key != self._keys.amendment or (seen and seen.revision >= change.revision):
                continue
            if seen and change.value and (job := amend(seen, change.value)):
                self._record_cache.adopt(job, change.revision, now)
            else:
                self._missed = change.revision
                self._notifier.notify()
        if self._read_at:
            self._on_change()

    def _is_behind(self) -> bool:
        seen = self._record_cache.job
        return seen is None or self._missed > max(self._read_at, seen.revision)

    async def _catch_up(self) -> None:
        while True:
            try:
                if await self._notifier.until(self._is_behind, self._audit_every) or not await self._audit():
                    await self._read()
            except StoreUnavailableError:
                await asyncio.sleep(RETRY_INTERVAL)

    async def _audit(self) -> bool:
        """Whether the copy is current. It is not if the watch has stalled, or if a writer made no amendment."""
        if await self._is_current():
            return True
        await self._mirror.refresh()  # more likely, the amendment is on its way
        return await self._is_current()

    async def _is_current(self) -> bool:
        seen = self._record_cache.job
        assert seen
        holds = await self._store.transact(Txn((unchanged(self._keys.job, seen.revision),), ()))
        return bool(holds) or self._record_cache.job is not seen

    async def _read(self) -> None:
        snapshot = await self._store.read(Span(self._keys.job))
        seen, now = self._record_cache.job, time.monotonic()
        if not snapshot.entries:
            self._record_cache.apply([Change(self._keys.job, None, snapshot.revision)], now)
        for entry in snapshot.entries:
            if seen is None or entry.revision > seen.revision:  # amendments may have overtaken the read
                self._record_cache.apply([Change(entry.key, entry.value, entry.revision)], now)
        self._read_at = snapshot.revision
        self._on_change()
