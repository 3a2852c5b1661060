"""Workers and nodes that neither die nor go on."""

import os
import signal
import textwrap
import time

import pytest

from phalanx_launcher.agent.watchdog import Silence
from phalanx_launcher.zygote.source import makes_state
from tests.conftest import STEPS
from tests.harness.job import SCRIPTS


def test_a_frozen_worker_an_endless_loop_and_a_frozen_node_each_recover_exactly(etcd, make_job, undisturbed):
    job = make_job(etcd.endpoint)
    frozen = job.points.hold("committed", epoch=1, step=4, rank=3)
    job.points.hold("step", epoch=2, step=9, rank=1).release("spin")
    silent = job.points.hold("committed", epoch=3, step=14, rank=2)
    job.configure("train.py", STEPS, nnodes=2, nproc_per_node=2, snapshot_every=2, lease_ttl=3, hang_timeout=6)
    a, b, c = job.gang("ab", spares="c")

    os.kill(frozen.reached().pid, signal.SIGSTOP)
    assert f"cause: {job.named('b')}: rank 3 is stopped" in a.says("epoch 2 from")
    assert b.lines("rank 3 | ") and not a.lines("rank 3 | ")

    assert f"cause: {job.named('a')}: no progress for 6 s: rank 1 never arrived" in b.says("epoch 3 from")
    assert "in point" in a.lines("rank 1 |   File")[0] and "train.py" in a.lines("rank 1 |   File")[1]

    silent.reached()  # so the others are in an all-reduce, whose own timeout is half an hour
    c.says("standing by")
    b.freeze()
    assert f"restart count 2; cause: {job.named('b')}: the node fell silent" in c.says("epoch 4 from")
    assert (a.exit_code(), c.exit_code()) == (0, 0)
    assert job.digests() == undisturbed


@pytest.mark.slow
@pytest.mark.parametrize("start", ["warm", pytest.param("cold", marks=pytest.mark.campaign)])
def test_an_unmodified_script_can_opt_in_and_its_slow_start_and_evaluation_are_no_hangs(job, start):
    (job.folder / "train.py").write_text(
        textwrap.dedent(f"""
        import os, sys, time
        import torch, torch.distributed as dist
        sys.path.append({str(SCRIPTS)!r})
        from probe import point
        first = os.environ["PHALANX_EPOCH"] == "1"
        dist.init_process_group("gloo")
        dist.barrier()
        time.sleep(5 * first)
        def load_batch(step):
            time.sleep(1.5 * (first and step in (1, 2, 3)))
            while first and (step, dist.get_rank()) == (5, 1):
                time.sleep(1)
        for step in range(8):
            load_batch(step)
            dist.all_reduce(torch.ones(1))
        point("finished")
        """)
    )
    job.configure(job.folder / "train.py", nproc_per_node=3, hang_timeout=3, max_restarts=1)
    node = job.start("a", *["--no-warm-start"] * (start == "cold"))
    assert node.exit_code() == 0
    assert "rank 1 never arrived where the others wait, 6 collectives after its start" in node.says("recovered in")
    assert "load_batch" in node.lines("rank 1 |   File")[0]
    assert [point.epoch for point in job.points.seen("finished")] == [2] * 3


@pytest.mark.parametrize(
    "ending", ["raises", *(pytest.param(each, marks=pytest.mark.campaign) for each in ("aborts", "monitors"))]
)
def test_a_scripts_own_short_timeout_is_the_hang_of_the_late_rank_and_a_longer_pause_of_all_is_none(job, ending):
    (job.folder / "train.py").write_text(
        textwrap.dedent(f"""
        import datetime, os, resource, threading, time
        import torch, torch.distributed as dist
        import phalanx_train as phalanx
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        first, short = os.environ["PHALANX_EPOCH"] == "1", datetime.timedelta(seconds=3)
        dist.init_process_group("gloo")
        state = phalanx.State(weights=torch.ones(1))
        dist.barrier()
        group = None if {ending == "monitors"} else dist.new_group(timeout=short)
        def load_batch(step):
            if first and (step, dist.get_rank()) == (4, 1):
                threading.Event().wait()
        for step in range(state.step + 1, 6):
            time.sleep(3.5 * (first and step == 2))
            load_batch(step)
            try:
                dist.all_reduce(torch.ones(1), group=group) if group else dist.monitored_barrier(timeout=short)
            except RuntimeError:
                if {ending == "aborts"}:
                    os.abort()  # as NCCL's watchdog does
                raise
            state.commit()
        """)
    )
    job.configure(job.folder / "train.py", nnodes=2, snapshot_every=1)
    a, b = job.gang("ab")
    assert (a.exit_code(), b.exit_code()) == (0, 0)
    line = a.says("epoch 2 from")
    assert f"cause: {job.named('b')}: rank 0 " in line
    assert "rank 1 never arrived where the others wait, 0 collectives after step 3" in line
    assert any("load_batch" in line for line in b.lines("rank 1 |   File")) and not a.lines("rank 0 |")


@pytest.mark.slow
def test_a_scripts_own_error_after_a_long_pause_is_its_crash_although_another_rank_is_behind(job):
    (job.folder / "train.py").write_text(
        textwrap.dedent("""
        import datetime, threading, time
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        alone = dist.new_group([0], timeout=datetime.timedelta(seconds=2))
        if dist.get_rank() == 1:
            threading.Event().wait()
        dist.all_reduce(torch.ones(1), group=alone)
        time.sleep(3)  # the delay that the test is about
        raise MemoryError("the batch does not fit")
        """)
    )
    job.configure(job.folder / "train.py", nproc_per_node=2)
    node = job.start("a")
    assert node.exit_code() == 1
    assert "rank 0 exited with code 1 (MemoryError: the batch does not fit); without" in node.says("the job failed")
    assert node.lines("rank 0 | Traceback") and not node.lines("rank 1 |")


@pytest.mark.parametrize(
    ("looks", "timeout", "overdue"),
    [
        ("abbbb", 8, False),
        ("abbbbb", 8, True),
        ("abbbbbc", 8, False),
        ("a" * 9 + "bcc", 8, True),
        ("a" * 9 + "bcd", 8, False),
        ("a" * 99, 0, False),
    ],
)
def test_a_worker_is_overdue_after_half_of_its_timeout_and_for_its_last_moves_after_all_of_it(looks, timeout, overdue):
    silence = Silence()
    for progress in looks:
        silence = silence.after(1.0, progress, timeout)
    assert silence.is_overdue(timeout) == overdue


def test_all_that_comes_before_the_first_commit_is_the_start_if_the_script_names_a_state():
    assert makes_state(["python", "-u", str(SCRIPTS / "count.py")]) and makes_state([str(SCRIPTS / "trainer.py")])
    assert not makes_state(["python", str(SCRIPTS / "plain.py")]) and not makes_state(["python", "-m", "absent"])


@pytest.mark.slow
def test_a_watched_cold_worker_keeps_its_own_path_and_sitecustomize(job):
    (job.folder / "sitecustomize.py").write_text("OURS = True")
    (job.folder / "train.py").write_text(
        "import importlib.util, os, sys, sitecustomize\n"
        "assert importlib.util.find_spec('torch') and 'torch' not in sys.modules\n"
        "import torch\n"
        "assert sitecustomize.OURS and os.environ['PYTHONPATH'] == sys.argv[1]\n"
        "assert sys.modules['phalanx_train.worker.progress.fence']._armed\n"
    )
    path = os.pathsep.join([str(job.folder), *filter(None, [os.environ.get("PYTHONPATH")])])
    job.configure(job.folder / "train.py", path, hang_timeout=60, no_warm_start=True)
    assert job.start("a", PYTHONPATH=path).exit_code() == 0


@pytest.mark.campaign
def test_a_script_that_always_hangs_is_given_up_with_its_stack_and_a_slow_first_step_is_not(job):
    slow = job.points.hold("step", epoch=1, step=1)
    job.points.hold("step", step=2).release("spin")
    job.configure("count.py", 5, hang_timeout=1, snapshot_every=100)
    node = job.start("a")
    slow.reached()
    time.sleep(3)  # the delay that the test is about
    slow.release()
    assert node.exit_code() == 1
    assert "rank 0 is stuck" in node.says("the job failed in RRP epoch 3") and job.points.seen("step", epoch=1, step=2)
    assert "count.py" in node.log.rpartition("the job failed")[2]


@pytest.mark.campaign
def test_a_frozen_zygote_is_replaced(job):
    hold = job.points.hold("step", epoch=1, step=3)
    job.configure("count.py", 5, lease_ttl=2, snapshot_every=1)
    node = job.start("a")
    hold.reached()
    node.agent.children()[0].suspend()
    hold.release()
    assert node.exit_code() == 0 and node.lines("the zygote died")
