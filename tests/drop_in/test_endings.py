"""Signals, slow endings, and which failure a job is blamed on."""

import json
import signal
import textwrap

import pytest

from tests.harness.job import SCRIPTS
from tests.harness.machine import tool

PREAMBLE = f"""
import atexit, os, signal, sys, time
import torch, torch.distributed as dist
sys.path.append({str(SCRIPTS)!r})
from probe import point
dist.init_process_group("gloo")
rank = dist.get_rank()
"""


def configure(job, body, **flags):
    (job.folder / "train.py").write_text(PREAMBLE + textwrap.dedent(body))
    job.configure(job.folder / "train.py", nnodes=2, **flags)


@pytest.mark.parametrize("start", ["warm", "cold, with @record"])
def test_every_node_names_the_first_failure_although_its_echo_ends_first(job, start):
    body = f"""
    from torch.distributed.elastic.multiprocessing.errors import record
    def main():
        if rank == 1:
            atexit.register(signal.pause)  # it is slow to exit...
            atexit.register(dist.destroy_process_group)  # ...but its connections close
            raise ValueError("the real bug")
        dist.all_reduce(torch.ones(1))
    {"main" if start == "warm" else "record(main)"}()
    """
    configure(job, body, **{} if start == "warm" else {"no_warm_start": True})
    errors = [job.folder / f"error-{rank}.json" for rank in range(3)]
    nodes = [
        job.start(name, f"--node-rank={rank}", TORCHELASTIC_ERROR_FILE=str(errors[rank]))
        for rank, name in enumerate("abc")
    ]

    for node, error in zip(nodes, errors, strict=True):
        assert node.exit_code() == 1
        assert f"{job.named('b')}: rank 1 exited with code 1 (ValueError: the real bug)" in node.says("the job failed")
        assert node.lines('rank 1 |     raise ValueError("the real bug")')
        assert json.loads(error.read_text())["message"]["message"] == "ValueError: the real bug"
    assert "by peer" in nodes[0].log


def test_slurms_warning_reaches_the_workers_that_listen_and_the_job_goes_on(job):
    body = """
    heard = []
    if rank == 0:
        for number in (signal.SIGUSR1, signal.SIGUSR2):
            signal.signal(number, lambda number, _: heard.append(number))
    point("listening")
    while rank == 0 and len(heard) < 2:
        time.sleep(0.01)
    dist.barrier()
    point("finished", heard=sorted(heard))
    """
    configure(job, body)
    nodes = job.gang("ab", spares="c")
    job.points.wait("listening", 2)
    for number in (signal.SIGUSR1, signal.SIGUSR2):
        for node in nodes[1::-1]:
            node.agent.send_signal(number)
    assert [node.exit_code() for node in nodes[:2]] == [0, 0]
    assert {point.rank: point.heard for point in job.points.seen("finished", epoch=1)} == {0: [10, 12], 1: []}


@pytest.mark.campaign
def test_slow_endings_outlast_every_timeout_but_their_own(make_job):
    """Two jobs, so that they wait at the same time."""
    saving, straggling = make_job(), make_job()
    saves = """
    import phalanx_train as phalanx
    state = phalanx.State(weights=torch.ones(3))
    def save(*_):
        for _ in range(40):
            time.sleep(1)
            dist.all_reduce(total := torch.ones(1))
        state.commit()
        point("saved", total=total.item())
        sys.exit()
    signal.signal(signal.SIGTERM, save)
    point("training")
    time.sleep(600)
    """
    configure(saving, saves, shutdown_timeout=90, lease_ttl=3, snapshot_every=1)
    configure(straggling, "time.sleep(40 * rank)", shutdown_timeout=1, lease_ttl=3)
    nodes = saving.gang("ab")
    saving.points.wait("training", 2)
    nodes[1].agent.terminate()
    straggling.conf = "join_timeout=20,read_timeout=20"
    early, late = straggling.gang("ab")

    assert [node.exit_code(120) for node in nodes] == [1, 1]
    assert [point.total for point in saving.points.seen("saved")] == [2, 2]
    assert (early.exit_code(), late.exit_code()) == (0, 0)


def test_a_worker_that_overstays_its_file_timer_is_killed_and_the_agent_is_not(job):
    (job.folder / "stuck.py").write_text(
        "import os, time\n"
        "from torch.distributed.elastic import timer\n"
        "timer.configure(timer.FileTimerClient(os.environ['TORCHELASTIC_TIMER_FILE']))\n"
        "with timer.expires(after=0.1):\n"
        "    time.sleep(600)\n"
    )
    job.configure(job.folder / "stuck.py")
    node = job.start("a", TORCHELASTIC_ENABLE_FILE_TIMER="1")
    assert node.exit_code() == 1
    assert "rank 0 was killed by SIGKILL" in node.says("the job failed")


@pytest.mark.slow
def test_what_a_successful_worker_leaves_running_gets_the_shutdown_timeout(job):
    (job.folder / "upload.py").write_text(
        "import subprocess\n"
        "subprocess.Popen('until test -e go; do sleep 0.05; done; touch uploaded', shell=True)\n"
        "subprocess.Popen(['tail', '-f', '/dev/null'], start_new_session=True)\n"
    )
    job.configure(job.folder / "upload.py", shutdown_timeout=5)
    node = job.start("a")
    node.says("waiting up to 5 s for what the workers left running")
    (job.folder / "go").touch()
    assert node.exit_code() == 0 and (job.folder / "uploaded").exists()
    assert "tail" in node.says("killing what the workers left running")


@pytest.mark.slow
def test_a_closed_standard_input_reads_as_empty(job):
    (job.folder / "reads.py").write_text("import os, sys; sys.exit(len(os.read(0, 1)))")
    assert job.launch("a", ["sh", "-c", '"$0" reads.py <&-', tool("phalanx-run")]).exit_code() == 0
