"""All of a node's probes, and their one verdict."""

import asyncio
import contextlib
from collections.abc import Callable
from pathlib import Path

from phalanx_launcher.agent.health.command import CommandProbe
from phalanx_launcher.agent.health.gpus import Gpus, Xids
from phalanx_launcher.agent.health.memory import Memory
from phalanx_launcher.agent.health.network import Ports
from phalanx_launcher.agent.health.probe import TIMEOUT, Probe
from phalanx_launcher.util.text import printable
from phalanx_train.errors import UsageError
from phalanx_train.util.aio import in_background

MAX_VERDICT = 200  # characters: it goes into the store


class HealthMonitor:
    def __init__(self, command: str | None, interval: float, root: Path = Path("/")) -> None:
        if command is not None and not interval:
            raise UsageError("--health-check would never run, since --health-interval is 0")
        self._interval = interval
        self._command = None if command is None else CommandProbe(command)
        self._xids, self._gpus = Xids(), Gpus()
        self._xid_probe, self._gpu_probe = Probe.of("NVML", self._xids), Probe.of("NVML", self._gpus)
        self._probes = [  # the weightiest first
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

    async def watch(self, tell: Callable[[str], None]) -> None:
        """Tell the verdict after each interval, and when an XID comes. Once this is cancelled, no probe runs again."""
        if not self._interval:
            await asyncio.Event().wait()
        pod_hooks = [asyncio.create_task(duty(tell)) for duty in (self._repeat, self._listen)]
        try:
            await asyncio.gather(*pod_hooks)
        finally:
            for duty in pod_hooks:
                duty.cancel()
            await self._close()

    def _verdict(self) -> str:
        line = printable(next((finding for probe in self._probes if (finding := probe.finding)), ""))
        return line if len(line) <= MAX_VERDICT else line[: MAX_VERDICT - 3] + "..."

    async def _repeat(self, tell: Callable[[str], None]) -> None:
        while True:
            await asyncio.sleep(self._interval)
            tell(await self.check())

    async def _listen(self, tell: Callable[[str], None]) -> None:
        came = False
        with contextlib.suppress(Exception):  # the periodic look meets it too, and reports it
            came = await in_background(self._xids.wait)
        if came:
            await self._xid_probe.refresh()
            tell(self._verdict())

    async def _close(self) -> None:
        self._xids.stop()
        if self._command:
            self._command.stop()
        if all(await asyncio.gather(*(probe.close() for probe in self._probes))):  # or a call may still be in NVML
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(TIMEOUT):
                    await in_background(self._xids.close)
                    await in_background(self._gpus.close)
