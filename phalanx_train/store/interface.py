"""All that Phalanx asks of a store."""

from collections.abc import AsyncGenerator
from typing import Protocol

from phalanx_train.store.types import Change, Snapshot, Span, Txn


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
