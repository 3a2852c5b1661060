"""Spreads a node's replication over time, so that it leaves the network to the collectives."""

import time
from collections.abc import Callable

from phalanx_train.util.aio import Notifier

SHARE = 0.25  # of the time between snapshots. More would delay the seal, and a fault would cost more steps
MAX_SECONDS = 10.0
BURST_BYTES = 32 << 20  # of each snapshot go at once: about one of DDP's buckets, and 3 ms of a 100 Gb/s link


class Pacer:
    def __init__(self, notifier: Notifier, hurry: Callable[[], object]) -> None:
        """There is no pacing in a `hurry`, as when a worker waits for the seal."""
        self._notifier = notifier
        self._hurry = hurry
        self._began: float | None = None
        self._seconds_a_byte = 0.0
        self._sent = self._paced_bytes = 0

    def begin(self, size: int) -> None:
        """A snapshot of which the node is to send `size` bytes. An epoch's first goes at once."""
        now = time.monotonic()
        self._paced_bytes = max(size - BURST_BYTES, 0)
        self._seconds_a_byte = min(SHARE * (now - (self._began or now)), MAX_SECONDS) / max(self._paced_bytes, 1)
        self._began, self._sent = now, 0

    async def sent(self, size: int) -> None:
        self._sent += size
        due = (self._began or 0.0) + min(self._sent - BURST_BYTES, self._paced_bytes) * self._seconds_a_byte
        if (early := due - time.monotonic()) > 0:
            await self._notifier.until(self._hurry, early)
