"""Survivors keep their processes, no set-up is run twice, and the job ends with the bits of an undisturbed run."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.harness.job import SCRIPTS
from tests.harness.machine import eventually, tool
from tests.harness.releases import needs_fsdp_on_cpu
from tests.in_place.jobs import GRIDS, STEPS, assert_exact, launch, pids, set_ups, stayed


def with_needs(kind):
    return pytest.param(kind, marks=[needs_fsdp_on_cpu] * (kind in ("fsdp", "tp")))


@pytest.mark.slow(but=["ddp"])
@pytest.mark.parametrize("kind", [with_needs(kind) for kind in GRIDS])
def test_survivors_stay_through_a_dead_worker_and_a_dead_node(make_job, etcd, bits_of, kind):
    job, bits = make_job(etcd.endpoint), bits_of(kind, **GRIDS[kind])
    first = job.points.hold("backward", epoch=1, step=5, rank=1)
    second = job.points.hold("step", epoch=2, step=9, rank=3)
    a, b, c = launch(job, kind, "workers", spares="c", lease_ttl=60, **GRIDS[kind])
    c.says("standbys have run the set-up")
    job.kill_worker(first, sealed=3)
    second.reached()
    b.kill()

    assert_exact(job, bits, a, c)
    assert {rank for rank, pid in pids(job, 2).items() if pid == pids(job, 1)[rank]} == {0, 2, 3}
    assert stayed(job) == {0} and pids(job)[1] == pids(job, 2)[1]
    assert set_ups(job) == {"a": 2, "b": 2, "c": 2}
    after_worker, after_node = a.lines("recovered")
    assert after_worker.endswith("; rank 0 stayed; rank 1 came from a standby, since it was killed by SIGKILL")
    assert after_node.endswith("; ranks 0, 1 stayed")
    assert c.says("recovered").endswith("; ranks 2, 3 came from a standby")
    assert "Traceback" not in a.log + c.log


@pytest.mark.slow
def test_under_torchrun_the_decorator_changes_nothing(job, bits_of):
    flags = ["--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=4"]
    node = job.launch("torchrun", [tool("torchrun"), *flags, SCRIPTS / "in_place.py", STEPS, "ddp"])
    assert_exact(job, bits_of("ddp"), node)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["ddp", with_needs("fsdp")])
def test_with_no_checkpoint_survivors_begin_again_from_the_set_ups_weights(job, bits_of, kind):
    hold = job.points.hold("step", epoch=1, step=6, rank=2)
    nodes = launch(job, kind, snapshot_every=100)
    job.kill_worker(hold)

    assert_exact(job, bits_of(kind), *nodes)
    assert {point.step for point in job.points.seen("restored", epoch=2)} == {0}
    assert stayed(job) == {0, 1, 3}


@pytest.mark.slow
@pytest.mark.parametrize("flags", [{}, {"no_warm_start": True}], ids=["warm", "cold"])
def test_workers_stay_however_they_were_started(job, bits_of, flags):
    hold, job.fork = job.points.hold("step", epoch=1, step=6, rank=2), False
    (node,) = launch(job, members="a", nproc_per_node=4, **flags)
    job.kill_worker(hold, sealed=3)

    assert_exact(job, bits_of("ddp"), node)
    assert stayed(job) == {0, 1, 3} and set_ups(job) == {"a": 4}
    assert not node.lines("cold")


@pytest.mark.slow
def test_a_member_whose_workers_cannot_fork_has_one_standby_for_all_of_them(job, bits_of):
    hold = job.points.hold("step", epoch=1, step=6, rank=2)
    (node,) = launch(job, "ddp", "no-fork", members="a", nproc_per_node=4, log_dir=job.folder / "logs", redirects=3)
    standby = job.points.wait("has set up", 5)[-1]
    assert standby.policy in (os.SCHED_IDLE, os.SCHED_BATCH)
    again = job.points.hold("step", epoch=2, step=8, rank=2)
    job.kill_worker(hold, sealed=3)
    assert again.reached().pid == standby.pid and os.sched_getscheduler(standby.pid) == os.SCHED_OTHER
    for pid in pids(job, 2).values():
        assert "/attempt_1/" in os.readlink(f"/proc/{pid}/fd/1")
    again.release()

    assert_exact(job, bits_of("ddp"), node)
    assert stayed(job) == {0, 1, 3}


@pytest.mark.slow
@pytest.mark.parametrize("kind", [with_needs(kind) for kind in GRIDS if kind != "compiled"])
def test_a_drain_repeats_no_step_and_frees_the_node(job, bits_of, kind):
    hold, later = job.points.hold("step", epoch=1, step=6), job.points.hold("step", epoch=2, step=STEPS, rank=0)
    a, _, c = launch(job, kind, spares="c", **GRIDS[kind])
    c.says("standbys have run the set-up")
    hold.reached(4)  # or one pipeline would run to its end
    with ThreadPoolExecutor() as pool:
        drain = pool.submit(job.operate, "drain", job.named("b"))
        a.says("handing over")
        hold.release()
        assert drain.result().returncode == 0
    later.reached()
    eventually(lambda: not any(psutil.pid_exists(pids(job, 1)[rank]) for rank in (2, 3)), "the drained node's workers")
    later.release()

    assert_exact(job, bits_of(kind, **GRIDS[kind]), a, c)
    assert stayed(job) == {0, 1} and set_ups(job)["c"] == 2
    assert len(job.points.seen("step", rank=0)) == STEPS


@pytest.mark.slow
@pytest.mark.parametrize("habit", ["none", "reads-size"])
def test_survivors_stay_through_a_resize_unless_their_set_up_read_the_size(make_job, habit):
    def resized(job, *habits, **env):
        hold = job.points.hold("step", epoch=1, step=6, rank=3)
        job.env = env
        a, b = launch(job, "ddp", *habits, nnodes="1:2", lease_ttl=60)
        hold.reached()
        job.sealed(5)
        b.kill()
        assert a.exit_code() == 0
        assert {(point.step, point.world) for point in job.points.seen("restored", epoch=2)} == {(5, 2)}
        return a

    job, anew = make_job(), make_job()
    line = resized(job, habit).says("recovered")
    resized(anew, "group")
    assert job.digests() == anew.digests() and not stayed(anew)
    if habit == "none":
        assert stayed(job) == {0, 1}
    else:
        assert line.endswith("ranks 0, 1 started anew, since its set-up read WORLD_SIZE, which was 4 and is now 2")


@pytest.mark.slow
def test_a_standby_that_asks_for_its_rank_waits_until_it_has_one(job, bits_of):
    hold = job.points.hold("step", epoch=1, step=6, rank=3)
    a, b, c = launch(job, "ddp", "reads-rank", spares="c", lease_ttl=60)
    job.points.wait("set-up", 2, node="c")
    hold.reached()
    assert not job.points.seen("has set up", node="c")
    b.kill()

    assert_exact(job, bits_of("ddp"), a, c)
    assert stayed(job) == {0, 1} and set_ups(job)["c"] == 2


@pytest.mark.slow
@pytest.mark.parametrize("place", ["leaving", "entered", "restored"])
def test_a_second_fault_while_leaving_or_entering_is_survived(job, bits_of, place):
    first, late = (job.points.hold("step", epoch=1, step=6, rank=rank) for rank in (3, 0))
    second = job.points.hold(place, epoch=1 if place == "leaving" else 2, rank=0)
    a, b = launch(job)
    late.reached()
    job.kill_worker(first)
    job.until(lambda view: view.job.over >= 1, "the end of the epoch")
    late.release()
    os.kill(second.reached().pid, signal.SIGKILL)

    assert_exact(job, bits_of("ddp"), a, b)
    assert 0 not in stayed(job) and set_ups(job) == {"a": 2, "b": 2}


@pytest.mark.slow
def test_a_survivor_does_not_wait_for_a_message_that_was_cut_off(job, bits_of):
    job.points.hold("sending", epoch=1, step=6).release("die in the middle")
    a, b = launch(job, "ddp", "cut")

    assert_exact(job, bits_of("ddp"), a, b)
    assert stayed(job) == {0, 1, 2}


@pytest.mark.slow
def test_a_worker_that_is_still_in_its_set_up_goes_on_with_it(job, bits_of):
    slow = job.points.hold("has set up", rank=0)
    victim = job.points.hold("has set up", epoch=1, rank=3)
    others = [job.points.hold("has set up", epoch=1, rank=rank) for rank in (1, 2)]
    a, b = launch(job, max_restarts=1)
    for hold in (slow, *others):
        hold.reached()
    job.kill_worker(victim)
    job.points.wait("has set up", epoch=2, rank=3)
    for hold in (slow, *others):
        hold.release()

    assert_exact(job, bits_of("ddp"), a, b)
    assert set_ups(job) == {"a": 2, "b": 3}


@pytest.mark.slow
def test_the_recovery_line_names_standbys_that_train_before_a_busy_zygote_has_answered(job, bits_of):
    hold = job.points.hold("step", epoch=1, step=6, rank=3)
    a, b, c = launch(job, spares="c", lease_ttl=60)
    c.says("standbys have run the set-up")
    hold.reached()
    (zygote,) = c.agent.children()
    zygote.suspend()
    b.kill()
    line = c.says("recovered")
    zygote.resume()

    assert line.endswith("; ranks 2, 3 came from a standby")
    assert_exact(job, bits_of("ddp"), a, c)
