"""All that Phalanx asks of a store, and the data that goes in and comes out. It does no I/O."""

from collections.abc import AsyncGenerator
from typing import Literal, NamedTuple, Protocol

from msgspec import Struct

from phalanx_train.errors import InfrastructureError

# etcd's defaults, which the embedded store enforces too.
MAX_OPERATIONS = 128
MAX_REQUEST_BYTES = 1536 * 1024


class StoreError(InfrastructureError):
    """The store refused a request, and asking again will not help."""


class StoreUnavailableError(StoreError):
    """No answer came. A transaction may or may not have been applied: read before trying again."""


class StoreFullError(StoreUnavailableError):
    """etcd takes no writes until its operator has made room."""


class StoreLostError(StoreError):
    """Another store answers at the endpoint, without the history of the one that we knew."""


class LeaseLostError(StoreError):
    """The lease has expired, and its keys are gone."""


class CompactedError(StoreError):
    """The history that a watch needs has been discarded: read again, and watch from there."""


class Span(NamedTuple):
    """The keys from `start` up to, but without, `end`. With no `end`, the one key `start`."""

    start: str
    end: str = ""

    @classmethod
    def prefix(cls, prefix: str) -> "Span":
        """The keys that begin with `prefix`."""
        return cls(prefix, prefix[:-1] + chr(ord(prefix[-1]) + 1))

    def holds(self, key: str) -> bool:
        """Whether `key` is in the span."""
        return self.start <= key < self.end if self.end else key == self.start


class Entry(Struct, frozen=True):
    """A key and its value."""

    key: str
    value: bytes
    revision: int  # of the last write


class Snapshot(Struct, frozen=True):
    """The result of a read: a span's entries at one revision."""

    revision: int
    entries: tuple[Entry, ...]


class Change(Struct, frozen=True):
    """A write or a deletion of one key, as a watch reports it."""

    key: str
    value: bytes | None  # None for a deletion
    revision: int


class Guard(Struct, frozen=True):
    """A test of the last write to every key in a span. Where there is no key, that is revision 0."""

    span: Span
    test: Literal["EQUAL", "LESS"]
    revision: int


def unchanged(key: str, revision: int) -> Guard:
    """A guard that the key was last written at `revision`; for 0, that it does not exist."""
    return Guard(Span(key), "EQUAL", revision)


def absent(span: Span) -> Guard:
    """A guard that the span has no key."""
    return Guard(span, "EQUAL", 0)


def unwritten_since(span: Span, revision: int) -> Guard:
    """A guard that no key of the span was written after `revision`."""
    return Guard(span, "LESS", revision + 1)


class Put(Struct, frozen=True):
    """A write of one key. Under a lease, the key is deleted when the lease ends."""

    key: str
    value: bytes
    lease: int = 0


class Delete(Struct, frozen=True):
    """A deletion of every key in a span."""

    span: Span


class Txn(Struct, frozen=True):
    """Writes that are applied together, at one revision, if every guard holds."""

    guards: tuple[Guard, ...]
    writes: tuple[Put | Delete, ...]


class Store(Protocol):
    """A linearizable key-value store with leases and watches.

    Every call is bounded in time, and raises `StoreUnavailableError` if no answer comes.
    """

    async def read(self, span: Span) -> Snapshot:
        """The entries in `span`, in key order, and the revision at which that is all of them."""

    async def transact(self, txn: Txn) -> int | None:
        """Apply `txn` and return the store's revision after it, or None if a guard failed."""

    async def grant(self, ttl: int) -> int:
        """Make a lease. Keys put under it are deleted when it is not renewed for `ttl` seconds."""

    async def renew(self, lease: int) -> None:
        """Restart the lease's clock, or raise `LeaseLostError`."""

    async def revoke(self, lease: int) -> None:
        """End the lease now, if it has not ended."""

    def watch(self, span: Span, after: int) -> AsyncGenerator[list[Change], None]:
        """Yield every change in `span` after a revision: in order, and whole revisions at a time.

        The first batch is empty, and says that the watch is established. The watch ends only with
        `CompactedError` or `StoreUnavailableError`; a `Mirror` outlives both.
        """

    async def close(self) -> None:
        """Close the connections."""
