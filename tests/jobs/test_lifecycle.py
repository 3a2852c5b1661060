"""How a job starts, restarts and ends."""

import signal
import time

import pytest

from phalanx_train.protocol.records import Phase
from tests.harness.machine import eventually


def test_an_unmodified_script_restarts_warm_with_one_count_and_a_late_rank_still_joins(job_on_either_store):
    job = job_on_either_store
    crash = job.points.hold("formed", epoch=1, rank=3)
    late = job.points.hold("start", epoch=2, rank=1)
    job.configure("plain.py", "litter", nnodes=2, nproc_per_node=2, max_restarts=1, shutdown_timeout=1)
    a, b = job.gang("ab")
    crash.reached()
    first_epoch = {point.pid for point in job.points.seen("start")}
    orphans = [child for process in job.processes() if process.pid in first_epoch for child in process.children()]
    crash.release("crash")
    job.points.wait("start", 4, epoch=2)
    assert len(orphans) == 4 and not any(orphan.is_running() for orphan in orphans)
    time.sleep(1.5)  # the delay that the test is about
    late.release()

    assert (a.exit_code(), b.exit_code()) == (0, 0)
    assert [(point.restarts, point.total) for point in job.points.seen("finished")] == [(1, 10)] * 4
    assert a.lines("succeeded in RRP epoch 2, restart count 1") and b.lines("succeeded in RRP epoch 2, restart count 1")
    starts = job.points.seen("start")
    assert len({(point.epoch, point.master_port) for point in starts}) == len({p.master_port for p in starts}) == 2
    assert len({draw for point in starts for draw in point.draws}) == 3 * 8, "forks must not share random state"


def test_a_crash_of_a_script_without_a_state_is_every_agents_verdict(job):
    crash = job.points.hold("start", rank=1)
    job.configure("plain.py", nnodes=2, no_warm_start=True)
    nodes = job.gang("ab", spares="c")
    nodes[2].says("standing by")
    crash.release("crash")

    for node in nodes:
        assert node.exit_code() == 1
        assert f"{job.named('b')}: rank 1 exited with code 1" in node.says("the job failed in RRP epoch 1")


def test_a_script_that_always_crashes_is_given_up_after_three_tries(job):
    job.points.hold("restored").release("crash")
    job.configure("count.py", 5)
    node = job.start("a")
    assert node.exit_code() == 1
    assert "3 failures in a row with no new checkpoint sealed" in node.says("the job failed in RRP epoch 3")


@pytest.mark.campaign
def test_a_resumed_job_keeps_to_its_planned_snapshots_so_a_bug_at_one_step_is_given_up(job):
    job.points.hold("step", step=9).release("crash")
    first = job.points.hold("step", epoch=1, step=2)
    job.configure("count.py", 20)
    node = job.start("a")
    job.sealed(1)
    first.release()
    assert node.exit_code() == 1
    assert [point.step for point in job.points.seen("restored")] == [0, 1, 1, 1]


@pytest.mark.campaign
def test_a_spare_that_serves_the_store_goes_on_serving_after_a_signal(job):
    hold = job.points.hold("formed")
    job.configure("plain.py", no_warm_start=True)
    host, member = job.start("h", "--node-rank=9", "--rdzv-conf=is_host=1"), job.start("a", "--rdzv-conf=is_host=0")
    hold.reached()
    host.says("standing by")
    host.agent.terminate()
    host.says("serving the store until the job ends")
    hold.release()
    assert (member.exit_code(), host.exit_code()) == (0, 1)


def test_a_signal_to_a_member_stops_the_job_and_one_to_a_spare_does_not(job):
    hold = job.points.hold("formed")
    job.configure("plain.py", nnodes=2, no_warm_start=True)
    a, b, c = job.gang("ab", spares="c")
    hold.reached(2)
    c.says("standing by")
    c.agent.terminate()
    assert c.exit_code() == 1
    view = job.until(lambda view: len(view.live) == 2, "the spare to leave")
    assert (view.job.epoch, view.job.phase) == (1, Phase.RUN)

    b.agent.send_signal(signal.SIGINT)
    assert (a.exit_code(), b.exit_code()) == (1, 1)
    assert f"stopped by SIGINT to {job.named('b')}" in a.says("the job was")


@pytest.mark.parametrize("victim", ["agent", pytest.param("zygote", marks=pytest.mark.campaign)])
def test_nothing_outlives_a_killed_agent_or_zygote(job, victim):
    hold = job.points.hold("formed", epoch=1)
    job.configure("plain.py", "litter", nproc_per_node=2, max_restarts=1)
    node = job.start("a")
    hold.reached(2)
    below = node.agent.children(recursive=True)
    assert len(below) == 5
    (node.agent if victim == "agent" else node.agent.children()[0]).kill()

    assert node.exit_code() == (-signal.SIGKILL if victim == "agent" else 0)
    eventually(lambda: not job.processes(), "every process to end")


@pytest.mark.slow
def test_an_id_can_be_launched_again_and_its_epochs_go_on_rising(etcd, make_job):
    job = make_job(etcd.endpoint)
    hold = job.points.hold("step", epoch=1, step=3)
    job.configure("count.py", 4, snapshot_every=1, no_warm_start=True, lease_ttl=2)
    killed = job.start("a")
    hold.reached()
    job.sealed(2)
    killed.kill()

    for name in "ab":
        node = job.start(name)
        assert node.exit_code() == 0
        assert node.lines("the job runs from the start")
    assert [(point.epoch, point.step) for point in job.points.seen("restored")] == [(1, 0), (2, 0), (3, 0)]


@pytest.mark.campaign
def test_a_spare_that_two_jobs_share_goes_to_one_and_then_to_the_other(etcd, make_job):
    jobs, shared = [make_job(etcd.endpoint), make_job(etcd.endpoint)], []
    holds = [job.points.hold("formed") for job in jobs]
    for job, hold in zip(jobs, holds, strict=True):
        job.configure("plain.py", no_warm_start=True, lease_ttl=2)
        job.start("a")
        hold.reached()
        shared.append(job.start("s", f"--node-id={jobs[0].named('s')}"))
    for spare in shared:
        spare.says("standing by")

    jobs[0].nodes[0].kill()
    jobs[0].points.wait("formed", epoch=2)
    jobs[1].nodes[0].kill()
    assert f"other jobs own {jobs[0].named('s')}" in shared[1].says("waiting: no spare")
    shared[0].kill()  # so that no agent of the first job is left to free its claim
    holds[1].release()
    assert shared[1].exit_code() == 0
