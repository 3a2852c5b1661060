"""RRP as a `RendezvousHandler` under torch's own agent."""

import subprocess
import sys

import pytest

from tests.harness.job import SCRIPTS
from tests.harness.machine import TIMEOUT, free_port, tool


@pytest.mark.slow
def test_stock_torchrun_meets_through_rrp_and_a_spare_takes_a_dead_nodes_rank(etcd, make_job):
    job = make_job(etcd.endpoint)
    hold = job.points.hold("step", epoch=0, step=2)
    flags = ["--nnodes=2", "--max-restarts=1", "--rdzv-backend=rrp", f"--rdzv-endpoint={job.endpoint}"]
    command = [tool("torchrun"), *flags, f"--rdzv-id={job.id}", SCRIPTS / "count.py", 3]
    nodes = {name: job.launch(name, command) for name in "ab"}
    hold.reached(2)
    ranks = {point.rank: point.node for point in job.points.seen("start")}
    spare = job.launch("c", command)
    job.until(lambda view: len(view.live) == 3, "the spare to join")
    nodes[ranks[0]].kill()
    job.points.wait("start", node="c")
    hold.release()

    assert (nodes[ranks[1]].exit_code(), spare.exit_code()) == (0, 0)
    assert {point.rank: point.node for point in job.points.seen("finished")} == {0: "c", 1: ranks[1]}
    assert job.view().job.phase == "Succeeded"


@pytest.mark.campaign
def test_accelerate_launch_meets_through_rrp(job):
    flags = ["--multi_gpu", "--num_processes=2", "--num_machines=2", "--rdzv_backend=rrp"]
    flags += ["--main_process_ip=127.0.0.1", f"--main_process_port={free_port()}"]
    # Machine 0 checks that the port is free, and is the one to serve it.
    command = [tool("accelerate"), "launch", *flags]
    nodes = [
        job.launch(
            name, [*command, f"--machine_rank={rank}", f"--rdzv_conf=is_host={not rank}", SCRIPTS / "count.py", 2]
        )
        for rank, name in enumerate("ab")
    ]
    assert [node.exit_code() for node in nodes] == [0, 0]
    assert sorted(point.rank for point in job.points.seen("finished")) == [0, 1]


@pytest.mark.slow
def test_the_entry_point_loads_next_to_nothing_until_it_is_used():
    program = (
        "import sys, torch.distributed.elastic.rendezvous\n"
        "print(sorted(name for name in sys.modules if name.startswith(('phalanx', 'aiohttp', 'msgspec'))))"
    )
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True, timeout=TIMEOUT)
    assert loaded.strip() == "['phalanx_train', 'phalanx_train.errors', 'phalanx_train.plugin']"
