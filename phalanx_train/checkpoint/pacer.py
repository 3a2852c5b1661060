"""Spreads a node's replication over time, so that it leaves the network to the collectives."""

import time
from collections.abc import Callable

from phalanx_train.aio import Bell

SHARE = 0.25  # of the time between snapshots. More would delay the seal, and a fault would cost more steps
MAX_SECONDS = 10.0


class Pacer:
    def __init__(self, bell: Bell, hurry: Callable[[], object]) -> None:
        """There is no pacing in a `hurry`, as when a worker waits for the seal."""
        self._bell = bell
        self._hurry = hurry
        self._began: float | None = None
        self._seconds_a_byte = self._due = 0.0

    def begin(self, size: int) -> None:
        """A snapshot of which the node is to send `size` bytes. An epoch's first goes at once."""
        now = time.monotonic()
        self._seconds_a_byte = min(SHARE * (now - (self._began or now)), MAX_SECONDS) / max(size, 1)
        self._began = self._due = now

    async def sent(self, size: int) -> None:
        self._due += size * self._seconds_a_byte
        if (early := self._due - time.monotonic()) > 0:
            await self._bell.until(self._hurry, early)
