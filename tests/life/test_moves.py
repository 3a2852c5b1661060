"""Planned moves, none of which may redo a step."""

import json
import os
import signal
import textwrap
from collections import Counter

import pytest

from phalanx_train.protocol.records import Phase, Standing
from tests.conftest import STEPS
from tests.harness.job import SCRIPTS


def steps_of(job, rank=0):
    return [point.step for point in job.points.seen("step", rank=rank)]


def release_once_named(job, hold):
    job.until(lambda view: view.job.move and view.job.move.step, "the step of the move")
    hold.release()


def gang_of(view):
    return "".join(member.node[0] for member in view.job.members)


def test_a_drain_and_a_spot_notice_redo_no_step_and_the_node_comes_back_as_a_spare(etcd, make_job, undisturbed):
    job = make_job(etcd.endpoint)
    draining, leaving, last = (job.points.hold("step", step=step, rank=1) for step in (5, 11, 17))
    job.configure("train.py", STEPS, nnodes=2, nproc_per_node=2, snapshot_every=1000)
    a, b = job.gang("ab")
    draining.reached()
    before = job.until(lambda view: view.job.phase is Phase.RUN and len(view.job.engines) == 2, "the job to run")
    refused = job.operate("drain", job.named("b"))
    assert refused.returncode == 1 and "has nowhere to go" in refused.stderr
    assert job.view().revision == before.revision

    c = job.start("c")
    c.says("standing by")
    assert job.operate("drain", job.named("b"), "--no-wait").returncode == 0
    release_once_named(job, draining)
    assert f"0 steps lost, restart count 0; cause: {job.named('b')}: the node is drained" in c.says("epoch 2 from")
    leaving.reached()
    assert b.running and job.operate("drain", job.named("c")).returncode == 1, "a drained node is no spare"

    assert "may be used again" in job.operate("drain", job.named("b"), "--undo").stdout
    a.agent.terminate()
    release_once_named(job, leaving)
    assert a.exit_code() == 75 and a.lines("the job goes on without this node")
    back = job.start("a")
    back.says("standing by")
    last.release()
    assert [node.exit_code() for node in (back, b, c)] == [0, 0, 0]
    assert c.lines("succeeded in RRP epoch 3, restart count 0")
    assert all(steps_of(job, rank) == list(range(1, STEPS + 1)) for rank in range(4))
    assert job.digests() == undisturbed


@pytest.mark.slow
def test_a_job_goes_from_three_nodes_to_two_and_back_and_waits_below_its_minimum(etcd, make_job):
    job = make_job(etcd.endpoint)
    job.configure("elastic.py", nnodes="2:3", snapshot_every=5, lease_ttl=2, cold_dir=job.folder / "cold")
    a, b, c = job.gang("abc")
    job.sealed(5)
    b.kill()
    job.points.wait("step", 2, epoch=2)

    d = job.start("d")
    assert "0 steps lost" in d.says("the job grows from 2 to 3 nodes [")
    assert "the job goes on with 2 nodes" in job.operate("drain", job.named("a")).stdout
    job.points.wait("restored", 2, epoch=4)
    c.kill()
    assert f"{job.named('a')} is drained" in d.says("waiting: no spare can replace")
    job.operate("drain", job.named("a"), "--undo")
    job.points.hold("step", epoch=5).release("end")

    assert (a.exit_code(), d.exit_code()) == (0, 0)
    restored = job.points.seen("restored")
    assert Counter((point.epoch, point.world) for point in restored) == {
        (1, 3): 3,
        (2, 2): 2,
        (3, 3): 3,
        (4, 2): 2,
        (5, 2): 2,
    }
    for point in restored[3:]:
        saved = [each for each in job.points.seen("step", step=point.step) if each.epoch < point.epoch]
        assert point.digest == saved[-1].digest
    assert d.lines("is in the cold tier") + a.lines("is in the cold tier")


@pytest.mark.campaign
def test_a_job_that_stops_before_a_seal_at_its_new_size_leaves_the_old_one_whole_in_the_cold_tier(job):
    hold = job.points.hold("step", epoch=1, step=6)
    shrunk = job.points.hold("restored", epoch=2)
    job.configure("elastic.py", nnodes="2:3", snapshot_every=5, cold_dir=job.folder / "cold", shutdown_timeout=1)
    a, b, c = job.gang("abc")
    hold.reached(3)
    job.sealed(5)
    c.kill()
    shrunk.reached(2)
    a.agent.send_signal(signal.SIGINT)
    assert (a.exit_code(), b.exit_code()) == (1, 1)
    (checkpoint,) = (job.folder / "cold").glob("step-*")
    assert len(json.loads((checkpoint / "manifest.json").read_text())["shards"]) == 3


@pytest.mark.slow
def test_a_signal_to_every_process_stops_the_job_although_it_has_a_spare_and_lets_a_handler_save(etcd, make_job):
    job = make_job(etcd.endpoint)
    (job.folder / "train.py").write_text(
        textwrap.dedent(f"""
        import os, signal, sys, torch, phalanx_train
        sys.path.append({str(SCRIPTS)!r})
        from probe import point
        state = phalanx_train.State(weights=torch.ones(1))
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM] * (os.environ["RANK"] == "0"))
        point("training")
        signal.sigwait([signal.SIGTERM] if os.environ["RANK"] == "0" else [signal.SIGALRM])
        state.commit()  # which raises if the epoch has been fenced
        point("saved")
        """)
    )
    job.configure(job.folder / "train.py", nnodes=2, no_warm_start=True, snapshot_every=9)
    a, b, c = job.gang("ab", spares="c")
    job.points.wait("training", 2)
    c.says("standing by")
    b.agent.terminate()
    os.kill(job.points.seen("training", rank=1)[0].pid, signal.SIGTERM)
    job.until(lambda view: view.leavers, "the notice")
    a.agent.terminate()
    c.agent.terminate()
    assert [node.exit_code() for node in (a, b, c)] == [1, 1, 1]
    assert a.says("the job was stopped by SIGTERM") and job.points.seen("saved")
    assert not job.points.seen("training", epoch=2)


def test_without_a_state_the_leaving_nodes_workers_get_the_signal_at_once_and_no_restart_is_counted(job):
    (job.folder / "train.py").write_text(
        textwrap.dedent(f"""
        import os, signal, sys
        sys.path.append({str(SCRIPTS)!r})
        from probe import point
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        point("start")
        if os.environ["PHALANX_EPOCH"] == "1":
            signal.sigwait([signal.SIGTERM])
            point("signalled")
        """)
    )
    job.configure(job.folder / "train.py", nnodes=2, no_warm_start=True)
    saving = job.points.hold("signalled", node="b")
    a, b, c = job.gang("ab", spares="c")
    job.points.wait("start", 2)
    c.says("standing by")
    b.agent.terminate()
    assert job.points.wait("signalled")[0].node == "b"
    saving.release()
    assert [node.exit_code() for node in (a, c)] == [0, 0] and b.exit_code() in (0, 75)
    assert {point.node for point in job.points.seen("start", epoch=2, restarts=0)} == {"a", "c"}


@pytest.mark.campaign
def test_a_leaving_node_whose_step_never_ends_is_gone_within_the_shutdown_timeout(job):
    hold = job.points.hold("step", epoch=1, step=4)
    job.points.hold("step", epoch=2, step=5)
    job.configure("count.py", 5, nnodes=2, snapshot_every=3, shutdown_timeout=4, no_warm_start=True)
    _, b, c = job.gang("ab", spares="c")
    hold.reached(2)
    job.sealed(3)
    c.says("standing by")
    b.agent.terminate()
    assert b.exit_code() == 75
    assert "from step 3" in c.says("restart count 0")


def test_a_straggler_is_replaced_and_defrag_then_moves_the_job_into_one_rack(etcd, make_job):
    job = make_job(etcd.endpoint)
    job.points.hold("restored", node="b").release("dawdle")
    job.configure("elastic.py", nnodes=2, snapshot_every=1000, replace_stragglers=True)
    a, b = (job.start(name, f"--node-rank={rank}", "--topology-path=r1") for rank, name in enumerate("ab"))
    assert "rank 1 takes 0.2" in b.says("straggler: ")
    assert gang_of(job.view()) == "ab" and not a.lines("straggler")

    c = job.start("c", "--topology-path=r2")
    assert "the node is slow (rank 1" in c.says("0 steps lost")
    assert job.view().concerns[job.named("b")].standing is Standing.SLOW
    assert "no running job" in job.operate("defrag").stdout

    job.operate("drain", job.named("b"), "--undo")
    job.points.hold("step", epoch=3).release("end")
    assert "would move 1 ranks" in job.operate("defrag", "--dry-run").stdout and job.view().job.epoch == 2
    moved = json.loads(job.operate("defrag", "--json").stdout)
    assert (moved["to"], moved["nodes"]) == ("r1", [job.named("a"), job.named("b")])
    assert [node.exit_code() for node in (a, b, c)] == [0, 0, 0]
    assert steps_of(job) == list(range(1, len(steps_of(job)) + 1))


@pytest.mark.slow
def test_rails_choose_the_spare_and_the_job_tightens_by_itself(etcd, make_job, undisturbed, tmp_path):
    job = make_job(etcd.endpoint)
    places = {"a": ("r1", "nic[0-1]"), "b": ("r1", "nic[0-1]"), "x": ("r2", "nic[2-3]"), "y": ("r3", "nic[0-1]")}
    nodes = {job.named(name): {"path": path, "rails": rails} for name, (path, rails) in places.items()}
    (topology := tmp_path / "topology.json").write_text(json.dumps({"gpus": 2, "nodes": nodes}))
    first, second = job.points.hold("step", step=4, epoch=1), job.points.hold("step", step=10, epoch=2)
    job.configure("train.py", STEPS, nnodes=2, nproc_per_node=2, snapshot_every=1, topology=topology)
    a, b, x, y = job.gang("ab", "xy")
    first.reached()
    job.until(lambda view: len(view.live) == 4, "the spares")
    b.kill()
    second.reached()
    assert gang_of(job.view()) == "ay"

    back = job.start("b")
    release_once_named(job, second)
    assert "the job is defragmented, from the cluster into r1" in back.says("0 steps lost")
    assert [node.exit_code() for node in (a, back, x, y)] == [0] * 4
    assert job.digests() == undisturbed
