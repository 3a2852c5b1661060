"""Runs a health probe one check at a time, and does not wait long for a check that hangs."""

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
SILENCE = 60.0  # a healthy driver keeps its callers waiting for seconds, as while a process frees much memory


class Sensor(Protocol):
    """A blocking check of one part of the node. monitor.py lists them."""

    def check(self) -> str:
        """What is wrong, or "". It may block, and is never called twice at once."""


class Probe:
    """One health check with its latest finding. `name` is what the log calls it if it fails or hangs."""

    def __init__(self, name: str, check: Callable[[], Awaitable[str]], timeout: float | None = None) -> None:
        self._name = name
        self._check = check
        self._timeout = timeout
        self._task: asyncio.Task[None] | None = None
        self._began = -math.inf  # of the latest check
        self._as_of = -math.inf  # when the last check that has ended began
        self._found = ""
        self._broken = False
        self._closed = False

    @classmethod
    def of(cls, name: str, sensor: Sensor) -> "Probe":
        """A probe that runs a sensor's check in a thread."""
        return cls(name, lambda: in_background(sensor.check))

    @property
    def finding(self) -> str:
        """What the last check found wrong, or that the current one has hung; "" if neither."""
        if not self._found and self._task and time.monotonic() - self._began > SILENCE:
            return f"{self._name} has not answered for {SILENCE:g} s"
        return self._found

    async def refresh(self) -> None:
        """Wait, up to the timeout, for a check that begins after this call.

        One that is under way may have missed a new fault, so all who call during it share the next.
        """
        asked = time.monotonic()
        while self._as_of < asked and not self._closed:
            if not self._task:
                self._began, self._task = time.monotonic(), asyncio.create_task(self._run())
            if not await self._ends(self._task):
                return

    async def close(self) -> bool:
        """Start no more checks, and return whether the last one has ended."""
        self._closed = True
        return not self._task or bool((await asyncio.wait([self._task], timeout=TIMEOUT))[0])

    async def _ends(self, task: asyncio.Task[None]) -> bool:
        timeout = self._timeout or (TIMEOUT if self._as_of > -math.inf else FIRST_TIMEOUT)
        left = self._began + timeout - time.monotonic()
        return left > 0 and bool((await asyncio.wait([task], timeout=left))[0])

    async def _run(self) -> None:
        try:
            self._found = await self._check()
        except Exception as error:  # which says nothing of the node
            if not self._broken:
                log.warning("cannot probe %s: %r", self._name, error)
            self._broken = True
        finally:
            self._as_of, self._task = self._began, None
