"""The checks that use torch. Each is made to fail by a change to torch or to Phalanx in the doctor's processes."""

import os

import pytest
import torch

from phalanx_launcher.cli.doctor import checks, children, snapshot
from phalanx_launcher.cli.doctor.checks import CheckRunner, JobFlags
from phalanx_launcher.cli.doctor.findings import CheckError, CheckStage, CheckStatus, Fact, Finding
from phalanx_train.compat import groups
from phalanx_train.worker.snapshot.copier import CudaCopier
from tests.gpu.device import needs_cuda
from tests.harness.machine import TIMEOUT
from tests.harness.nvml import FakeNvml
from tests.scripts.gpus import ThreadedGpu

campaign = pytest.mark.campaign

# It changes a module once that has been imported, so that the processes which do not use it are left alone.
AFTER_IMPORT = """
import importlib.machinery, os, sys, threading

class Finder:
    def find_spec(self, name, path, target=None):
        if name == {module!r}:
            spec = importlib.machinery.PathFinder.find_spec(name, path)
            execute = spec.loader.exec_module
            def execute_and_change(module):
                execute(module)
                exec({change!r}, {{"module": module, "os": os, "threading": threading}})
            spec.loader.exec_module = execute_and_change
            return spec

sys.meta_path.insert(0, Finder())
"""

FAULTS = {
    "old": ("torch", "module.__version__ = '2.5.1'", "torch", "failed", "too old"),
    "new": ("torch", "module.__version__ = '9.0.0a0+vendor'", "torch", "warning", "newer than any"),
    "private-name": (
        *("torch", "del module.serialization._open_zipfile_writer"),
        *("torch", "warning", "_open_zipfile_writer"),
    ),
    "job-fails": (
        *("phalanx_train.worker.state", "module.State.commit = lambda self: 1 / 0"),
        *("job", "failed", "ZeroDivisionError"),
    ),
    "job-forgets": (
        *("phalanx_train.worker.state", "module.State.restored = False"),
        *("job", "failed", "did not resume"),
    ),
    "fence-is-open": (
        *("phalanx_train.worker.progress.fence", "module.arm = lambda *_, **__: None"),
        *("fence", "warning", "all_reduce still ran"),
    ),
    "copy-is-wrong": (
        *("phalanx_train.worker.snapshot.copier", "module._copy = lambda *_: None"),
        *("snapshot", "failed", "not exact"),
    ),
    "a-rank-dies": (
        "torch",
        "if os.environ.get('RANK') == '1': module.distributed.all_reduce = lambda _: os.kill(os.getpid(), 9)",
        *("rebuild", "failed", "forming a group with Gloo"),
    ),
    "no-second-group": (
        *("torch", "module.distributed.destroy_process_group = lambda: None"),
        *("rebuild", "warning", "twice"),
    ),
}


@campaign
@pytest.mark.parametrize(("module", "change", "check", "status", "words"), FAULTS.values(), ids=FAULTS)
def test_a_fault_is_found(doctor, module, change, check, status, words):
    doctor.plant("sitecustomize", AFTER_IMPORT.format(module=module, change=change))
    assert doctor(check).says(check, status, words)


@campaign
@pytest.mark.skipif(torch.cuda.is_available(), reason="torch would use the real GPUs")
def test_gpus_that_torch_cannot_use_are_a_warning(doctor, tmp_path):
    result = doctor("cuda", **FakeNvml(tmp_path / "nvml").env)
    assert result.says("nvml", "ok", "2 GPUs") and result.says("cuda", "warning", "NVML shows")


@campaign
@pytest.mark.skipif(torch.cuda.is_available(), reason="torch would use the real GPUs")
def test_a_gpu_that_is_in_use_is_left_alone_unless_it_is_asked_for(doctor, tmp_path):
    claim = "c = module.cuda; c.is_available, c.device_count, c.get_device_name = lambda: True, lambda: 2, str"
    busy = "import pynvml; pynvml.nvmlDeviceGetComputeRunningProcesses = lambda _: ['a worker']"
    doctor.plant("sitecustomize", AFTER_IMPORT.format(module="torch", change=claim) + busy)
    env = FakeNvml(tmp_path / "nvml").env
    result = doctor("fence,snapshot,rebuild,abort", **env)
    assert all(result.says(name, "skipped", "in use") for name in ("fence", "snapshot", "rebuild", "abort"))
    assert doctor("snapshot", "--use-busy-gpus", **env).says("snapshot", "failed", "on cuda:0")


def test_gpus_are_left_alone_if_nvml_cannot_say_whether_they_are_in_use(monkeypatch):
    facts = [Fact("torch", True), Fact("gpus", 2)]
    monkeypatch.setattr(children, "run", lambda _, __, stage, *___: [*facts, Finding(stage.check, CheckStatus.OK, "")])
    subject = JobFlags("localhost:0", "none", "", None, None, 2, None)
    *_, careful = CheckRunner(subject, 1, use_busy_gpus=False).findings(["snapshot"])
    *_, asked_for = CheckRunner(subject, 1, use_busy_gpus=True).findings(["snapshot"])
    assert (careful.status, asked_for.status) == ("skipped", "ok") and "NVML" in careful.detail


@campaign
def test_the_snapshot_check_reaches_the_copiers_side_stream_and_fails_if_a_copy_is_given_up(monkeypatch):
    gpu = ThreadedGpu()
    monkeypatch.setattr(snapshot, "copier_for", lambda _, optimizers: CudaCopier(gpu, optimizers))
    *_, finding = snapshot.check_snapshot(gpus=0)
    assert finding.status == "ok" and gpu.side.runs
    gpu.aborted = True
    with pytest.raises(CheckError, match="may have been aborted"):
        list(snapshot.check_snapshot(gpus=0))


def abort_on_gloo(function, timeout):
    (finding,) = children.run(
        function, {"gpus": 0}, CheckStage("abort", "starting"), timeout, checks.rank_environments(2, 0)
    )
    return finding


@campaign
def test_an_abort_that_leaves_the_collective_stuck_is_a_warning():
    """Gloo's does."""
    finding = abort_on_gloo("phalanx_launcher.cli.doctor.collectives:check_abort", timeout=TIMEOUT / 2)
    assert finding.status == "warning"
    assert finding.detail.startswith("aborting a collective that waits for a rank: no end")


CLOSING_SOCKETS = """
import contextlib, os, socket, psutil, torch.distributed as dist
from phalanx_launcher.cli.doctor.collectives import check_abort
from phalanx_train.compat import groups

def close_sockets():
    for connection in psutil.Process().net_connections("tcp"):
        assert connection.laddr.ip == "127.0.0.1"
        if connection.raddr:
            with contextlib.suppress(OSError), socket.socket(fileno=os.dup(connection.fd)) as own:
                own.shutdown(socket.SHUT_RDWR)
    dist.destroy_process_group()

groups.abort_all = close_sockets
"""


@campaign
def test_an_abort_that_frees_the_collective_passes(tmp_path, monkeypatch):
    (tmp_path / "closing_sockets.py").write_text(CLOSING_SOCKETS)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    finding = abort_on_gloo("closing_sockets:check_abort", timeout=2 * TIMEOUT)
    assert finding.status == "ok", finding


def test_an_abort_is_not_tried_on_releases_where_it_may_hang():
    assert "2.7.1 and 2.26.2" in groups.abort_obstacle("2.7.1", (2, 26, 2))
    assert "2.8.0 and 2.25.1" in groups.abort_obstacle("2.8.0", (2, 25, 1))
    assert groups.abort_obstacle("2.8.0a0+vendor", (2, 26, 2)) == ""


def test_only_ranks_that_share_a_gpu_pose_as_different_hosts():
    assert [each["NCCL_HOSTID"] for each in checks.rank_environments(2, gpus=1)] == ["doctor-0", "doctor-1"]
    assert [each["NCCL_HOSTID"] for each in checks.rank_environments(2, gpus=8)] == [None, None]


@pytest.mark.gpu
@needs_cuda
def test_every_gpu_path_passes_on_a_gpu(doctor):
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    result = doctor("fence,snapshot,rebuild,abort", "--use-busy-gpus", CUDA_VISIBLE_DEVICES=visible)
    assert (
        result.says("nvml", "ok") and result.says("cuda", "ok") and result.says("snapshot", "ok", "pinned memory are")
    )
    assert result.says("fence", "ok", "with NCCL") and result.says("rebuild", "ok", "with NCCL")
    assert result.says(
        "abort", "skipped" if groups.abort_obstacle(torch.__version__, torch.cuda.nccl.version()) else "ok"
    )
