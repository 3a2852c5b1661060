"""The probes of memory and ports, on a /proc and a /sys of the test's own."""

import asyncio
import shutil

import pytest

from phalanx_launcher.agent.health import memory
from phalanx_launcher.agent.health.monitor import HealthMonitor

GIB = 1 << 30


@pytest.fixture
def health(machine):
    return HealthMonitor(None, 1000, machine.root)


def interface(machine, name, state, device=True):
    machine.write(f"sys/class/net/{name}/operstate", state)
    if device:
        machine.write(f"sys/class/net/{name}/device/vendor", "0x15b3")


def port(machine, adapter, state, layer="InfiniBand", device="vendor"):
    machine.write(f"sys/class/infiniband/{adapter}/ports/1/state", state)
    machine.write(f"sys/class/infiniband/{adapter}/ports/1/link_layer", layer)
    machine.write(f"sys/class/infiniband/{adapter}/device/{device}", "")


async def test_only_a_newly_corrupted_page_counts_and_it_stands(machine, health):
    machine.memory(corrupted=8192)
    assert await health.check() == ""
    for corrupted in (12288, 0):
        machine.memory(corrupted=corrupted)
        assert await health.check() == "the kernel has retired a corrupted page of memory"


async def test_only_a_new_uncorrected_error_of_a_controller_counts(machine, health):
    machine.write("sys/devices/system/edac/mc/mc0/ue_count", "")
    machine.write("sys/devices/system/edac/mc/mc1/ue_count", 3)
    assert await health.check() == ""
    machine.write("sys/devices/system/edac/mc/mc0/ue_count", 7)
    machine.write("sys/devices/system/edac/mc/mc1/ce_count", 9)
    assert await health.check() == ""
    machine.write("sys/devices/system/edac/mc/mc1/ue_count", 4)
    assert await health.check() == "memory controller mc1 has had an uncorrected error"


async def test_a_shortage_counts_only_once_it_has_lasted_and_clears(machine, health, monkeypatch):
    monkeypatch.setattr(memory, "LASTING", 0.1)

    async def two_checks(available):
        machine.memory(available)
        first = await health.check()
        await asyncio.sleep(0.11)
        return first, await health.check()

    for _ in range(2):
        assert await two_checks(100 << 20) == ("", "the machine has been out of memory for 0.1 s")
        assert await two_checks(300 << 20) == ("", "")


@pytest.mark.parametrize(
    ("line", "folder", "limit", "unlimited", "kinds"),
    [
        ("0::/job/step", "job", "memory.max", "max", ("anon", "shmem", "file")),
        ("4:memory:/job/step", "memory/job", "memory.limit_in_bytes", 2**63, ("total_rss", "total_shmem", "cache")),
    ],
    ids=["v2", "v1"],
)
async def test_a_cgroup_is_full_of_private_and_shared_memory_but_not_of_cache(
    machine, health, monkeypatch, line, folder, limit, unlimited, kinds
):
    def use(*sizes):
        lines = (f"{kind} {size * GIB}" for kind, size in zip(kinds, sizes, strict=True))
        machine.write(f"sys/fs/cgroup/{folder}/memory.stat", "\n".join(lines))

    monkeypatch.setattr(memory, "LASTING", 0)
    machine.write("proc/self/cgroup", f"5:cpu:/other\n{line}")
    machine.write(f"sys/fs/cgroup/{folder}/{limit}", 8 * GIB)
    machine.write(f"sys/fs/cgroup/{folder}/step/{limit}", unlimited)
    use(4, 1, 4)
    assert await health.check() == ""
    use(4, 4, 4)
    assert await health.check() == "the agent's cgroup has been out of memory for 0 s"


async def test_a_port_counts_while_it_is_down_if_it_has_been_up(machine, health):
    interface(machine, "eth1", "down")
    port(machine, "mlx5_1", "1: DOWN")
    down = "the link is down on eth0, mlx5_0 port 1"
    for ethernet, infiniband, verdict in [("up", "4: ACTIVE", ""), *[("down", "2: INIT", down)] * 2] * 2:
        interface(machine, "eth0", ethernet)
        port(machine, "mlx5_0", infiniband)
        assert await health.check() == verdict


async def test_what_comes_and_goes_with_containers_does_not_count(machine, health):
    interface(machine, "eth2", "up")
    for ethernet, infiniband in (("up", "4: ACTIVE"), ("down", "1: DOWN")):
        interface(machine, "veth7", ethernet, device=False)
        port(machine, "mlx5_2", infiniband, device="physfn")
        port(machine, "mlx5_3", infiniband, layer="Ethernet")
        assert await health.check() == ""
        shutil.rmtree(machine.root / "sys/class/net/eth2", ignore_errors=True)
    interface(machine, "eth2", "down")
    assert await health.check() == ""


async def test_a_bonded_port_counts_only_with_its_bond(machine, health):
    machine.write("sys/class/net/bond0/bonding/mode", "active-backup 1")
    interface(machine, "eth0", "up")
    (machine.root / "sys/class/net/eth0/master").symlink_to("../bond0")
    for own, bond, verdict in (("up", "up", ""), ("down", "up", ""), ("down", "down", "the link is down on eth0")):
        interface(machine, "eth0", own)
        interface(machine, "bond0", bond, device=False)
        assert await health.check() == verdict


async def test_the_watch_tells_of_a_fault_and_of_its_end(machine, watching):
    interface(machine, "eth0", "up")
    async with watching(HealthMonitor(None, 0.01, machine.root)) as told:
        for state, verdict in (("up", ""), ("down", "the link is down on eth0"), ("up", "")):
            interface(machine, "eth0", state)
            while await told.get() != verdict:
                pass


async def test_a_probe_that_breaks_is_no_fault_and_is_reported_once(machine, health, caplog):
    (machine.root / "proc/meminfo").unlink()
    interface(machine, "eth0", "up")
    assert await health.check() == ""
    interface(machine, "eth0", "down")
    assert await health.check() == "the link is down on eth0"
    assert caplog.text.count("cannot probe") == 1
    caplog.clear()
