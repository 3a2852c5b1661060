"""What lies between a simulated agent and the store: watches that lag and repeat, and answers that are lost."""

import contextlib
import types

from phalanx_train.store.mirror import Mirror
from phalanx_train.store.types import CompactedError, LeaseLostError, StoreUnavailableError

FATES = ("ok", "unanswered", "delayed")


@types.coroutine
def _next_batch():
    return (yield)


class Watch:
    """The production `Mirror`, stepped by hand in place of an event loop."""

    def __init__(self, store, span, on_change):
        self._store, self._span = store, span
        self._mirror = Mirror(self, span, on_change)
        self._running = self._mirror.run()
        self._running.send(None)

    async def read(self, span):
        return self._store.read(span)

    async def watch(self, span, after):
        while True:
            yield await _next_batch()

    def deliver(self, how):
        """`one` revision, `all`, all and some `again`, or a compaction, after which it reads `afresh`."""
        known = self._mirror.revision
        changes = self._store.changes(self._span, max(known - 5, 1) if how == "again" else known)
        if not changes:
            return False
        if how == "afresh":
            self._running.throw(CompactedError())
        else:
            self._running.send([c for c in changes if how != "one" or c.revision == changes[0].revision])
        return True

    def close(self):
        with contextlib.suppress(EOFError, RuntimeError):  # the second if it has ended before
            self._running.throw(EOFError())


class Line:
    def __init__(self, store, after_write):
        self.delayed = []  # transactions that their senders have given up on, and that may yet arrive
        self._store, self._after_write = store, after_write

    def send(self, txn, fate):
        if fate == "delayed":
            self.delayed.append(txn)
            raise StoreUnavailableError
        revision = self._store.transact(txn)
        self._after_write()
        if fate == "unanswered":
            raise StoreUnavailableError
        return revision

    def arrive(self, index):
        if index >= len(self.delayed):
            return False
        with contextlib.suppress(LeaseLostError):
            self.send(self.delayed.pop(index), "ok")
        return True
