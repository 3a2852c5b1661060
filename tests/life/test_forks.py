"""The zygote does not hand its workers a CUDA that they cannot use."""

import os
import subprocess
import sys
import textwrap

import pytest
import torch

from phalanx_launcher.zygote.preloaded import FORK_SAFE
from phalanx_train.compat import forks, streams
from tests.gpu.device import needs_cuda
from tests.harness.job import SCRIPTS
from tests.harness.machine import TIMEOUT

# What counting the GPUs through the runtime leaves behind: nothing to see, but in a fork.
COUNTS_GPUS = """
import os, sys
def spoil():
    if cuda := getattr(sys.modules.get("torch"), "cuda", None):
        cuda._is_in_bad_fork, cuda.device_count = lambda: True, lambda: 1
os.register_at_fork(after_in_child=spoil)
"""


@pytest.mark.parametrize("gpus", [0, 1])
def test_a_start_that_only_a_fork_shows_counts_on_a_machine_with_gpus(monkeypatch, gpus):
    parent = os.getpid()
    assert callable(torch.cuda._is_in_bad_fork)
    monkeypatch.setattr(forks, "_DRIVERS", ())
    monkeypatch.setattr(streams, "is_driver_started", lambda: False)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    monkeypatch.setattr(torch.cuda, "_is_in_bad_fork", lambda: os.getpid() != parent)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    assert forks.has_started_cuda() == bool(gpus)


@pytest.mark.campaign
@pytest.mark.parametrize(
    ("module", "line"),
    [
        ("sitecustomize", "workers start cold: preloading started CUDA"),
        ("counter", "counter is not preloaded, so each restart imports it: it starts CUDA"),
    ],
)
def test_workers_are_not_forked_from_a_process_that_has_counted_the_gpus(job, module, line):
    (installed := job.folder / "site-packages").mkdir()
    (installed / f"{module}.py").write_text(COUNTS_GPUS)
    (job.folder / "train.py").write_text(
        textwrap.dedent(f"""
        import torch, {module}
        from probe import point
        point("loaded", spoilt=torch.cuda._is_in_bad_fork())
        """)
    )
    hold = job.points.hold("loaded", epoch=1)
    job.configure(job.folder / "train.py", max_restarts=1)
    node = job.start("a", PYTHONPATH=f"{installed}:{SCRIPTS}")
    node.says(line)
    job.kill_worker(hold)
    assert node.exit_code() == 0 and [point.spoilt for point in job.points.seen("loaded")] == [False, False]


COUNTS_WITH_NVML = """
import ctypes, torch
from phalanx_train.compat import forks
from phalanx_train.worker.recovery import processes

assert torch.cuda.is_available()
assert not forks.has_started_cuda() and processes.has_one_thread()
ctypes.CDLL("libcuda.so.1").cuInit(0)
assert forks.holds_cuda()
"""


@pytest.mark.gpu
@needs_cuda
def test_counting_gpus_with_nvml_is_no_start_of_cuda_but_a_librarys_call_is():
    env = os.environ | FORK_SAFE | {"OMP_NUM_THREADS": "1"}
    subprocess.run([sys.executable, "-c", COUNTS_WITH_NVML], env=env, check=True, timeout=TIMEOUT)
