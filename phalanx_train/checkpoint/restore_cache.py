"""Lends an epoch's workers the shards of its origin, fetching each once for all of them."""

import asyncio
from collections.abc import Callable

from phalanx_train.checkpoint.restore_source import RestoreSource
from phalanx_train.errors import StaleEpochError
from phalanx_train.shards.buffer import Buffer
from phalanx_train.util.aio import Notifier, Tasks

_MAX_HELD = 64  # each takes descriptors


class RestoreCache:
    def __init__(self, origin: RestoreSource, tasks: Tasks, notifier: Notifier, is_over: Callable[[], bool]) -> None:
        self.origin = origin
        self._tasks = tasks
        self._notifier = notifier
        self._is_over = is_over
        self._fetches: dict[tuple[int, bool], asyncio.Task[Buffer]] = {}

    async def lend(self, rank: int, header_only: bool = False) -> Buffer:
        """A fetch that fails ends the epoch, and so this."""
        key = rank, header_only and self.origin.has_headers
        if (fetch := self._fetches.get(key)) is None and not self._is_over():
            if len(self._fetches) >= _MAX_HELD:
                del self._fetches[next(iter(self._fetches))]
            fetch = self._tasks.spawn(self.origin.header(rank) if key[1] else self.origin.shard(rank))
            fetch.add_done_callback(lambda _: self._notifier.ring())
            self._fetches[key] = fetch
        await self._notifier.until(lambda: self._is_over() or _has_result(fetch))
        if fetch is None or self._is_over():
            raise StaleEpochError("the RRP epoch ended before its checkpoint was restored")
        return fetch.result()

    def forget(self) -> None:
        self._fetches.clear()


def _has_result(task: asyncio.Task[Buffer] | None) -> bool:
    return task is not None and task.done() and not task.cancelled() and task.exception() is None
