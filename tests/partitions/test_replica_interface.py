"""Nodes with two networks: `wire`, which reaches the store, and `fast`."""

import subprocess

import pytest

from tests.harness.machine import tool
from tests.partitions.conftest import succeeds

MIB = 33  # enough for two connections
SHARD = MIB << 20


@pytest.mark.slow
def test_shards_are_replicated_and_restored_by_the_named_interface(network, etcd, make_job):
    job = make_job(etcd.endpoint)
    network.add_second("abc")
    first, second = job.points.hold("step", epoch=1, step=3), job.points.hold("step", epoch=2, step=3)
    job.configure("heavy.py", 4, MIB, nnodes=2, snapshot_every=1, no_warm_start=True)
    network.start(job, "a", "--node-rank=0", "--replica-interface=fast")
    b = network.start(job, "b", "--node-rank=1", "--replica-interface=fast")
    network.start(job, "c", "--node-rank=2", PET_REPLICA_INTERFACE="fast")
    first.reached(2)
    job.sealed(2)
    job.until(lambda view: len(view.live) == 3, "the spare to join")
    assert [network.sent(name, "fast") // SHARD for name in "abc"] == [2, 2, 0]

    b.kill()
    second.reached(2)
    job.until(lambda view: view.live[job.named("c")].ready == 2, "the spare to hold both shards")
    assert network.sent("a", "fast") // SHARD == 4
    second.release()
    job.nodes.remove(b)
    succeeds(job, epoch=2)
    assert max(network.sent(name, "wire") for name in "abc") < SHARD // 8


@pytest.mark.campaign
def test_seals_go_on_by_the_agents_own_network_where_the_named_one_is_broken(network, etcd, make_job):
    job = make_job(etcd.endpoint)
    network.add_second("ab")
    before, after = job.points.hold("step", step=2), job.points.hold("step", step=4)
    job.configure("heavy.py", 4, MIB, nnodes=2, snapshot_every=1, no_warm_start=True, replica_interface="fast")
    a, b = (network.start(job, name) for name in "ab")
    before.reached(2)
    job.sealed(1)
    network.unplug_second("b")
    before.release()
    after.reached(2)
    job.sealed(3)
    assert [network.sent(name, "wire") // SHARD for name in "ab"] == [2, 2]
    assert [len(node.lines("its shards take the agents' own network")) for node in (a, b)] == [1, 1]
    after.release()
    succeeds(job, epoch=1)


@pytest.mark.campaign
def test_an_interface_that_cannot_be_used_is_refused_with_those_that_can(network, etcd, make_job):
    job = make_job(etcd.endpoint)
    job.configure("heavy.py", 1, 1, no_warm_start=True)
    network.add_second("ab")
    network.call("a", subprocess.check_call, [tool("ip"), "-4", "address", "flush", "dev", "fast"])
    network.call("b", subprocess.check_call, [tool("ip"), "link", "set", "fast", "down"])
    for name, interface, problem in (
        ("a", "fast", "has no IP address; {}"),
        ("b", "fast", "is down; {}"),
        ("c", "fast", "is not an interface of this machine; {}"),
        ("c", "lo", "is loopback, which other nodes cannot reach"),
    ):
        node = network.start(job, name, f"--replica-interface={interface}")
        choices = f"those that are up are lo (127.0.0.1), wire ({network.ip(name)})"
        assert node.exit_code() == 2
        assert node.says("error").endswith(f"--replica-interface {interface} {problem.format(choices)}")
