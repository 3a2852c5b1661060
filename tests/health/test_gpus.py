"""The probes over NVML, through the real pynvml."""

import asyncio
import time

import pynvml
import pytest

from phalanx_launcher.agent.health import probe
from phalanx_launcher.agent.health.monitor import HealthMonitor
from tests.harness.machine import eventually
from tests.harness.nvml import LINK_ASLEEP, LINK_DOWN, LINK_UP, FakeNvml

uuid = FakeNvml.uuid


@pytest.fixture
def health(nvml, machine):
    return HealthMonitor(None, 1000, machine.root)


async def test_under_an_old_driver_only_an_xid_that_calls_for_a_reset_counts_and_it_stands(nvml, health):
    nvml.raise_xid(0, 79)  # before the agent's time
    assert await health.check() == ""
    for xid in (13, 31, 43, 45, 63, 68, 92, 94, 121, 137, 145, 154, 999):
        nvml.raise_xid(0, xid)
    assert await health.check() == ""
    nvml.raise_xid(0, 13)
    nvml.raise_xid(2, 109)
    nvml.raise_xid(1, 74)
    assert [await health.check() for _ in range(2)] == ["GPU 2 reported XID 109"] * 2


async def test_a_driver_that_names_a_recovery_action_decides_what_an_xid_means(nvml, health):
    gpu = nvml.gpus[1]
    gpu.action = pynvml.NVML_GPU_RECOVERY_ACTION_NONE
    assert await health.check() == ""
    nvml.raise_xid(1, 109)
    assert await health.check() == ""
    gpu.action = pynvml.NVML_GPU_RECOVERY_ACTION_GPU_RESET
    nvml.raise_xid(1, 145)
    assert await health.check() == "GPU 1 reported XID 145"


async def test_a_recovery_action_counts_from_the_start_and_for_as_long_as_it_is_asked_for(nvml, health):
    gpu = nvml.gpus[2]
    gpu.action = pynvml.NVML_GPU_RECOVERY_ACTION_DRAIN_P2P
    assert await health.check() == "GPU 2 needs its peer-to-peer traffic drained"
    nvml.raise_xid(2, 154)
    assert await health.check() == "GPU 2 needs its peer-to-peer traffic drained"
    gpu.action = pynvml.NVML_GPU_RECOVERY_ACTION_NONE
    assert await health.check() == ""
    gpu.action = pynvml.NVML_GPU_RECOVERY_ACTION_NODE_REBOOT
    assert await health.check() == "GPU 2 needs its node rebooted"


async def test_an_ecc_error_that_the_gpu_has_contained_does_not_count(nvml, health):
    ampere, told = nvml.gpus[:2]
    told.pre_ampere, told.action = True, pynvml.NVML_GPU_RECOVERY_ACTION_NONE
    assert await health.check() == ""
    ampere.uncorrected = ampere.remap_pending = told.uncorrected = 1
    nvml.raise_xid(0, 94)
    assert await health.check() == ""
    nvml.raise_xid(0, 95)
    assert await health.check() == "GPU 0 reported XID 95"


async def test_an_xid_is_told_without_waiting_for_the_interval_or_a_slow_command(nvml, machine, watching, monkeypatch):
    monkeypatch.setattr("psutil.PROCFS_PATH", "/proc")
    health = HealthMonitor("sleep 1000", 1000, machine.root)
    slow = asyncio.create_task(health.check())
    async with watching(health) as told:
        await asyncio.to_thread(eventually, lambda: nvml.driver.sets, "the subscription")
        await asyncio.sleep(0.3)
        nvml.raise_xid(1, 79)
        assert await told.get() == "GPU 1 reported XID 79" and not slow.done()
    await slow


async def test_where_nothing_contains_it_a_new_uncorrected_error_counts_and_it_stands(nvml, health):
    gpu = nvml.gpus[1]
    gpu.pre_ampere, gpu.uncorrected = True, 5
    assert await health.check() == ""
    gpu.corrected, gpu.uncorrected, gpu.remap_pending = 100, 0, True
    assert await health.check() == ""
    gpu.uncorrected = 1
    assert await health.check() == "GPU 1 has had an uncorrected ECC error"
    gpu.uncorrected = 0
    assert await health.check() == "GPU 1 has had an uncorrected ECC error"


async def test_a_failed_remap_counts_however_old(nvml, health):
    nvml.gpus[2].remap_failed = True
    assert await health.check() == "GPU 2 has failed to remap a row of its memory"


async def test_an_nvlink_counts_while_it_is_down_if_it_has_been_up(nvml, health):
    link = nvml.gpus[0].link
    link[3] = LINK_DOWN
    assert await health.check() == ""
    link[1], link[2] = LINK_DOWN, LINK_ASLEEP
    assert await health.check() == "GPU 0 has lost NVLink 1"
    link[1] = link[3] = LINK_UP
    assert await health.check() == ""
    link[3] = LINK_DOWN
    assert await health.check() == "GPU 0 has lost NVLink 3"


@pytest.mark.parametrize("from_the_start", [False, True])
async def test_a_gpu_off_the_bus_is_found_even_without_ecc(nvml, health, from_the_start):
    nvml.gpus[1].plain = True
    assert from_the_start or await health.check() == ""
    nvml.gpus[1].error = pynvml.NVML_ERROR_GPU_IS_LOST
    assert await health.check() == "GPU 1 has fallen off the bus"


async def test_an_error_that_names_no_fault_is_none_and_other_gpus_are_still_watched(nvml, health):
    nvml.gpus[0].plain = True
    assert await health.check() == ""
    nvml.gpus[1].error = pynvml.NVML_ERROR_UNKNOWN
    assert await health.check() == ""
    nvml.gpus[1].error = pynvml.NVML_ERROR_RESET_REQUIRED
    assert await health.check() == "GPU 1 needs a reset"
    nvml.raise_xid(2, 79)
    assert await health.check() == "GPU 2 reported XID 79"


@pytest.mark.parametrize(
    ("visible", "watched"),
    [
        ("2, 0", {0, 2}),
        ("", set()),
        ("0,-1,2", {0}),
        ("1,7,2", {1}),
        (f"{uuid(2)},{uuid(0)[:7]}", {0, 2}),
        ("GPU-,1", set()),
        (uuid(1, "MIG"), {1}),
        (f"MIG-{uuid(2)}/1/0", {2}),
        ("MIG-é", set()),
    ],
)
async def test_only_the_visible_gpus_are_watched(nvml, machine, monkeypatch, visible, watched):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    for number, gpu in enumerate(nvml.gpus):
        health = HealthMonitor(None, 1000, machine.root)
        gpu.remap_failed = True
        assert bool(await health.check()) == (number in watched)
        gpu.remap_failed = False
        nvml.raise_xid(number, 79)
        assert ("XID" in await health.check()) == (number in watched)


async def test_indices_pass_over_a_gpu_that_is_forbidden(nvml, health, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    nvml.gpus[0].error = pynvml.NVML_ERROR_NO_PERMISSION
    nvml.gpus[1].remap_failed = nvml.gpus[2].remap_failed = True
    assert (await health.check()).startswith("GPU 2 ")


@pytest.mark.parametrize(("visible", "verdict"), [(uuid(0), "GPU 0 has fallen off the bus"), (uuid(1), ""), ("1", "")])
async def test_a_lost_gpu_counts_only_if_it_is_ours(nvml, health, monkeypatch, visible, verdict):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    nvml.gpus[0].error = pynvml.NVML_ERROR_GPU_IS_LOST
    assert await health.check() == verdict


async def test_without_a_driver_the_probes_are_off_quietly(nvml, machine, caplog, watching):
    nvml.driver.init_error = pynvml.NVML_ERROR_DRIVER_NOT_LOADED
    async with watching(HealthMonitor(None, 0.01, machine.root)) as told:
        assert [await told.get() for _ in range(3)] == [""] * 3
    assert not caplog.records


@pytest.mark.parametrize("from_the_start", [False, True])
async def test_a_hung_driver_holds_nobody_and_counts_only_while_it_lasts(nvml, health, monkeypatch, from_the_start):
    assert from_the_start or await health.check() == ""
    monkeypatch.setattr(probe, "TIMEOUT", 0.1)
    monkeypatch.setattr(probe, "FIRST_TIMEOUT", 0.1)
    nvml.driver.hung = True
    assert await asyncio.wait_for(asyncio.gather(*(health.check() for _ in range(5))), 10) == [""] * 5
    monkeypatch.setattr(probe, "SILENCE", 0.05)
    assert await health.check() == "NVML has not answered for 0.05 s"
    assert eventually(lambda: nvml.driver.inside >= 2, "both calls") and nvml.driver.inside == 2

    nvml.driver.hung = False
    async with asyncio.timeout(10):
        while await health.check():
            await asyncio.sleep(0.01)


async def test_nvml_is_started_once_and_let_go_when_the_watch_ends(nvml, machine, watching):
    health = HealthMonitor(None, 0.01, machine.root)
    await health.check()
    starts = nvml.driver.starts
    async with watching(health) as told:
        assert [await told.get() for _ in range(3)] == [""] * 3
        assert nvml.driver.users and nvml.driver.sets
    assert await health.check() == ""
    assert (nvml.driver.starts, nvml.driver.users, nvml.driver.sets) == (starts, 0, 0)


async def test_the_watch_ends_though_the_driver_hangs(nvml, health, watching, monkeypatch):
    monkeypatch.setattr(probe, "TIMEOUT", 0.1)
    await health.check()
    nvml.driver.hung = True
    async with watching(health):
        await asyncio.to_thread(eventually, lambda: nvml.driver.inside, "a call")
        began = time.monotonic()
    assert time.monotonic() - began < 10


async def test_an_interval_of_zero_turns_every_probe_off(nvml, machine, watching):
    nvml.gpus[0].remap_failed = True
    health = HealthMonitor(None, 0, machine.root)
    async with watching(health) as told:
        assert await health.check() == ""
        await asyncio.sleep(0.1)
    assert told.empty() and not nvml.driver.starts
