"""Waits for the other nodes' part of a job's last write, so that every agent ends with the same exit code."""

import asyncio
import contextlib
import time
from collections.abc import Callable

from phalanx_train.engine.job_view import JobView
from phalanx_train.engine.reporter import Reporter
from phalanx_train.protocol.records import AgentRecord, decode
from phalanx_train.store.types import Store, StoreError
from phalanx_train.util.aio import in_background

_TIMEOUT = 10.0  # seconds for writers that cannot be asked, beyond twice what this node's write took
_RECORDS_A_SECOND = 50  # that one agent reads at most
_MAX_ERROR = 500
_INCOMPLETE = "some of its shards are missing: a node was lost, or the nodes do not share that folder"


class FinalWrite:
    """A wait for the agents that may hold shards. Each says in its record when it is done, and what went wrong."""

    def __init__(self, view: JobView, reporter: Reporter, store: Store, own_seconds: float) -> None:
        """`own_seconds` is how long this node's write took."""
        self._view = view
        self._reporter = reporter
        self._store = store
        self._timeout = _TIMEOUT + 2 * own_seconds
        self._holders = set(view.job.holders)
        self._longest_pause = max(0.5, len(self._holders) / _RECORDS_A_SECOND)
        self._problem = ""

    async def wait(self, is_saved: Callable[[], bool], problem: str) -> str:
        """Returns why the checkpoint is not whole once no writer is left; "" if it is. `problem` is this node's."""
        self._problem = problem
        if await self._test(is_saved):
            return ""
        self._reporter.final_write_ended(problem[:_MAX_ERROR])
        heard_at, pause, are_done = time.monotonic(), 0.02, False
        while not are_done:
            await asyncio.sleep(pause := min(2 * pause, self._longest_pause))
            if pause == self._longest_pause:
                if (busy := await self._count_busy()) is not None:
                    heard_at = time.monotonic()
                are_done = busy == 0 or time.monotonic() - heard_at > self._timeout
            if await self._test(is_saved):
                return ""
        if problem:  # its record goes when it leaves, and the others have yet to read it
            await asyncio.sleep(3 * self._longest_pause)
        return self._problem or _INCOMPLETE

    async def _test(self, is_saved: Callable[[], bool]) -> bool:
        try:
            return await in_background(is_saved)
        except OSError as error:
            self._problem = self._problem or str(error)
            return False

    async def _count_busy(self) -> int | None:
        """The other holders that are alive and still writing; None if the store cannot say."""
        view = self._view
        if self._holders <= {view.me}:
            return 0
        with contextlib.suppress(StoreError):
            if not view.outage:
                entries = (await self._store.read(view.keys.agents)).entries
                agents = [decode(entry.key, entry.value, AgentRecord) for entry in entries]
                others = [each for each in agents if each.peer in self._holders and each.peer != view.me]
                errors = (f"on {each.peer.node}, {each.write_error}" for each in others if each.write_error)
                self._problem = self._problem or next(errors, "")
                return sum(each.write_error is None for each in others)
        return None
