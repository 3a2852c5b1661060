import asyncio
import contextlib

import psutil
import pytest

from tests.harness.machine import TIMEOUT
from tests.harness.nvml import FakeNvml


class Machine:
    """A /proc and a /sys, with nothing wrong."""

    def __init__(self, root):
        self.root = root
        self.memory()

    def write(self, path, text):
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        (self.root / path).write_text(f"{text}\n")

    def memory(self, available=32 << 30, corrupted=0):
        sizes = dict.fromkeys(("Buffers", "Cached", "Shmem", "Active", "Inactive"), 0)
        sizes |= {"MemTotal": 64 << 30, "MemFree": 1 << 20, "MemAvailable": available, "HardwareCorrupted": corrupted}
        self.write("proc/meminfo", "\n".join(f"{name}: {size >> 10:>12} kB" for name, size in sizes.items()))


@pytest.fixture
def machine(tmp_path, monkeypatch):
    monkeypatch.setattr(psutil, "PROCFS_PATH", str(tmp_path / "root/proc"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    return Machine(tmp_path / "root")


@pytest.fixture
def nvml(tmp_path, monkeypatch, machine):
    fake = FakeNvml(tmp_path / "nvml", gpus=3)
    fake.load(monkeypatch)
    yield fake
    fake.driver.hung = False


@pytest.fixture(autouse=True)
def no_probe_breaks(caplog):
    """A probe that raises finds nothing wrong, which is what many of these tests hope to see."""
    yield
    assert not [record for record in caplog.get_records("call") if "cannot probe" in record.getMessage()]


@pytest.fixture
def watching():
    @contextlib.asynccontextmanager
    async def watch(health):
        """Gives the queue of the verdicts told."""
        told = asyncio.Queue()
        task = asyncio.create_task(health.watch(told.put_nowait))
        await asyncio.sleep(0)
        async with asyncio.timeout(TIMEOUT):
            yield told
            assert not task.done()
            task.cancel()
            await asyncio.wait([task])
        assert task.cancelled()

    return watch
