"""While the zygote is held in an import, workers are still watched, signalled and killed."""

import os
import signal

import psutil
import pytest

from tests.harness.job import SCRIPTS
from tests.harness.machine import eventually

# It blocks in the zygote alone, inside C and with the GIL, until the test opens the FIFO.
SLOW = """
import builtins, ctypes, os
pid = os.getpid()
if os.getsid(0) == pid and not hasattr(builtins, "is_worker") and os.path.exists(fifo := f"gate-{os.getppid()}"):
    open(f"importing-{os.getppid()}", "w").close()
    while ctypes.PyDLL(None).open(fifo.encode(), os.O_RDONLY | os.O_CLOEXEC) < 0:
        pass
"""
SCRIPT = """
import builtins, os, subprocess, sys
builtins.is_worker = True
import slow
from probe import point
child = subprocess.Popen(["sleep", "600"], start_new_session=True)
point("training", preloaded=slow.pid != os.getpid(), world=int(os.environ["WORLD_SIZE"]), child=child.pid)
child.kill()
"""
RECOVERABLE = """
import builtins, phalanx_train as phalanx
builtins.is_worker = True
import slow
from probe import point
@phalanx.recoverable
def train():
    state = phalanx.State()
    while state.step < 2:
        point("training", step=state.step)
        state.commit()
train()
"""
SHORT_SPAWN_TIMEOUT = """
import sys
if sys.argv[0].endswith("phalanx-run"):
    from phalanx_launcher.zygote import client
    client._SPAWN_TIMEOUT = 3
"""


def start(job, names, script=SCRIPT, **flags):
    """Returns the nodes, once the first one's zygote is held in the import."""
    (job.folder / "site-packages").mkdir(exist_ok=True)
    (job.folder / "site-packages/slow.py").write_text(SLOW)
    (job.folder / "train.py").write_text(script)
    job.env["PYTHONPATH"], job.fork = f"{job.folder / 'site-packages'}:{SCRIPTS}", False
    job.configure(job.folder / "train.py", **flags)
    nodes = job.gang(names)
    os.mkfifo(job.folder / f"gate-{nodes[0].agent.pid}")
    eventually((job.folder / f"importing-{nodes[0].agent.pid}").exists, "the zygote's import")
    return nodes


def end_import(job, node):
    (job.folder / f"gate-{node.agent.pid}").open("w").close()


def is_dead(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_job_shrinks_when_a_node_dies_during_the_survivors_import(job):
    hold = job.points.hold("training", epoch=1)
    a, b = start(job, "ab", nnodes="1:2")
    hold.reached(2)
    (old,) = job.points.seen("training", node="a")
    b.kill()

    job.until(lambda view: view.job.epoch == 2, "the next epoch")
    assert is_dead(old.pid) and is_dead(old.child)
    end_import(job, a)
    assert a.exit_code() == 0
    assert [(point.world, point.preloaded) for point in job.points.seen("training", epoch=2)] == [(1, True)]


@pytest.mark.slow
def test_a_standby_takes_its_rank_during_the_import_and_keeps_it_afterwards(job):
    first, second = (job.points.hold("training", epoch=epoch) for epoch in (1, 2))
    (node,) = start(job, "a", RECOVERABLE, max_restarts=1)
    job.kill_worker(first)
    second.reached()
    end_import(job, node)
    node.says("warm, now with slow")
    second.release()
    assert node.exit_code() == 0 and node.lines("succeeded in RRP epoch 2") and node.lines("came from a standby")


@pytest.mark.slow
def test_a_restart_does_without_an_import_that_never_ends(job):
    hold = job.points.hold("training", epoch=1)
    (job.folder / "site-packages").mkdir()
    (job.folder / "site-packages/sitecustomize.py").write_text(SHORT_SPAWN_TIMEOUT)
    (node,) = start(job, "a", max_restarts=1)
    job.kill_worker(hold)
    assert node.exit_code() == 0 and node.lines("succeeded in RRP epoch 2, restart count 1")
    assert [point.preloaded for point in job.points.seen("training", epoch=2)] == [False]
    assert node.lines("the zygote has started no workers in 3 s")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ending", "code", "says"),
    [
        ("crash", 1, "rank 0 exited with code 1 (RuntimeError: the test ordered a crash)"),
        pytest.param("go", 0, "the job succeeded", marks=pytest.mark.campaign),
        pytest.param("kill", 1, "rank 0 was killed by SIGKILL", marks=pytest.mark.campaign),
        pytest.param("interrupt", 1, "stopped by SIGINT", marks=pytest.mark.campaign),
    ],
)
def test_a_job_ends_without_waiting_for_the_import(job, ending, code, says):
    hold = job.points.hold("training")
    (node,) = start(job, "a")
    if ending == "kill":
        job.kill_worker(hold)
    elif ending == "interrupt":
        node.agent.send_signal(signal.SIGINT)
    else:
        hold.release(ending)
    assert node.exit_code() == code and node.lines(says)


@pytest.mark.campaign
def test_a_signal_stops_a_job_whose_next_workers_wait_for_the_import(job):
    hold = job.points.hold("training")
    (node,) = start(job, "a", max_restarts=1, shutdown_timeout=600)
    job.kill_worker(hold)
    job.until(lambda view: view.job.epoch == 2, "the next epoch")
    node.agent.send_signal(signal.SIGINT)
    assert node.exit_code() == 1 and len(job.points.seen("training")) == 1


@pytest.mark.campaign
def test_an_agent_that_is_killed_during_the_import_leaves_nothing(job):
    job.points.hold("training")
    (node,) = start(job, "a")
    node.agent.kill()
    eventually(lambda: not job.processes(), "the job's processes to end")
