"""A local copy of part of the store, which a watch keeps current."""

import asyncio
import contextlib
from collections.abc import Callable

from phalanx_train.store.types import Change, CompactedError, Entry, Span, Store, StoreLostError, StoreUnavailableError

RETRY_INTERVAL = 0.1


class Mirror:
    """A copy of one span. It always shows the store as it was at one revision, through compaction and reconnection."""

    def __init__(self, store: Store, span: Span, on_change: Callable[[list[Change]], None]) -> None:
        self.revision = 0
        self.entries: dict[str, Entry] = {}
        self._store = store
        self._span = span
        self._on_change = on_change

    async def run(self) -> None:
        """Follow the store until cancelled. Raises `StoreLostError` if the store has lost its history."""
        while True:
            try:
                await self.refresh()
                async with contextlib.aclosing(self._store.watch(self._span, self.revision)) as watch:
                    async for changes in watch:
                        if fresh := [change for change in changes if change.revision > self.revision]:
                            self._apply(fresh, fresh[-1].revision)
            except CompactedError:
                continue
            except StoreUnavailableError:
                await asyncio.sleep(RETRY_INTERVAL)

    async def refresh(self) -> None:
        """Read the span again, and report the difference as changes."""
        known = self.revision
        snapshot = await self._store.read(self._span)
        if snapshot.revision < known:
            raise StoreLostError("the store has lost its history: it was wiped, or restored from a backup")
        if snapshot.revision > self.revision:
            gone = self.entries.keys() - {entry.key for entry in snapshot.entries}
            changes = [Change(key, None, snapshot.revision) for key in sorted(gone)]
            changes += [Change(e.key, e.value, e.revision) for e in snapshot.entries if self.entries.get(e.key) != e]
            self._apply(changes, snapshot.revision)

    def _apply(self, changes: list[Change], revision: int) -> None:
        for change in changes:
            if change.value is None:
                self.entries.pop(change.key, None)
            else:
                self.entries[change.key] = Entry(change.key, change.value, change.revision)
        self.revision = revision
        self._on_change(changes)
