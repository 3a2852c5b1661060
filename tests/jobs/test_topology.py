"""Live jobs on a fabric, on etcd."""

import pytest
import torch

from phalanx_train.protocol.records import Phase


def start(job, places):
    """One after the other, so that the order of joining is known."""
    nodes = {}
    for name, path in places.items():
        nodes[name] = job.start(name, f"--topology-path={path}")
        nodes[name].says("joined")
    return nodes


def hosts(job, epoch):
    return [point.node for point in sorted(job.points.seen("restored", epoch=epoch), key=lambda point: point.rank)]


@pytest.mark.parametrize(
    "spares", ["xy", pytest.param("yx", marks=pytest.mark.campaign)], ids=["far first", "near first"]
)
def test_the_near_spare_is_taken_in_whichever_order_the_two_joined(etcd, make_job, spares):
    job = make_job(etcd.endpoint)
    hold = job.points.hold("step", epoch=1, step=3)
    job.configure("count.py", 4, nnodes=2, snapshot_every=1, no_warm_start=True)
    a, b = (job.start(name, "--topology-path=pod1/rack1") for name in "ab")
    hold.reached(2)
    others = start(job, {name: {"x": "pod2/rack1", "y": "pod1/rack2"}[name] for name in spares})
    job.sealed(2)
    b.kill()

    assert a.exit_code() == 0 and others["x"].exit_code() == 0
    assert hosts(job, 2) == ["a", "y"]
    assert a.lines("placed in pod1, by the nearest spare")


@pytest.mark.campaign
def test_a_gang_whose_rack_has_no_spare_moves_whole_and_resumes(etcd, make_job):
    job = make_job(etcd.endpoint)
    hold = job.points.hold("step", epoch=1, step=3)
    job.configure("count.py", 4, nnodes=2, snapshot_every=1, no_warm_start=True)
    a, b = (job.start(name, "--topology-path=rack1") for name in "ab")
    hold.reached(2)
    others = [job.start(name, "--topology-path=rack2") for name in "xy"]
    job.until(lambda view: len(view.live) == 4 and view.seals[0].checkpoint.step == 2, "the spares and a seal")
    b.kill()

    assert [node.exit_code() for node in (a, *others)] == [0, 0, 0]
    assert hosts(job, 2) == ["x", "y"] and {point.step for point in job.points.seen("restored", epoch=2)} == {2}
    assert a.lines("standing by as a spare")


def test_a_tp_x_dp_job_has_the_same_groups_after_the_loss_of_a_node(etcd, make_job):
    job = make_job(etcd.endpoint)
    hold = job.points.hold("step", epoch=1, step=3)
    job.configure("mesh.py", nnodes=2, nproc_per_node=2, tp=2, snapshot_every=1)
    a, b, c = job.gang("ab", spares="c")
    hold.reached(4)
    job.warm(c)
    latecomer = job.start("d", "--tp=1")
    assert latecomer.exit_code() == 2 and latecomer.lines("--tp is 1 here, but 2 in the job")
    b.kill()

    assert (a.exit_code(), c.exit_code()) == (0, 0)
    for epoch in (1, 2):
        points = {point.rank: point for point in job.points.seen("mesh", epoch=epoch)}
        assert points[3].groups == {"pp": [3], "dp": [1, 3], "tp": [2, 3]}
        assert points[0].groups == {"pp": [0], "dp": [0, 2], "tp": [0, 1]}
        assert [points[rank].local_rank for rank in range(4)] == [0, 1, 0, 1]
        assert all(point.made == ["tp", "dp", "pp"] and point.again for point in points.values())


def test_of_two_jobs_that_lose_a_node_at_once_exactly_one_gets_the_shared_spare(etcd, make_job):
    jobs = [make_job(etcd.endpoint), make_job(etcd.endpoint)]
    holds = [job.points.hold("formed") for job in jobs]
    for job in jobs:
        job.configure("plain.py", no_warm_start=True)
        job.start("a", "--node-rank=0")
        job.start("s", "--node-rank=9", f"--node-id={jobs[0].named('s')}")
    for job, hold in zip(jobs, holds, strict=True):
        hold.reached()
        job.nodes[1].says("standing by")
        job.nodes[0].freeze()
    for job in jobs:
        job.nodes[0].kill()

    settled = [job.until(lambda v: v.job.epoch == 2 or "other jobs own" in v.job.reason, "an outcome") for job in jobs]
    assert sorted((view.job.epoch, view.job.phase is Phase.WAITING) for view in settled) == [(1, True), (2, False)]
    for hold in holds:
        hold.release()
    assert [job.nodes[1].exit_code() for job in jobs] == [0, 0]  # the loser's turn comes when the winner has finished


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.device_count(), reason="needs a GPU")
def test_the_mesh_on_nccl(job):
    gpus = min(torch.cuda.device_count(), 4)
    job.configure("mesh.py", nproc_per_node=gpus, tp=2 - gpus % 2)
    assert job.start("a").exit_code() == 0
