"""The default process group forms each time that a script makes it, and at whatever address the script names."""

import sys

import pytest

from tests.harness.job import SCRIPTS
from tests.harness.machine import free_port

PREAMBLE = f"""
import datetime, os, sys, time, torch, torch.distributed as dist
sys.path.append({str(SCRIPTS)!r})
from probe import point
rank = int(os.environ["RANK"])
def init(method=None, seconds=20):
    dist.init_process_group("gloo", method, datetime.timedelta(seconds=seconds), world_size=2, rank=rank)
def stage(name, method=None):
    time.sleep(0.5 * rank)  # so that rank 0 looks for an address before rank 1 has written its new one
    init(method)
    dist.all_reduce(total := torch.ones(1), group=dist.new_group())
    dist.barrier()
    dist.destroy_process_group()
    point("stage", stage=name, total=total.item())
"""
STAGES = """
stage("first")
stage("again")
stage("tcp", f"tcp://127.0.0.1:{sys.argv[1]}")
os.environ["MASTER_PORT"] = sys.argv[1]
stage("env")
"""


def write(job, body):
    (job.folder / "train.py").write_text(PREAMBLE + body)
    return job.folder / "train.py"


def stages(job):
    return sorted((point.stage, point.total) for point in job.points.seen("stage"))


@pytest.mark.parametrize("flags", [[], pytest.param(["--no-warm-start"], marks=pytest.mark.campaign)])
def test_a_script_makes_the_default_group_again_and_at_a_port_that_nothing_serves(job, flags):
    job.configure(write(job, STAGES), free_port(), nproc_per_node=2)
    assert job.start("a", *flags).exit_code() == 0
    assert stages(job) == sorted(2 * [("first", 2), ("again", 2), ("tcp", 2), ("env", 2)])


@pytest.mark.slow
def test_each_program_of_a_shell_script_makes_the_default_group(job):
    program = f"{sys.executable} {write(job, 'stage(sys.argv[1])')}"
    job.configure("/bin/sh", "-c", f"{program} prepare && {program} train", nproc_per_node=2, no_python=True)
    assert job.start("a").exit_code() == 0
    assert stages(job) == sorted(2 * [("prepare", 2), ("train", 2)])


@pytest.mark.campaign
def test_a_rank_that_tries_again_after_a_timeout_still_meets_the_others(job):
    body = """
if rank == 0:
    try:
        init(seconds=1)
    except RuntimeError:
        dist.distributed_c10d._world.group_count = 0  # torch has counted the group that failed
        point("timed out")
else:
    point("late")
    time.sleep(1)
stage("only")
"""
    hold = job.points.hold("late")
    job.configure(write(job, body), nproc_per_node=2)
    node = job.start("a")
    job.points.wait("timed out")
    hold.release()
    assert node.exit_code() == 0 and stages(job) == 2 * [("only", 2)]


@pytest.mark.campaign
def test_a_script_that_serves_its_own_store_is_left_to_it(job):
    body = """
os.environ["TORCHELASTIC_USE_AGENT_STORE"] = "False"
init(f"tcp://127.0.0.1:{sys.argv[1]}")
store = dist.distributed_c10d._get_default_store()
while isinstance(store, dist.PrefixStore):
    store = store.underlying_store
point("formed", port=store.port)
dist.barrier()
dist.destroy_process_group()
"""
    job.configure(write(job, body), port := free_port(), nproc_per_node=2)
    assert job.start("a").exit_code() == 0
    assert [point.port for point in job.points.seen("formed")] == [port, port]


def test_a_group_is_destroyed_straight_after_a_collective(job):
    """In torch 2.6 its destructor holds the GIL, and waits for a thread that needs it to free the last tensor."""
    body = """
for _ in range(40):
    init()
    dist.all_gather([torch.empty(1), torch.empty(1)], torch.ones(1))
    dist.destroy_process_group()
"""
    job.configure(write(job, body), nproc_per_node=2)
    assert job.start("a").exit_code() == 0
