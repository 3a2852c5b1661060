"""A worker that cannot stay is replaced, alone; one line says why; and the job ends with the same bits."""

import os
import shutil
import signal
import sys

import pytest

from tests.harness.job import SCRIPTS
from tests.harness.machine import eventually
from tests.in_place.jobs import STEPS, assert_exact, launch, pids, set_ups, stayed

pytestmark = pytest.mark.slow

REASONS = {
    "group": "started anew, since its set-up made a process group or a State",
    "iterator": "came from a standby, since its set-up made an iterator, in `numbers`, and that cannot be rewound",
    "large": "came from a standby, since the function changed data in `table` that has no copy",
    "thread": "came from a standby, since the function left the thread 'uploader' running",
    "process": "came from a standby, since the function left the process sleep",
    "keeps-group": "came from a standby, since a process group outlived the function",
}


@pytest.mark.parametrize("habit", REASONS)
def test_what_cannot_be_undone_costs_the_process_and_no_bit(job, bits_of, habit):
    hold = job.points.hold("step", epoch=1, step=6, rank=3)
    a, b = launch(job, "ddp", habit)
    job.kill_worker(hold, sealed=3)

    assert_exact(job, bits_of("ddp"), a, b)
    assert not stayed(job)
    assert REASONS[habit] in a.says("recovered")


def test_a_worker_that_is_not_quiet_in_time_is_killed_before_any_other_enters(job, bits_of):
    victim, busy = (job.points.hold("step", epoch=1, step=6, rank=rank) for rank in (3, 0))
    entering = job.points.hold("entered", epoch=2)
    a, b = launch(job)
    old = busy.reached()
    busy.release("spin")
    job.kill_worker(victim)
    entering.reached()
    assert not os.path.exists(f"/proc/{old.pid}")
    entering.release()

    assert_exact(job, bits_of("ddp"), a, b)
    assert stayed(job) == {1, 2}
    assert "rank 0 came from a standby, since it was not quiet within 5 s; rank 1 stayed" in a.says("recovered")


def test_a_worker_whose_nccl_cannot_be_aborted_is_not_waited_for(job, bits_of):
    job.points.hold("grouped", epoch=1, rank=0).release("block")
    victim = job.points.hold("grouped", epoch=1, rank=3)
    a, b = launch(job, "ddp", "old-nccl", max_restarts=1)
    job.points.wait("blocked")
    job.kill_worker(victim)

    assert_exact(job, bits_of("ddp"), a, b)
    assert "rank 0 came from a standby, since its NCCL is too old" in a.says("recovered")


@pytest.mark.parametrize(("set_up", "error_handling"), [("None", "0"), ("iter(range(9))", "3")])
def test_nccls_watchdog_is_told_not_to_kill_only_a_worker_that_may_stay(job, set_up, error_handling):
    (job.folder / "agent.py").write_text(
        "import runpy, phalanx_train.compat.cuda as cuda\n"
        "cuda.can_abort = lambda: True\n"
        "runpy.run_module('phalanx_launcher', run_name='__main__')\n"
    )
    (job.folder / "train.py").write_text(
        f"import os, phalanx_train as phalanx\nkept = {set_up}\n"
        "@phalanx.recoverable\n"
        "def train():\n"
        "    phalanx.State()\n"
        "    print('handling', os.environ['TORCH_NCCL_ASYNC_ERROR_HANDLING'])\n"
        "train()\n"
    )
    node = job.launch("a", [sys.executable, "agent.py", "train.py"])
    assert node.exit_code() == 0 and f"handling {error_handling}" in node.log


def test_an_exception_that_the_script_catches_around_the_call_is_no_failure(job):
    (job.folder / "stops_early.py").write_text(
        "import time, phalanx_train as phalanx\n"
        "try:\n"
        "    phalanx.recoverable(next)(iter(()))\n"
        "except StopIteration:\n"
        "    time.sleep(3)  # longer than a failed worker has to end\n"
    )
    job.configure(job.folder / "stops_early.py", nnodes=1, nproc_per_node=1, max_restarts=0, shutdown_timeout=1)
    (node,) = job.gang("a")
    assert node.exit_code() == 0 and not node.lines("counts as failed")


def test_the_worker_that_raised_is_replaced_and_shows_its_traceback(job, bits_of):
    job.points.hold("backward", epoch=1, step=6, rank=2).release("crash")
    a, b = launch(job)

    assert_exact(job, bits_of("ddp"), a, b)
    assert stayed(job) == {0, 1, 3}
    assert "rank 2 exited with code 1 (RuntimeError: the test ordered a crash)" in a.says("recovered")
    reasons = "it exited with code 1", "its failure ended the epoch"  # the second if it was still on its way out
    assert b.says("recovered").endswith(tuple(f"2 came from a standby, since {why}; rank 3 stayed" for why in reasons))
    assert (a.log + b.log).count("Traceback") == 1


def test_a_fork_is_not_used_once_its_worker_has_deleted_the_set_ups_files(job, bits_of):
    job.points.hold("backward", epoch=1, step=6, rank=2).release("crash")
    a, b = launch(job, "ddp", "scratch")

    assert_exact(job, bits_of("ddp"), a, b)
    assert stayed(job) == {0, 1, 3} and "rank 2 started anew" in b.says("recovered")


def test_survivors_are_freed_from_a_collective_with_a_frozen_rank(job, bits_of):
    hold = job.points.hold("step", epoch=1, step=6, rank=2)
    a, b = launch(job, lease_ttl=3)
    os.kill(hold.reached().pid, signal.SIGSTOP)

    assert_exact(job, bits_of("ddp"), a, b)
    assert stayed(job) == {0, 1, 3}


def test_a_script_that_always_fails_ends_the_job_with_its_error(job):
    job.points.hold("backward", step=6, rank=2).release("crash")
    a, b = launch(job, max_restarts=2)

    assert (a.exit_code(), b.exit_code()) == (1, 1)
    assert "the test ordered a crash" in a.says("the job failed")
    assert not job.points.seen("finished")


def test_no_process_goes_on_with_code_that_has_been_edited(job, bits_of):
    for name in ("in_place.py", "probe.py", "broken_gpu.py"):
        shutil.copy(SCRIPTS / name, job.folder)
    hold = job.points.hold("step", epoch=1, step=6, rank=3)
    job.configure(job.folder / "in_place.py", STEPS, "ddp", nnodes=2, nproc_per_node=2, snapshot_every=1)
    a, b = job.gang("ab")
    hold.reached()
    with open(job.folder / "in_place.py", "a") as script:
        script.write("point('edited')\n")
    job.kill_worker(hold)

    assert_exact(job, bits_of("ddp"), a, b)
    assert len(job.points.seen("edited")) == 4 and set_ups(job) == {"a": 4, "b": 4}
    assert "in_place.py has changed" in a.says("recovered")


def test_an_edit_is_noticed_in_a_module_that_only_running_the_script_finds(job):
    (job.folder / "lib").mkdir()
    (helper := job.folder / "lib/helper.py").write_text("CODE = 'old'")
    (job.folder / "train.py").write_text(
        f"import sys, phalanx_train as phalanx\nsys.path += [{str(helper.parent)!r}, {str(SCRIPTS)!r}]\n"
        "import helper, probe\n"
        "@phalanx.recoverable\n"
        "def train():\n"
        "    state = phalanx.State()\n"
        "    probe.point('step', code=helper.CODE)\n"
        "    state.commit()\n"
        "train()\n"
    )
    hold = job.points.hold("step", epoch=1)
    job.configure(job.folder / "train.py", nnodes=1, nproc_per_node=1, max_restarts=1)
    (node,) = job.gang("a")
    hold.reached()
    helper.write_text("CODE = 'edited'")
    job.kill_worker(hold)
    assert node.exit_code() == 0 and [point.code for point in job.points.seen("step")] == ["old", "edited"]


def test_a_module_that_a_worker_deletes_on_its_way_out_is_no_edit(job):
    (job.folder / "train.py").write_text(
        "import pathlib, sys, tempfile, phalanx_train as phalanx\n"
        f"sys.path += [(folder := tempfile.TemporaryDirectory()).name, {str(SCRIPTS)!r}]\n"
        "pathlib.Path(folder.name, 'generated.py').touch()\n"
        "import generated, probe\n"
        "@phalanx.recoverable\n"
        "def train():\n"
        "    state = phalanx.State()\n"
        "    while probe.point('step') != 'end':\n"
        "        state.commit()\n"
        "train()\n"
    )
    job.points.hold("step", epoch=2).release("end")
    victim = job.points.hold("step", epoch=1, rank=1)
    job.configure(job.folder / "train.py", nnodes=1, nproc_per_node=2, max_restarts=1, snapshot_every=10**9)
    (node,) = job.gang("a")
    survivor = job.points.wait("step", rank=0)[0]
    victim.release("crash")
    assert node.exit_code() == 0 and job.points.seen("step", epoch=2, rank=0)[0].pid == survivor.pid


def test_a_restart_keeps_no_worker_and_no_standby(job, bits_of):
    hold, later = (job.points.hold("step", epoch=epoch, step=step, rank=2) for epoch, step in ((1, 6), (2, 11)))
    a, b, c = launch(job, spares="c", lease_ttl=60)
    c.says("standbys have run the set-up")
    hold.reached()
    old = {point.pid for point in job.points.seen("set-up")}
    assert job.operate("restart", "--no-wait").returncode == 0
    a.says("handing over")
    hold.release()
    later.reached()
    eventually(lambda: len(c.lines("standbys have run the set-up")) == 2, "the spare's new standbys")
    b.kill()

    assert_exact(job, bits_of("ddp"), a, c)
    assert set_ups(job) == {"a": 4, "b": 4, "c": 4} and old.isdisjoint(pids(job).values())
    assert "ranks 0, 1 started anew, since the job was restarted" in a.log
