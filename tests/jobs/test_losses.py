"""Damaged and lost copies, torn snapshots, and a store that goes away."""

import os
import signal

import pytest

from phalanx_train.protocol.records import Phase


def standing_at_step_4(job, spares="", **flags):
    """Two nodes of one rank each, with step 3 sealed and nothing under way."""
    hold = job.points.hold("step", epoch=1, step=4)
    job.configure("count.py", 6, **{"nnodes": 2, "snapshot_every": 1, "no_warm_start": True} | flags)
    nodes = job.gang("ab", spares)
    hold.reached(2)
    job.sealed(3)
    job.until(lambda view: len(view.live) == len(nodes), "every node to join")
    return hold, *nodes


def corrupt(node):
    for path in node.shard_buffers():
        with open(path, "r+b") as buffer:
            buffer.seek(100_000)
            buffer.write(b"\x01")


def test_a_corrupt_copy_is_detected_and_the_other_is_used(job_on_either_store):
    job = job_on_either_store
    hold, a, b = standing_at_step_4(job)
    corrupt(b)
    job.kill_worker(hold)

    assert (a.exit_code(), b.exit_code()) == (0, 0)
    assert b.lines("this node's copy of rank 1's shard of step 3 is corrupt")
    assert [point.step for point in job.points.seen("restored", epoch=2)] == [3, 3]


def test_when_every_copy_is_corrupt_the_job_stops_and_says_so(job):
    hold, a, b = standing_at_step_4(job)
    corrupt(a)
    corrupt(b)
    job.kill_worker(hold)

    for node in (a, b):
        assert node.exit_code() == 75
        assert "the checkpoint is lost: no live node has a good copy" in node.says("the job failed")
    assert {point.epoch for point in job.points.seen("restored")} == {1}


def test_when_every_holder_of_a_shard_dies_the_job_stops_and_says_so(job_on_either_store):
    job = job_on_either_store
    _, a, b, c = standing_at_step_4(job, spares="c", replicas=1)
    b.kill()

    for node in (a, c):
        assert node.exit_code() == 75
        verdict = node.says("the job failed")
        assert "no live node has a good copy of the checkpoint of step 3 for rank 1" in verdict
        assert f"{job.named('b')}: the node died" in verdict
    assert not job.points.seen("start", epoch=2)


@pytest.mark.parametrize("fault", ["kill", pytest.param("freeze", marks=pytest.mark.campaign)])
def test_losing_the_embedded_stores_host_stops_the_job_and_says_so(job, fault):
    job.conf = "read_timeout=8"
    _, a, b, c = standing_at_step_4(job, spares="c")
    getattr(a, fault)()

    for node in (b, c):
        assert node.exit_code() == 75
        assert "lost the embedded store's host" in node.says("error")


def test_a_snapshot_torn_by_a_kill_is_never_sealed_and_holds_nothing_up(job_on_either_store):
    job = job_on_either_store
    torn = job.points.hold("mid-snapshot", epoch=1, step=4, rank=1)
    resumed = job.points.hold("restored", epoch=2)
    job.configure("count.py", 9, nnodes=2, snapshot_every=1, no_warm_start=True)
    a, b = job.gang("ab")
    job.kill_worker(torn)

    assert resumed.reached(2).step == 3
    assert [seal.checkpoint.step for seal in job.view().seals] == [3, 2]
    resumed.release()
    assert (a.exit_code(), b.exit_code()) == (0, 0)
    assert len(job.points.seen("mid-snapshot", epoch=2, rank=1)) == 6


@pytest.mark.slow
def test_workers_train_through_an_outage_that_expires_every_lease(etcd_of_three, make_job):
    job = make_job(etcd_of_three.endpoint)
    during, after = job.points.hold("step", step=20), job.points.hold("step", epoch=1, step=25)
    hold = job.points.hold("step", step=4)
    job.configure("count.py", 30, nnodes=2, snapshot_every=1, no_warm_start=True, lease_ttl=2)
    a, b = job.gang("ab")
    hold.reached(2)
    before = job.sealed(3)
    etcd_of_three.freeze(0, 1, 2)
    hold.release()
    during.reached(2)
    a.says("etcd does not answer")
    for node in (a, b):  # or a renewal could arrive in time
        node.freeze(whole=False)
    etcd_of_three.thaw(0, 1, 2)
    job.until(lambda view: not view.agents, "every lease to expire")
    for node in (a, b):
        node.thaw()

    job.until(lambda view: len(view.live) == 2, "both agents to register again")
    job.sealed(4)
    during.release()
    after.reached(2)
    view = job.sealed(20)
    assert (view.job.epoch, view.job.phase, view.job.members) == (1, Phase.RUN, before.job.members)
    os.kill(after.reached().pid, signal.SIGKILL)
    assert (a.exit_code(), b.exit_code()) == (0, 0)
    assert min(point.step for point in job.points.seen("restored", epoch=2)) >= 20


@pytest.mark.campaign
def test_a_full_etcd_pauses_seals_and_costs_nothing(etcd_of_three, make_job):
    job = make_job(etcd_of_three.endpoint)
    last = job.points.hold("finished")
    hold, a, b = standing_at_step_4(job)
    etcd_of_three.set_full(True)
    hold.release()
    last.reached(2)
    assert "seals pause" in a.says("database space exceeded")
    last.release()
    b.says("database space exceeded")
    etcd_of_three.set_full(False)

    assert (a.exit_code(), b.exit_code()) == (0, 0)
    assert a.lines("succeeded in RRP epoch 1")
