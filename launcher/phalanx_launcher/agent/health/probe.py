"""Runs a probe, one look at a time, and does not wait long for a look that hangs."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable
from typing import Protocol

from phalanx_train.util.aio import in_background

log = logging.getLogger(__name__)

TIMEOUT = 2.0
FIRST_TIMEOUT = 20.0  # without persistence mode, NVML starts each GPU first
SILENCE = 60.0  # a sound driver keeps its callers waiting for seconds, as while a process frees much memory


class Sensor(Protocol):
    def look(self) -> str:
        """What is wrong, or "". It may block, and is never called twice at once."""


class Probe:
    def __init__(self, name: str, look: Callable[[], Awaitable[str]], timeout: float | None = None) -> None:
        self._name = name
        self._look = look
        self._timeout = timeout
        self._task: asyncio.Task[None] | None = None
        self._began = -math.inf  # of the latest look
        self._as_of = -math.inf  # when the last look that has ended began
        self._found = ""
        self._broken = False
        self._closed = False

    @classmethod
    def of(cls, name: str, sensor: Sensor) -> "Probe":
        return cls(name, lambda: in_background(sensor.look))

    @property
    def finding(self) -> str:
        if not self._found and self._task and time.monotonic() - self._began > SILENCE:
            return f"{self._name} has not answered for {SILENCE:g} s"
        return self._found

    async def refresh(self) -> None:
        """A look that is under way may have missed the news, so those who come during it share the next."""
        asked = time.monotonic()
        while self._as_of < asked and not self._closed:
            if not self._task:
                self._began, self._task = time.monotonic(), asyncio.create_task(self._run())
            if not await self._ends(self._task):
                return

    async def close(self) -> bool:
        """Look no more, and say whether the last look has ended."""
        self._closed = True
        return not self._task or bool((await asyncio.wait([self._task], timeout=TIMEOUT))[0])

    async def _ends(self, task: asyncio.Task[None]) -> bool:
        timeout = self._timeout or (TIMEOUT if self._as_of > -math.inf else FIRST_TIMEOUT)
        left = self._began + timeout - time.monotonic()
        return left > 0 and bool((await asyncio.wait([task], timeout=left))[0])

    async def _run(self) -> None:
        try:
            self._found = await self._look()
        except Exception as error:  # which says nothing of the node
            if not self._broken:
                log.warning("cannot probe %s: %r", self._name, error)
            self._broken = True
        finally:
            self._as_of, self._task = self._began, None
