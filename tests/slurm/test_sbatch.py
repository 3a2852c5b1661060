"""examples/slurm.sbatch, on a real Slurm. These tests need root, and fetch Slurm into .tools at their first run."""

import contextlib
import os
import re
import subprocess

import pytest

from tests.harness.machine import ROOT, eventually
from tests.slurm.cluster import MEMORY_MB, NODES, PACKAGES, RUN_TIMEOUT, Cluster

pytestmark = pytest.mark.timeout(600)


@contextlib.contextmanager
def running_cluster(folder, gpus=False):
    assert os.geteuid() == 0, "these tests need root, for their namespaces and for slurmd"
    if not PACKAGES.exists():
        subprocess.run([ROOT / "scripts" / "fetch-slurm", PACKAGES.parent], check=True, timeout=RUN_TIMEOUT)
    cluster = Cluster(folder, gpus)
    try:
        cluster.start()
        yield cluster
    finally:
        cluster.close()
        for path in sorted([*folder.glob("*.log"), *folder.glob("*.out")]):
            print(f"---- {path.name} ----\n{path.read_text(errors='replace')}")


@pytest.fixture
def cluster(tmp_path):
    with running_cluster(tmp_path) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    """The example's last line when nothing fails."""
    with running_cluster(tmp_path_factory.mktemp("undisturbed")) as cluster:
        batch = cluster.submit()
        assert batch.outcome() == ("COMPLETED", 0, 0)
        return batch.says(r"weights: \w+")[0]


def under_way(cluster):
    """A job that has trained for a while, the node that serves its store, and its spare."""
    batch = cluster.submit(PET_SNAPSHOT_EVERY="5")
    host = batch.says(r"phalanx\[(node\d)-.*which this agent serves")[1]
    spare = batch.says(r"phalanx\[(node\d)-.*standing by as a spare")[1]
    batch.says(r"step +40 ")
    assert host == batch.record()["BatchHost"]
    return batch, host, spare


@pytest.mark.slurm
@pytest.mark.parametrize("lose", [Cluster.power_off, Cluster.kill_agent])
def test_the_spare_takes_over_from_a_member_and_the_job_completes(weights, cluster, lose):
    batch, host, spare = under_way(cluster)
    lose(cluster, next(name for name in NODES if name not in (host, spare)))
    assert batch.outcome() == ("COMPLETED", 0, 0)
    assert re.search(rf"phalanx\[{spare}-.*recovered in .* from step \d+", batch.log)
    assert weights in batch.log


@pytest.mark.slurm
def test_the_job_outlasts_slurms_finding_that_a_node_is_down(cluster):
    batch = cluster.submit("examples/train_gpt.py", "--steps=1000000", "--log-every=10")
    spare = batch.says(r"phalanx\[(node\d)-.*standing by as a spare")[1]
    batch.says(r"step +40 ")
    victim = next(name for name in NODES if name not in (batch.record()["BatchHost"], spare))
    cluster.power_off(victim)
    batch.says(f"Node failure on {victim}")
    reached = max(map(int, re.findall(r"step +(\d+) +loss", batch.log)))
    batch.says(rf"step +{reached + 200} ")
    assert batch.record()["JobState"] == "RUNNING"


@pytest.mark.slurm
def test_a_job_whose_store_is_killed_exits_75_and_is_requeued(weights, cluster):
    batch, host, _ = under_way(cluster)
    cluster.kill_agent(host)
    assert batch.outcome() == ("COMPLETED", 0, 1)
    for name in set(NODES) - {host}:
        assert re.search(rf"{name}: task \d: Exited with exit code 75", batch.log)
    assert weights in batch.log


@pytest.mark.slurm
def test_a_job_that_loses_the_node_of_its_batch_script_is_requeued(weights, cluster):
    batch, host, _ = under_way(cluster)
    cluster.power_off(host)
    eventually(lambda: cluster.state_of(host).startswith("down"), f"{host} to be down")
    cluster.power_on(host)
    assert batch.outcome() == ("COMPLETED", 0, 1)
    assert batch.record()["NumNodes"] == "3"
    assert weights in batch.log


@pytest.mark.slurm
def test_requeues_are_bounded(cluster):
    batch = cluster.submit(MAX_REQUEUES="1", PET_RDZV_CONF="is_host=0,read_timeout=1")  # nobody serves the store
    assert batch.outcome() == ("FAILED", 75, 1)


@pytest.mark.slurm
def test_a_script_that_fails_is_not_requeued(cluster):
    assert cluster.submit("examples/train_gpt.py", "--no-such-flag").outcome() == ("FAILED", 1, 0)


@pytest.mark.slurm
def test_a_cancelled_job_is_not_requeued(cluster):
    batch, _, _ = under_way(cluster)
    cluster.run("scancel", batch.number)
    state, _, requeues = batch.outcome()
    assert (state, requeues) == ("CANCELLED", 0)


@pytest.mark.slurm
def test_a_job_has_all_of_its_nodes_memory_and_saves_minutes_before_its_time_limit(cluster, tmp_path):
    arguments = [f"--cold-dir={tmp_path / 'cold'}", "examples/train_gpt.py", "--steps=1000000", "--log-every=10"]
    batch = cluster.submit(*arguments, PET_SNAPSHOT_EVERY="5", SBATCH_TIMELIMIT="60")
    batch.says(r"step +10 ")
    assert f"mem={len(NODES) * MEMORY_MB}M" in batch.record()["TRES"]
    hours, minutes, _ = map(int, batch.record()["RunTime"].split(":"))
    cluster.run("scontrol", "update", f"JobId={batch.number}", f"TimeLimit={60 * hours + minutes + 5}")
    assert batch.outcome() == ("FAILED", 1, 0)
    assert "stopped by SIGTERM" in batch.log and "TIME LIMIT" not in batch.log
    assert int(batch.says(r"step (\d+) is in the cold tier")[1]) >= 5


REPORT_GPUS = ["--no-python", "bash", "-c", 'echo "one of $LOCAL_WORLD_SIZE workers sees $CUDA_VISIBLE_DEVICES."']


@pytest.mark.slurm
@pytest.mark.parametrize(
    ("asked", "workers", "visible"), [({"SBATCH_GPUS_PER_NODE": "2"}, 2, "0,1"), ({"SBATCH_GRES": "gpu:1"}, 1, "0")]
)
def test_a_node_has_a_worker_for_each_gpu_that_was_asked_for(tmp_path, asked, workers, visible):
    with running_cluster(tmp_path, gpus=True) as cluster:
        batch = cluster.submit(*REPORT_GPUS, **asked)
        assert batch.outcome() == ("COMPLETED", 0, 0)
        assert re.findall(r"one of (\d) workers sees (.*?)\.", batch.log) == [(str(workers), visible)] * 2 * workers


@pytest.mark.slurm
def test_a_job_that_did_not_ask_for_its_nodes_gpus_is_told_to(tmp_path):
    with running_cluster(tmp_path, gpus=True) as cluster:
        batch = cluster.submit(*REPORT_GPUS)
        assert batch.outcome() == ("FAILED", 2, 0)
        assert "give sbatch --gpus-per-node=2" in batch.log and "workers sees" not in batch.log
