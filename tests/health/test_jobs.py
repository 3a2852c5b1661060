"""What a job does about a node whose probes fail."""

import contextlib
import ctypes
import os
import signal

import pynvml
import pytest

from tests.harness.machine import eventually
from tests.harness.nvml import FakeNvml

STEPS = 12
PTRACE_SEIZE, WAIT_FOR_ANY_KIND = 0x4206, 0x40000000


def is_suspect(job, node, text):
    name = job.named(node.name)
    job.until(lambda view: name in view.live and text in view.live[name].suspect, f"{node.name} to be suspect")


def hosts(job):
    return {(point.epoch, point.rank): point.node for point in job.points.seen("restored")}


@contextlib.contextmanager
def undying(pid):
    """The parent of a process that is traced does not hear of its death until the tracer has."""
    if ctypes.CDLL(None).ptrace(PTRACE_SEIZE, pid, None, None):
        pytest.skip("needs ptrace")
    try:
        yield
    finally:
        os.kill(pid, signal.SIGKILL)
        while os.WIFSTOPPED(os.waitpid(pid, WAIT_FOR_ANY_KIND)[1]):
            pass


def test_an_xid_moves_the_job_to_the_spare_and_costs_no_step_and_no_restart(job, tmp_path):
    nvml = FakeNvml(tmp_path / "nvml")
    hold = job.points.hold("step", epoch=1, step=3)
    job.configure("count.py", STEPS, nnodes=2, snapshot_every=1000, health_interval=1000)
    a = job.start("a", "--node-rank=0", "--rdzv-conf=is_host=1")
    b = job.start("b", "--node-rank=1", "--rdzv-conf=is_host=0", **nvml.env)
    hold.reached(2)
    job.warm(c := job.start("c", "--node-rank=1000", "--rdzv-conf=is_host=0"))
    nvml.raise_xid(1, 79)
    is_suspect(job, b, "GPU 1 reported XID 79")
    job.until(lambda view: view.job.move and view.job.move.step, "the step of the move")
    hold.release()

    assert [node.exit_code() for node in (a, b, c)] == [0, 0, 0]
    assert hosts(job) == {(1, 0): "a", (1, 1): "b", (2, 0): "a", (2, 1): "c"}
    for rank in (0, 1):
        assert [point.step for point in job.points.seen("step", rank=rank)] == list(range(1, STEPS + 1))
    assert {point.restarts for point in job.points.seen("finished")} == {0}
    assert (nvml.driver.users, nvml.driver.sets) == (0, 0)


@pytest.mark.slow
@pytest.mark.parametrize("replacement", ["c", pytest.param("a", marks=pytest.mark.campaign)])
def test_a_worker_that_a_lost_gpu_keeps_from_dying_holds_up_only_its_own_node(job, tmp_path, replacement):
    """That node has the store and the only copy of its shard, so it must not just leave."""
    nvml = FakeNvml(tmp_path / "nvml")
    stuck, other = (job.points.hold("step", epoch=1, step=3, rank=rank) for rank in (0, 1))
    job.configure("count.py", 4, nnodes=2, snapshot_every=1, replicas=1, health_interval=1000)
    a = job.start("a", "--node-rank=0", "--rdzv-conf=is_host=1", **nvml.env)
    nodes = [a, job.start("b", "--node-rank=1", "--rdzv-conf=is_host=0")]
    other.reached()
    job.sealed(2)
    if replacement == "c":
        nodes.append(job.start("c", "--node-rank=1000", "--rdzv-conf=is_host=0"))
        job.warm(nodes[-1])
    with undying(stuck.reached().pid):
        nvml.gpus[0].error = pynvml.NVML_ERROR_GPU_IS_LOST
        other.release("crash")
        a.says("are not waited for: GPU 0 has fallen off the bus")
        job.until(lambda view: view.job.epoch == 2, "the next epoch")
        if replacement == "c":
            eventually(lambda: job.points.seen("finished"), "the job to go on")
        assert not job.points.seen("start", epoch=2, node="a")

    assert {node.exit_code() for node in nodes} == {0}
    assert hosts(job)[2, 0] == replacement and {point.step for point in job.points.seen("restored", epoch=2)} == {2}


@pytest.mark.slow
def test_a_spare_whose_check_has_come_to_fail_is_given_no_ranks(job):
    """It was well when it joined, and no periodic check has run since."""
    hold = job.points.hold("step", epoch=1, step=3)
    check = "if test -e $TEST_NODE.sick; then echo no scratch; exit 3; fi"
    job.configure("count.py", 4, nnodes=2, snapshot_every=1, health_check=check, health_interval=1000)
    a, b = (job.start(name, "--topology-path=pod1/rack1", f"--rdzv-conf=is_host={name == 'a'}") for name in "ab")
    hold.reached(2)
    near, far = job.start("near", "--topology-path=pod1/rack1"), job.start("far", "--topology-path=pod2/rack1")
    job.warm(near, far)
    job.sealed(2)
    (job.folder / "near.sick").touch()
    b.kill()

    assert [node.exit_code() for node in (a, near, far)] == [0, 0, 0]
    assert {point.node for point in job.points.seen("finished")} == {"a", "far"}
    assert not job.points.seen("start", node="near")
    assert near.lines("the health check exited 3: no scratch")


def test_a_suspect_member_with_nowhere_to_go_stays_and_the_job_finishes(job):
    hold = job.points.hold("step", epoch=1, step=3)
    job.configure("count.py", STEPS, nnodes=2, health_check="test ! -e $TEST_NODE.sick", health_interval=0.2)
    a, b = job.gang("ab")
    hold.reached(2)
    (job.folder / "b.sick").touch()
    is_suspect(job, b, "the health check exited 1")
    hold.release()

    assert (a.exit_code(), b.exit_code()) == (0, 0)
    assert hosts(job) == {(1, 0): "a", (1, 1): "b"}
