"""A job that is told to stop saves its current step, so that a relaunch repeats none."""

import json
import os
import signal
import textwrap

import psutil
import pytest

from tests.conftest import checked_job
from tests.harness.job import SCRIPTS
from tests.harness.machine import eventually, send, tool
from tests.worker.inline import configure

STEPS = 16  # of stopped.py on three ranks


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    with checked_job(tmp_path_factory.mktemp("reference") / "job") as job:
        job.configure("stopped.py", nproc_per_node=3, snapshot_every=1000)
        assert job.start("a").exit_code() == 0 and len(job.digests()) == 3
        return job.digests()


def signal_every_process(*nodes):
    """As Slurm does. The agents come last, which is the worst order."""
    send([child for node in nodes for child in node.agent.children(recursive=True)], signal.SIGTERM)
    send([node.agent for node in nodes], signal.SIGTERM)


def release_once_named(job, hold):
    step = job.until(lambda view: view.job.stop and view.job.move.step, "the step of the stop").job.move.step
    hold.release()
    return step


def cold_steps(cold):
    return sorted(json.loads(path.read_text())["step"] for path in cold.glob("*/manifest.json"))


def steps_of(jobs, rank):
    return [point.step for job in jobs for point in job.points.seen("step", rank=rank)]


def test_sigterm_to_every_process_and_then_phalanx_stop_repeat_no_step(make_job, etcd, tmp_path, reference):
    jobs = first, second, third = make_job(), make_job(etcd.endpoint), make_job()
    flags = {"snapshot_every": 1000, "cold_dir": tmp_path / "cold", "shutdown_timeout": 120}
    hold = first.points.hold("step", step=3)
    first.configure("stopped.py", nnodes=3, **flags)
    nodes = first.gang("abc")
    hold.reached(3)
    assert all(psutil.Process(point.pid).children() for point in first.points.seen("step", step=3))
    signal_every_process(*nodes)
    assert release_once_named(first, hold) == 3
    assert [node.exit_code() for node in nodes] == [1, 1, 1]
    for node in nodes:
        assert node.says("the job was stopped by SIGTERM").endswith("at step 3")
        assert not node.lines("failed") and not node.lines("error") and "Traceback" not in node.log
    assert cold_steps(tmp_path / "cold") == [3]

    hold = second.points.hold("step", step=8)  # a pass's last
    second.configure("stopped.py", nproc_per_node=3, **flags)
    node = second.start("a")
    hold.reached(3)
    command = [tool("phalanx"), "stop", "--json", f"--rdzv-endpoint={second.endpoint}", f"--rdzv-id={second.id}"]
    operator = second.launch("operator", command)
    release_once_named(second, hold)
    assert operator.exit_code() == 0 and cold_steps(tmp_path / "cold")[-1] == 8
    assert json.loads(operator.log.splitlines()[-1])["step"] == 8
    assert node.exit_code() == 1 and node.lines("the job was stopped by phalanx stop at step 8")
    assert "is not running" in second.operate("stop").stderr

    third.configure("stopped.py", nproc_per_node=3, **flags)
    assert third.start("a").exit_code() == 0
    assert all(steps_of(jobs, rank) == list(range(1, STEPS + 1)) for rank in range(3))
    assert third.digests() == reference


def test_ctrl_c_saves_the_step_and_then_interrupts_the_script(job, tmp_path):
    hold = job.points.hold("step", step=4)
    job.configure("count.py", 9, cold_dir=tmp_path / "cold", shutdown_timeout=120)
    node = job.start("a")
    hold.reached()
    node.agent.send_signal(signal.SIGINT)
    release_once_named(job, hold)
    assert node.exit_code() == 1 and node.says("the job was stopped by SIGINT").endswith("at step 4")
    assert "KeyboardInterrupt" in node.log
    assert cold_steps(tmp_path / "cold") == [4] and steps_of([job], 0) == [1, 2, 3, 4]


@pytest.mark.parametrize("ends", ["at the timeout", "at a second signal"])
@pytest.mark.campaign
def test_a_step_that_does_not_end_leaves_the_last_seal(job, tmp_path, ends):
    hold = job.points.hold("step", step=6, rank=1)  # so rank 0 waits in a collective
    timeout = 4 if ends == "at the timeout" else 3600
    job.configure(
        "stopped.py", nproc_per_node=2, snapshot_every=3, cold_dir=tmp_path / "cold", shutdown_timeout=timeout
    )
    node = job.start("a")
    hold.reached()
    job.sealed(3)
    signal_every_process(node)
    if ends == "at a second signal":
        node.says("stopping after the current step")
        node.agent.send_signal(signal.SIGINT)
    assert node.exit_code() == 1 and node.says("the job was stopped by SIGTERM").endswith("at step 3")
    assert bool(node.lines("no step was sealed within 3 s")) == (ends == "at the timeout")
    assert cold_steps(tmp_path / "cold") == [3]


HANDLES_SIGTERM = """
    import signal
    def on_sigterm(*_):
        time.sleep(1)  # as a save would. torch raises here if a loader worker dies
        point("handled", step=state.step)
        sys.exit(0)
    {}signal.signal(signal.SIGTERM, on_sigterm)
    state = phalanx.State(model=model, optim=optim)
    {}signal.signal(signal.SIGTERM, on_sigterm)
    for x in state.batches(DataLoader(data, 4, num_workers=1, prefetch_factor=1)):
        point("step", step=state.step + 1)
        train(x)
        state.commit()
"""


@pytest.mark.parametrize("is_set", [("", "# "), ("# ", "")], ids=["before the State", "after the State"])
def test_a_scripts_own_handler_runs_once_the_step_is_sealed_and_its_exit_0_is_no_success(job, tmp_path, is_set):
    hold = job.points.hold("step", step=5)
    flags = {"snapshot_every": 3, "cold_dir": tmp_path / "cold", "shutdown_timeout": 3600}
    configure(job, HANDLES_SIGTERM.format(*is_set), 1, **flags)
    node = job.start("a")
    hold.reached()
    signal_every_process(node)
    release_once_named(job, hold)
    assert node.exit_code() == 1 and node.says("the job was stopped by SIGTERM").endswith("at step 5")
    assert [point.step for point in job.points.seen("handled")] == [5] and cold_steps(tmp_path / "cold")[-1] == 5


@pytest.mark.slow
def test_a_stop_after_the_loop_keeps_the_last_step_and_gives_a_handler_its_time(job, tmp_path):
    body = """
        import signal
        told = []
        state = phalanx.State(model=model, optim=optim)
        signal.signal(signal.SIGTERM, lambda *_: told.append(True))
        while state.step < 4:
            train()
            state.commit()
        point("evaluating")
        while not told:
            time.sleep(0.01)
        time.sleep(3)  # more than the quarter of the timeout that is left
        point("handled")
    """
    configure(job, body, 1, snapshot_every=3, cold_dir=tmp_path / "cold", shutdown_timeout=8)
    node = job.start("a")
    job.points.wait("evaluating")
    node.agent.terminate()
    assert node.exit_code() == 1 and node.says("the job was stopped by SIGTERM").endswith("at step 4")
    assert job.points.seen("handled") and cold_steps(tmp_path / "cold")[-1] == 4


@pytest.mark.campaign
def test_a_script_with_no_state_gets_the_signal_at_once(job, tmp_path):
    hold = job.points.hold("formed")
    job.configure("plain.py", nnodes=2, cold_dir=tmp_path / "cold", shutdown_timeout=3600, no_warm_start=True)
    a, b = job.gang("ab")
    hold.reached(2)
    a.agent.terminate()
    assert (a.exit_code(), b.exit_code()) == (1, 1) and b.lines("the job was stopped by SIGTERM")


@pytest.mark.campaign
def test_phalanx_stop_reads_the_verdict_from_an_embedded_store_and_says_what_is_not_saved(job):
    hold = job.points.hold("step", step=4)
    job.configure("count.py", 9, shutdown_timeout=3600)
    node = job.start("a")
    hold.reached()
    stopped = job.operate("stop")
    assert (stopped.returncode, stopped.stdout) == (0, "the job was stopped by phalanx stop; it has no --cold-dir\n")
    assert node.exit_code() == 1 and node.lines("at step 3, which is not saved")


@pytest.mark.campaign
@pytest.mark.parametrize("second", ["before the seal", "after the move"])
def test_signals_that_come_apart_lose_no_step(make_job, etcd, tmp_path, reference, second):
    job, again = make_job(etcd.endpoint), make_job()
    flags = {"snapshot_every": 1000, "cold_dir": tmp_path / "cold", "shutdown_timeout": 120}
    hold, later = job.points.hold("step", step=3), job.points.hold("step", step=5)
    job.configure("stopped.py", "spawn", nnodes=3, **flags)
    a, b, c, d = job.gang("abc", spares="d")
    hold.reached(3)
    d.says("standing by")
    signal_every_process(b)
    job.until(lambda view: view.job.move and view.job.move.step and not view.job.stop, "the move")
    if second == "after the move":
        hold.release()
        assert b.exit_code() == 75
        (hold := later).reached(3)
    signal_every_process(a, c, d)
    step = release_once_named(job, hold)
    assert (a.exit_code(), c.exit_code(), d.exit_code()) == (1, 1, 1) and b.exit_code()
    assert cold_steps(tmp_path / "cold") == [step]

    again.configure("stopped.py", "spawn", nproc_per_node=3, **flags)
    assert again.start("a").exit_code() == 0
    assert steps_of([job, again], 0) == list(range(1, STEPS + 1)) and again.digests() == reference


def test_sigterm_to_a_worker_alone_still_kills_it_and_a_script_can_still_terminate_its_children(job):
    (job.folder / "train.py").write_text(
        textwrap.dedent(f"""
        import ctypes, multiprocessing, subprocess, sys, time, torch, phalanx_train
        sys.path.append({str(SCRIPTS)!r})
        from probe import point

        class Stuck(torch.utils.data.IterableDataset):
            def __iter__(self):
                program = subprocess.Popen(["sleep", "600"])
                program.terminate()
                yield program.wait()
                time.sleep(600)

        state = phalanx_train.State(weights=torch.ones(1))
        (fork := multiprocessing.get_context("fork").Process(target=time.sleep, args=(600,))).start()
        fork.terminate()
        fork.join()
        batches = iter(torch.utils.data.DataLoader(Stuck(), num_workers=1))
        program = next(batches).item()
        (loader,) = multiprocessing.active_children()
        loader.terminate()
        loader.join()
        point("ended", codes=[fork.exitcode, program, loader.exitcode])
        while True:  # in C, where Python runs no handler
            ctypes.CDLL(None).pthread_mutex_lock(lock := globals().get("lock") or ctypes.create_string_buffer(64))
        """)
    )
    job.configure(job.folder / "train.py", max_restarts=0)
    node = job.start("a")
    (point,) = job.points.wait("ended")
    assert point.codes == [-signal.SIGTERM, -signal.SIGTERM, 0]
    eventually(lambda: psutil.Process(point.pid).status() == psutil.STATUS_SLEEPING, "the worker to block")
    os.kill(point.pid, signal.SIGTERM)
    assert node.exit_code() == 1 and "SIGTERM" in node.says("the job failed")
