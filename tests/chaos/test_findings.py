"""What the campaign has found in the product."""

import os
import signal
import socket
import subprocess
from pathlib import Path
from unittest import mock

import psutil
import pytest

from phalanx_launcher.workers.pool import Pooled, ProcessPool
from phalanx_train.protocol.survivors import Process, Stage
from tests.chaos.workloads import IN_PLACE, RESTARTS
from tests.harness.job import SCRIPTS
from tests.harness.machine import TIMEOUT, eventually


def test_a_zygote_that_dies_during_a_trial_import_leaves_no_zombie(job):
    (installed := job.folder / "site-packages").mkdir()
    # A worker leads its session, and a trial import does not.
    (installed / "slow.py").write_text("import os, time\nif os.getsid(0) != os.getpid():\n    time.sleep(100)")
    (script := job.folder / "train.py").write_text("import slow, probe\nprobe.point('loaded')")
    hold = job.points.hold("loaded")
    job.configure(script, max_restarts=1)
    node = job.start("a", PYTHONPATH=os.pathsep.join([str(installed), str(SCRIPTS), os.environ.get("PYTHONPATH", "")]))
    job.points.wait("loaded", timeout=180)
    worker, (zygote,) = hold.reached(), node.agent.children()
    trials = eventually(lambda: [each for each in zygote.children() if each.pid != worker.pid], "a trial import")
    zygote.kill()
    node.says("the zygote died")
    assert not [each for each in trials if each.is_running()]


def test_a_member_lets_go_of_the_connections_of_a_spare_that_has_died(job):
    (script := job.folder / "train.py").write_text("import signal\nsignal.pause()")  # so there is nothing to teach
    job.configure(script, nnodes=1, replicas=1)
    member, spare = job.gang("a", "b")

    def states():
        port = job.view().job.members[0].port
        return [each.status for each in member.agent.net_connections("tcp") if each.raddr and each.laddr.port == port]

    spare.says("warm")
    eventually(lambda: len(states()) >= 2, "the spare to watch the member, and to follow its import trace")
    spare.kill()
    eventually(lambda: not states(), "the connections to be closed", timeout=20)


@pytest.mark.slow
def test_standbys_that_die_with_their_zygote_are_reaped(job):
    first, second = (job.points.hold("step", epoch=epoch) for epoch in (1, 2))
    job.configure(IN_PLACE.entry(job.folder), 0, nnodes=1, max_restarts=1)
    (node,) = job.gang("a")
    first.reached()
    (zygote,) = node.agent.children()
    old = eventually(lambda: len(found := zygote.children()) > 1 and found, "a standby")
    zygote.kill()
    second.reached()
    assert not [each for each in old if each.is_running()]
    second.release("end")
    assert node.exit_code() == 0


@pytest.mark.slow(but=["in place"])
@pytest.mark.parametrize("workload", [RESTARTS, IN_PLACE], ids=["restarts", "in place"])
def test_a_worker_that_crashes_while_its_loop_is_watched_shows_only_its_own_traceback(job, workload):
    job.points.hold("step", step=12).release("crash")
    job.configure(workload.entry(job.folder), 0, max_restarts=0, snapshot_every=1, cold_dir=job.folder / "cold")
    node = job.start("a")
    assert node.exit_code() == 1
    assert "the test ordered a crash" in node.log and "Exception ignored" not in node.log


@pytest.mark.slow
def test_a_node_that_leaves_in_an_outage_does_not_wait_for_the_others_last_write(etcd_of_three, make_job):
    job = make_job(etcd_of_three.endpoint)
    job.configure("endless.py", 0.1, nnodes=3, lease_ttl=3, snapshot_every=2, cold_dir=job.folder / "cold")
    _, leaver, _, spare = job.gang("abc", "d")
    job.warm(spare)
    job.sealed(2)
    etcd_of_three.freeze(0, 1, 2)
    leaver.says("etcd does not answer")
    leaver.agent.terminate()
    leaver.says("there is no handover")
    etcd_of_three.thaw(0, 1, 2)
    spare.says("recovered")
    assert leaver.exit_code(20) == 75


def test_a_standby_that_is_dismissed_in_its_set_up_does_not_exit_at_low_priority():
    """On a busy node that took many seconds, in which it kept its memory."""
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, start_new_session=True) as child:
        standby = Pooled(psutil.Process(child.pid), Process(pid=child.pid), mock.Mock())
        standby.set_idle(True)
        assert os.sched_getscheduler(child.pid) != os.sched_getscheduler(0)
        ProcessPool(*(mock.Mock() for _ in range(4))).dismiss(standby)
        assert os.sched_getscheduler(child.pid) == os.sched_getscheduler(0)
        assert child.wait(TIMEOUT) == -signal.SIGKILL


def test_a_standby_that_is_slow_to_fork_is_asked_only_once():
    pool, (ours, theirs) = ProcessPool(*(mock.Mock() for _ in range(4))), socket.socketpair(type=socket.SOCK_SEQPACKET)
    pool.processes[1] = Pooled(mock.Mock(), Process(pid=1, local_rank=0), mock.Mock(), connection=ours)
    for _ in range(3):
        pool.fork_ahead()
    ours.close()
    with theirs:
        assert theirs.recv(4096) and not theirs.recv(4096)


def test_a_standby_that_gets_a_rank_while_its_fork_is_on_the_way_makes_no_second():
    pool, (ours, theirs) = ProcessPool(*(mock.Mock() for _ in range(4))), socket.socketpair(type=socket.SOCK_SEQPACKET)
    state = Process(pid=1, local_rank=0, stage=Stage.QUIET)
    pool.processes[1] = standby = Pooled(mock.Mock(), state, mock.Mock(env={}), connection=ours)
    with ours, theirs, mock.patch("phalanx_launcher.workers.pool.send") as send:
        pool.fork_ahead()
        standby.has_rank = True
        for _ in range(2):  # by its next epoch, that fork will never come
            standby.state = state
            pool._enter(standby)
    assert [each.args[1].has_standby for each in send.call_args_list[1:]] == [True, False]


def test_a_fork_that_never_came_does_not_keep_a_later_standby_from_forking():
    pool, (ours, theirs) = ProcessPool(*(mock.Mock() for _ in range(4))), socket.socketpair(type=socket.SOCK_SEQPACKET)
    entered = Process(pid=1, local_rank=0, has_entered=True)
    pool.processes[1] = Pooled(mock.Mock(), entered, mock.Mock(), has_rank=True, is_forking=True)
    pool.processes[2] = Pooled(mock.Mock(), Process(pid=2, local_rank=0), mock.Mock(), connection=ours)
    pool.fork_ahead()
    ours.close()
    with theirs:
        assert theirs.recv(4096)


@pytest.mark.skipif(not Path("/proc/self/autogroup").exists(), reason="this kernel does not share the CPUs by session")
def test_a_standby_that_is_slow_to_start_lowers_its_own_priority_and_not_its_zygotes(job, tmp_path):
    def niceness(pid):
        return int(Path(f"/proc/{pid}/autogroup").read_text().split()[-1])

    (tmp_path / "sitecustomize.py").write_text(
        "import os, time\nos.register_at_fork(after_in_child=lambda: time.sleep(1))"
    )
    job.points.hold("step", step=2)
    set_up = job.points.hold("set-up", node="b")
    job.configure("in_place.py", 9, "ddp", nnodes=1)
    job.start("a", "--rdzv-conf=is_host=true")
    job.points.wait("restored")
    spare = job.start("b", "--rdzv-conf=is_host=false", PYTHONPATH=str(tmp_path))
    standby, (zygote,) = set_up.reached(), spare.agent.children()
    eventually(lambda: os.sched_getscheduler(standby.pid) != os.SCHED_OTHER, "a low priority")
    assert (niceness(zygote.pid), niceness(standby.pid)) == (0, 19)
