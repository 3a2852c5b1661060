"""RRP as a `RendezvousHandler` under torch's own agent."""

import sys

from tests.harness.job import SCRIPTS


def test_stock_torchrun_meets_through_rrp_and_a_spare_takes_a_dead_nodes_rank(etcd, make_job):
    job = make_job(etcd.endpoint)
    hold = job.points.hold("step", epoch=0, step=2)
    flags = ["--nnodes=2", "--max-restarts=1", "--rdzv-backend=rrp", f"--rdzv-endpoint={job.endpoint}"]
    command = [sys.executable, SCRIPTS / "torchrun_with_rrp.py", *flags, f"--rdzv-id={job.id}", SCRIPTS / "count.py", 3]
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
