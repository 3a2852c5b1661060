"""The image and a rendered job, under a real kubelet."""

import asyncio
import contextlib
import subprocess

import pytest
import torch

from phalanx_train.store.endpoint import Endpoint
from tests.conftest import STEPS
from tests.harness.job import read_view
from tests.harness.machine import eventually
from tests.pods.cluster import RealCluster, control_plane

pytestmark = [pytest.mark.pods, pytest.mark.timeout(1200)]


@pytest.fixture(scope="module")
def kube():
    with control_plane() as plane:
        yield plane


@pytest.fixture
def cluster(kube, tmp_path):
    with contextlib.closing(RealCluster(kube, tmp_path / "shared")) as ours:
        yield ours
        print(ours.logs(), kube.kubectl("get", "events", f"--namespace={ours.namespace}"))


def states(cluster):
    """By pod, the status of its container."""
    found = ((pod["metadata"]["name"], pod["status"].get("containerStatuses")) for pod in cluster.pods())
    return {name: statuses[0] for name, statuses in found if statuses}


def test_a_job_loses_pods_is_suspended_and_resumed_and_ends_with_the_same_bits(cluster, undisturbed):
    points, slow = cluster.points, 180
    deletion, death, suspension = (points.hold("step", step=step, epoch=n + 1) for n, step in enumerate((4, 12, 17)))
    flags = "--nodes=2", "--spares=1", "--", "--nproc-per-node=2", "--snapshot-every=5", "--shutdown-timeout=120"
    job_id = cluster.submit(cluster.render(*flags, "/shared/train.py", STEPS))["metadata"]["uid"]

    def until(condition, what):
        def probe():
            return condition(asyncio.run(read_view(Endpoint.parse("etcd://127.0.0.1:2379"), job_id)))

        eventually(probe, what, slow, interval=0.2)

    def restored(count):
        """The step and the pods with which the last four of so many workers began."""
        last = points.wait("restored", count, slow)[-4:]
        return {point.step for point in last}, {point.node for point in last}

    def last_step():
        return max(point.step for point in points.seen("step"))

    _, (leaver, stayer) = restored(4)
    deletion.reached(4)
    eventually(lambda: [each["ready"] for each in states(cluster).values()] == [True] * 3, "the probes", slow, 0.2)
    (spare,) = states(cluster).keys() - {leaver, stayer}
    cluster.delete_pod(leaver)
    until(lambda view: view.job.move and view.job.move.step, "the move")
    deletion.release()
    assert restored(8) == ({4}, {stayer, spare})

    death.reached(4)
    until(lambda view: len(view.live) == 3 and view.seals[0].checkpoint.step > 4, "the replacement and a seal")
    container = states(cluster)[spare]["containerID"].removeprefix("containerd://")
    subprocess.run(["ctr", "--namespace=k8s.io", "tasks", "kill", "--all", "--signal=KILL", container], check=True)
    steps, pods = restored(12)
    assert len(steps) == 1 and 4 < min(steps) < 12 and stayer in pods and spare not in pods

    suspension.reached(4)
    cluster.suspend(True)
    until(lambda view: view.job.move and view.job.move.step, "the last step")
    suspension.release()
    eventually(lambda: not any("running" in each["state"] for each in states(cluster).values()), "the stop", slow, 0.2)
    stopped_at = last_step()
    cluster.suspend(False)
    assert restored(16)[0] == {stopped_at} == {17}

    assert {point.rank: point.digest for point in points.wait("finished", 4, slow)} == undisturbed
    assert cluster.outcome()["type"] == "Complete"
    ends = [each["state"]["terminated"] for each in states(cluster).values()]
    assert sum(end["exitCode"] == 0 for end in ends) == 3
    assert any("the job succeeded" in end.get("message", "") for end in ends)


def test_the_image_keeps_its_bases_torch_and_finds_rdma_and_gkes_driver(cluster):
    code = "import ctypes, os, torch; ctypes.CDLL('libibverbs.so.1'); "
    code += "print(torch.__version__, os.environ['LD_LIBRARY_PATH'])"
    command = ["ctr", "--namespace=k8s.io", "run", "--rm", "localhost/phalanx:test", "check", "python", "-c", code]
    version, folders = subprocess.check_output(command, text=True, timeout=180).split()
    assert (version, folders) == (torch.__version__, "/usr/local/nvidia/lib64")


def test_a_worker_that_runs_out_of_memory_counts_as_a_crash_of_the_script(cluster):
    """Under cgroup v1 the kernel kills the largest process, and not the container."""
    (cluster.shared / "greedy.py").write_text("memory = b'x' * (4 << 30)\n")
    cluster.submit(cluster.render("--memory=1Gi", "--", "--max-restarts=0", "/shared/greedy.py"))
    eventually(lambda: any("terminated" in each["state"] for each in states(cluster).values()), "the end", 180, 0.2)
    (end,) = (each["state"]["terminated"] for each in states(cluster).values())
    assert end["exitCode"] == 1 and "SIGKILL" in end["message"]
    assert cluster.outcome()["reason"] == "PodFailurePolicy"
