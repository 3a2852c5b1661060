"""The probe of the node's own memory."""

import contextlib
import re
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from phalanx_train.util.cgroups import memory_limits

LASTING = 60.0  # seconds
_LEAST_SHARE, _LEAST_BYTES = 0.02, 256 << 20  # memory is short when what is left is under both


class Memory:
    """The sensor for new errors that ECC could not correct, and for a shortage of memory that lasts."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._counts: dict[str, int] = {}  # by what a rise would mean
        self._damage = ""  # once set, it stays
        self._short_since: float | None = None

    def check(self) -> str:
        """What is wrong with the node's memory, or ""."""
        for meaning, count in self._error_counts():
            if count > self._counts.get(meaning, count):
                self._damage = self._damage or meaning
            self._counts[meaning] = count
        return self._damage or self._shortage()

    def _error_counts(self) -> Iterator[tuple[str, int]]:
        with contextlib.suppress(OSError):
            if match := re.search(r"^HardwareCorrupted:\s*(\d+)", (self._root / "proc/meminfo").read_text(), re.M):
                yield "the kernel has retired a corrupted page of memory", int(match[1])
        for path in sorted(self._root.glob("sys/devices/system/edac/mc/mc*/ue_count")):
            with contextlib.suppress(OSError, ValueError):
                yield f"memory controller {path.parent.name} has had an uncorrected error", int(path.read_text())

    def _shortage(self) -> str:
        machine, now = psutil.virtual_memory(), time.monotonic()
        pools = [("the machine", machine.available, machine.total), *self._cgroups()]
        short = [name for name, left, size in pools if left < min(size * _LEAST_SHARE, _LEAST_BYTES)]
        if not short:
            self._short_since = None
            return ""
        if self._short_since is None:
            self._short_since = now
        return f"{short[0]} has been out of memory for {LASTING:g} s" if now - self._short_since >= LASTING else ""

    def _cgroups(self) -> Iterator[tuple[str, int, int]]:
        """What is left under each limit over this process, and the limit."""
        for limit in memory_limits(self._root / "sys/fs/cgroup", self._root / "proc/self/cgroup"):
            yield "the agent's cgroup", limit.size - limit.private - limit.shared, limit.size
