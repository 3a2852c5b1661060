"""etcd's data model in memory, with no clock and no I/O. The embedded store and the simulation use it."""

import itertools
from collections import deque

from phalanx_train.store.types import (
    MAX_OPERATIONS,
    MAX_REQUEST_BYTES,
    Change,
    CompactedError,
    Entry,
    Guard,
    LeaseLostError,
    Put,
    Snapshot,
    Span,
    StoreError,
    Txn,
)


class MemoryStore:
    """Keys, revisions, leases and recent history. It is for the caller to expire leases."""

    def __init__(self, history: int = 256) -> None:
        """Keep the changes of the last `history` revisions for watchers."""
        self.revision = 1
        self._entries: dict[str, Entry] = {}
        self._lease_of: dict[str, int] = {}
        self._leases: set[int] = set()
        self._lease_ids = itertools.count(1)
        self._history: deque[list[Change]] = deque(maxlen=history)

    def read(self, span: Span) -> Snapshot:
        """The entries in `span`, in key order."""
        return Snapshot(self.revision, tuple(self._entries[key] for key in self._keys(span)))

    def transact(self, txn: Txn) -> int | None:
        """Apply `txn`, and return the revision after it; None if a guard failed."""
        _check(txn)
        if not all(map(self._holds, txn.guards)):
            return None
        if any(isinstance(w, Put) and w.lease and w.lease not in self._leases for w in txn.writes):
            raise LeaseLostError("requested lease not found")
        writes: dict[str, Put | None] = {}
        for write in txn.writes:
            writes |= {write.key: write} if isinstance(write, Put) else dict.fromkeys(self._keys(write.span))
        self._apply(writes)
        return self.revision

    def grant(self) -> int:
        """Make a lease, and return its id."""
        lease = next(self._lease_ids)
        self._leases.add(lease)
        return lease

    def revoke(self, lease: int) -> None:
        """End a lease, and delete its keys."""
        if lease in self._leases:
            self._leases.remove(lease)
            self._apply({key: None for key, held in self._lease_of.items() if held == lease})

    def changes(self, span: Span, after: int) -> list[Change]:
        """The changes in `span` after a revision. Raises `CompactedError` if they are no longer kept."""
        missed = self.revision - after
        if missed > len(self._history):
            raise CompactedError(f"revision {after + 1} has been compacted")
        revisions = (self._history[-age] for age in range(missed, 0, -1))
        return [change for changes in revisions for change in changes if span.holds(change.key)]

    def compact(self, revision: int) -> None:
        """Forget the changes before `revision`."""
        while self._history and self._history[0][0].revision < revision:
            self._history.popleft()

    def _keys(self, span: Span) -> list[str]:
        if not span.end:
            return [span.start] if span.start in self._entries else []
        return sorted(filter(span.holds, self._entries))

    def _holds(self, guard: Guard) -> bool:
        revisions = [self._entries[key].revision for key in self._keys(guard.span)] or [0]
        if guard.test == "LESS":
            return max(revisions) < guard.revision
        return set(revisions) == {guard.revision}

    def _apply(self, writes: dict[str, Put | None]) -> None:
        if not writes:
            return
        self.revision += 1
        for key, put in writes.items():
            if put:
                self._entries[key] = Entry(key, put.value, self.revision)
                self._lease_of[key] = put.lease
            else:
                del self._entries[key], self._lease_of[key]
        self._history.append([Change(k, put.value if put else None, self.revision) for k, put in writes.items()])


def _check(txn: Txn) -> None:
    """Refuse what etcd would refuse, so that nothing works only with the embedded store."""
    if max(len(txn.guards), len(txn.writes)) > MAX_OPERATIONS:
        raise StoreError("too many operations in txn request")
    puts = [write for write in txn.writes if isinstance(write, Put)]
    if sum(len(put.key) + len(put.value) for put in puts) > MAX_REQUEST_BYTES:
        raise StoreError("request is too large")
    spans = [Span(write.key) if isinstance(write, Put) else write.span for write in txn.writes]
    if any(sum(span.holds(put.key) for span in spans) > 1 for put in puts):
        raise StoreError("duplicate key given in txn request")
