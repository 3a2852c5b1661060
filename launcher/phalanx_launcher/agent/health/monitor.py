"""The list of a node's health probes, and the one verdict that they give together.

To add a probe:

1. Write a class with `check(self) -> str`, which returns what is wrong or "" (`Sensor` in probe.py). It runs in a
   thread, so it may block. network.py is the shortest example.
2. Add `Probe.of(name, sensor)` to `_probes` in `HealthMonitor.__init__`, below.
3. Describe it in docs/operating.md, and test it in tests/health.
"""

import asyncio
import contextlib
from collections.abc import Callable
from pathlib import Path

from phalanx_launcher.agent.health.command import CommandProbe
from phalanx_launcher.agent.health.gpus import Gpus, Xids
from phalanx_launcher.agent.health.memory import Memory
from phalanx_launcher.agent.health.network import Ports
from phalanx_launcher.agent.health.probe import TIMEOUT, Probe
from phalanx_train.errors import UsageError
from phalanx_train.util.aio import in_background
from phalanx_train.util.escaping import printable

MAX_VERDICT = 200  # characters: it goes into the store


class HealthMonitor:
    """Runs the probes, every `interval` seconds and on demand. An interval of 0 turns them off."""

    def __init__(self, command: str | None, interval: float, root: Path = Path("/")) -> None:
        if command is not None and not interval:
            raise UsageError("--health-check would never run, since --health-interval is 0")
        self._interval = interval
        self._command = None if command is None else CommandProbe(command)
        self._xids, self._gpus = Xids(), Gpus()
        self._xid_probe, self._gpu_probe = Probe.of("NVML", self._xids), Probe.of("NVML", self._gpus)
        self._probes = [  # the most serious first: the verdict is the first finding
            self._xid_probe,
            self._gpu_probe,
            Probe.of("the kernel's memory report", Memory(root)),
            Probe.of("a network driver", Ports(root)),
        ]
        if self._command:
            self._probes.append(Probe("the health check", self._command.run, self._command.timeout))

    async def check(self) -> str:
        """Run every probe now, and say in one line what is wrong; "" if nothing is."""
        if self._interval:
            await asyncio.gather(*(probe.refresh() for probe in self._probes))
        return self._verdict()

    async def gpu_fault(self) -> str:
        """As `check`, with only the probes that ask NVML."""
        probes = self._xid_probe, self._gpu_probe
        if self._interval:
            await asyncio.gather(*(probe.refresh() for probe in probes))
        return next((finding for probe in probes if (finding := probe.finding)), "")

    async def watch(self, report: Callable[[str], None]) -> None:
        """Report the verdict after each interval, and when an XID comes. Once cancelled, no probe runs again."""
        if not self._interval:
            await asyncio.Event().wait()
        tasks = [asyncio.create_task(loop(report)) for loop in (self._check_periodically, self._wait_for_xid)]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
            await self._close()

    def _verdict(self) -> str:
        line = printable(next((finding for probe in self._probes if (finding := probe.finding)), ""))
        return line if len(line) <= MAX_VERDICT else line[: MAX_VERDICT - 3] + "..."

    async def _check_periodically(self, report: Callable[[str], None]) -> None:
        while True:
            await asyncio.sleep(self._interval)
            report(await self.check())

    async def _wait_for_xid(self, report: Callable[[str], None]) -> None:
        came = False
        with contextlib.suppress(Exception):  # the periodic check meets the error too, and reports it
            came = await in_background(self._xids.wait)
        if came:
            await self._xid_probe.refresh()
            report(self._verdict())

    async def _close(self) -> None:
        self._xids.stop()
        if self._command:
            self._command.stop()
        if all(await asyncio.gather(*(probe.close() for probe in self._probes))):  # or a call may still be in NVML
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(TIMEOUT):
                    await in_background(self._xids.close)
                    await in_background(self._gpus.close)
