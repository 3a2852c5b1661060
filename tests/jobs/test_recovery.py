"""A job trains through the loss of a worker or a node, and ends with the bits of an undisturbed run."""

import os
import re
import signal

import pytest

from phalanx_train.protocol.records import Phase
from tests.conftest import STEPS
from tests.harness.machine import eventually


def launch(job, spares="c", **flags):
    job.configure("train.py", STEPS, **{"nnodes": 2, "nproc_per_node": 2, "snapshot_every": 1} | flags)
    return job.gang("ab", spares)


def ranks_by_node(job, epoch):
    points = job.points.seen("start", epoch=epoch)
    return {node: sorted(p.rank for p in points if p.node == node) for node in {p.node for p in points}}


def steps_redone(job):
    steps = [point.step for point in job.points.seen("step", rank=0)]
    return len(steps) - len(set(steps))


def assert_success(job, undisturbed, *nodes):
    assert [node.exit_code() for node in nodes] == [0] * len(nodes)
    assert job.digests() == undisturbed


def test_a_killed_worker_costs_one_restart_and_no_bit(job_on_either_store, undisturbed):
    job = job_on_either_store
    hold = job.points.hold("step", epoch=1, step=10, rank=3)
    a, b, c = launch(job)
    job.warm(c)
    os.kill(hold.reached().pid, signal.SIGKILL)

    assert_success(job, undisturbed, a, b, c)
    assert ranks_by_node(job, 2) == ranks_by_node(job, 1) == {"a": [0, 1], "b": [2, 3]}
    assert steps_redone(job) <= 2
    assert {point.restarts for point in job.points.seen("finished")} == {1}
    (restored,) = {point.step for point in job.points.seen("restored", epoch=2)}
    for node in (a, b):
        (line,) = node.lines("recover")
        assert re.search(
            rf"recovered in [\d.]+ s: RRP epoch 2 from step {restored}, [012] steps? lost, restart count 1; "
            rf"cause: {job.named('b')}: rank 3 was killed by SIGKILL "
            r"\[stop [\d.]+, plan [\d.]+, start [\d.]+, restore [\d.]+, first step [\d.]+\]$",
            line,
        )


def test_a_spare_takes_a_killed_nodes_ranks_and_no_restart_is_counted(job_on_either_store, undisturbed):
    job = job_on_either_store
    # Step 7 is the last of the loader's first pass, so the restore lands on or beside that edge.
    hold = job.points.hold("step", epoch=1, step=8, rank=2)
    a, b, c = launch(job, max_restarts=0, lease_ttl=60, log_dir=job.folder / "logs", redirects=1)
    job.warm(c)
    hold.reached()
    b.kill()

    assert_success(job, undisturbed, a, c)
    assert ranks_by_node(job, 2) == {"a": [0, 1], "c": [2, 3]}
    assert steps_redone(job) <= 2
    assert f"cause: {job.named('b')}: the node died" in c.says("recovered")
    assert len(list(job.folder.glob("logs/*/attempt_*/0/stdout.log"))) == 4, "each node keeps each epoch's logs"


@pytest.mark.slow
def test_a_replacement_that_dies_before_it_has_loaded_is_replaced_in_turn(job_on_either_store, undisturbed):
    job = job_on_either_store
    first = job.points.hold("step", epoch=1, step=12, rank=2)
    second = job.points.hold("build", epoch=2, rank=3)
    a, b, c = launch(job, lease_ttl=3)
    job.warm(c)
    first.reached()
    b.kill()
    second.reached()
    c.kill()
    job.until(lambda view: view.job.phase is Phase.WAITING, "the job to wait for a spare")
    assert f"no spare can replace {job.named('c')}" in a.says("waiting: no spare")
    d = job.start("d")

    assert_success(job, undisturbed, a, d)
    assert not job.points.seen("restored", epoch=2)
    assert ranks_by_node(job, 3) == {"a": [0, 1], "d": [2, 3]}
    assert steps_redone(job) <= 2


@pytest.mark.slow
def test_a_replacement_that_dies_while_it_fetches_is_replaced_in_turn(job_on_either_store, undisturbed):
    job = job_on_either_store
    hold = job.points.hold("step", epoch=1, step=12, rank=2)
    job.configure("train.py", STEPS, nnodes=2, nproc_per_node=2, snapshot_every=1, lease_ttl=60, rdzv_conf="is_host=0")
    # Too small to replace anyone, this one serves the store and runs the engine while the only source stands still.
    host = job.start("h", "--nproc-per-node=1", "--node-rank=9", "--rdzv-conf=is_host=1", "--no-warm-start")
    a, b, c = (job.start(name, f"--node-rank={rank}") for name, rank in (("a", 0), ("b", 1), ("c", 9)))
    job.warm(c)
    hold.reached()
    c.freeze()
    b.kill()
    job.until(lambda view: view.job.phase is Phase.WAITING and job.named("h") in view.job.engines, "Waiting")
    a.freeze()
    c.thaw()
    job.points.wait("start", 2, epoch=2, node="c")
    assert job.view().job.phase is Phase.RESTORE
    c.kill()
    a.thaw()
    d = job.start("d")

    assert_success(job, undisturbed, a, d, host)
    assert ranks_by_node(job, 3) == {"a": [0, 1], "d": [2, 3]}
    assert steps_redone(job) <= 2


@pytest.mark.parametrize("victim", [pytest.param("worker", marks=pytest.mark.campaign), "node"])
def test_a_fault_before_the_first_seal_restores_the_start(job_on_either_store, undisturbed, victim):
    job = job_on_either_store
    hold = job.points.hold("step", epoch=1, step=1, rank=2)
    a, b, c = launch(job)
    job.warm(c)
    held = hold.reached()
    assert not job.view().seals
    b.kill() if victim == "node" else os.kill(held.pid, signal.SIGKILL)

    assert_success(job, undisturbed, a, c)
    assert {point.step for point in job.points.seen("restored", epoch=2)} == {0}
    assert ranks_by_node(job, 2) == {"a": [0, 1], "c" if victim == "node" else "b": [2, 3]}
    assert "epoch 2 from the start" in a.says("recovered")


@pytest.mark.slow
def test_a_resume_is_exact_from_every_step_while_the_spare_disturbs_nothing(job, undisturbed):
    holds = [job.points.hold("step", epoch=step - 1, step=step, rank=step % 4) for step in range(2, 17)]
    a, b, c = launch(job)
    job.warm(c)
    for step, hold in enumerate(holds, start=1):
        victim = hold.reached()
        job.sealed(step)
        os.kill(victim.pid, signal.SIGKILL)

    assert_success(job, undisturbed, a, b, c)
    assert [point.step for point in job.points.seen("restored", rank=0)] == list(range(16))
    assert {(point.epoch, point.restarts) for point in job.points.seen("finished")} == {(16, 15)}
    assert not job.points.seen("start", node="c")
    assert len(c.lines("standing by")) == 1


@pytest.mark.campaign
def test_the_default_cadence_and_cold_starts_resume_exactly_too(job, undisturbed):
    hold = job.points.hold("step", epoch=1, step=15, rank=1)
    a, b = launch(job, spares="", snapshot_every="auto", no_warm_start=True)
    victim = hold.reached()
    job.sealed(1)
    os.kill(victim.pid, signal.SIGKILL)

    assert_success(job, undisturbed, a, b)
    (restored,) = {point.step for point in job.points.seen("restored", epoch=2)}
    assert restored >= 1


def test_a_job_on_three_etcd_members_survives_rank_zeros_node_and_the_leader(etcd_of_three, make_job, undisturbed):
    job = make_job(etcd_of_three.endpoint)
    first = job.points.hold("step", epoch=1, step=5, rank=0)
    second = job.points.hold("step", epoch=2, step=10, rank=0)
    last = job.points.hold("step", epoch=2, step=18, rank=3)
    a, b, c = launch(job)
    job.warm(c)
    first.reached()
    a.kill()
    second.reached()
    job.sealed(9)  # or it could be this seal that waits out the election, and step 10 would be passed over
    etcd_of_three.kill(etcd_of_three.leader())
    second.release()
    victim = last.reached()
    job.sealed(10)
    assert job.view().job.epoch == 2, "losing the leader must cost no epoch"
    os.kill(victim.pid, signal.SIGKILL)

    assert_success(job, undisturbed, b, c)
    assert ranks_by_node(job, 2) == ranks_by_node(job, 3) == {"c": [0, 1], "b": [2, 3]}


@pytest.mark.parametrize("whole", [True, False], ids=["node", "agent alone"])
def test_a_frozen_node_is_replaced_and_comes_back_as_a_spare(job_on_either_store, undisturbed, whole):
    job = job_on_either_store
    frozen_at = job.points.hold("step", epoch=1, step=6, rank=2)
    later = job.points.hold("step", epoch=2, step=9)
    a, b, c = launch(job, lease_ttl=3)
    job.warm(c)
    zombies = [frozen_at.reached().pid, job.points.seen("start", rank=3)[0].pid]
    job.sealed(5)
    b.freeze(whole)
    frozen_at.release()  # so that the zombies go on to snapshot step 6
    later.reached(4)
    before = job.sealed(8)
    b.thaw()

    b.says("standing by as a spare")
    after = job.until(lambda view: job.named("b") in view.live, "the node to register again")
    assert after.seals == before.seals and {seal.checkpoint.epoch for seal in after.seals} == {2}
    assert (after.job.epoch, after.job.members) == (2, before.job.members)
    assert not set(zombies) & {process.pid for process in job.processes()}

    # The next recovery has every vault list its shards, and needs the spare that came back.
    spare_again = job.points.hold("restored", epoch=3)
    c.kill()
    spare_again.reached(4)
    holdings = job.view().live[job.named("a")].holdings
    assert all(held.checkpoint.epoch == 2 or held.checkpoint.step <= 5 for held in holdings)
    spare_again.release()
    assert_success(job, undisturbed, a, b)
    assert ranks_by_node(job, 3) == {"a": [0, 1], "b": [2, 3]}
    assert "the node fell silent" in a.says("recovered")


def test_a_lone_member_keeps_its_replicas_on_a_spare(etcd, make_job, undisturbed):
    job = make_job(etcd.endpoint)
    start = job.points.hold("restored", epoch=1)
    hold = job.points.hold("step", epoch=1, step=9, rank=0)
    job.configure("train.py", STEPS, nnodes=1, nproc_per_node=4, snapshot_every=1)
    a, b = job.gang("a", spares="b")
    job.until(lambda view: view.job.keepers, "the spare to become a keeper")
    start.release()
    hold.reached()
    a.kill()

    assert_success(job, undisturbed, b)
    assert min(point.step for point in job.points.seen("restored", epoch=2)) >= 7
    assert "an unknown number of steps lost" in b.says("recovered")


@pytest.mark.campaign
def test_a_spare_that_comes_after_the_seal_fetches_it(etcd, make_job):
    job = make_job(etcd.endpoint)
    hold = job.points.hold("step", epoch=1, step=7)
    job.configure("count.py", 8, snapshot_every=5, no_warm_start=True)
    a = job.start("a")
    hold.reached()
    job.sealed(5)
    b = job.start("b")
    sealed = {path.read_bytes() for path in a.shard_buffers()}
    eventually(lambda: {path.read_bytes() for path in b.shard_buffers()} == sealed, "the spare's copy")
    a.kill()

    assert b.exit_code() == 0
    assert [point.step for point in job.points.seen("restored")] == [0, 5]
