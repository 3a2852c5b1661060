"""The zygote does not hand its workers a CUDA that they cannot use."""

import os
import textwrap

import pytest
import torch

from phalanx_launcher.zygote.preloaded import FORK_SAFE, PreloadedModules
from phalanx_train.compat import forks
from tests.harness.job import SCRIPTS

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
    monkeypatch.setattr(forks, "_holds_the_driver", lambda: False)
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


def test_counting_gpus_with_nvml_as_the_preloading_did_is_no_change_of_the_environment(monkeypatch):
    (variable,) = FORK_SAFE
    monkeypatch.delenv(variable, raising=False)
    preloaded = PreloadedModules({})
    assert preloaded.changed_in(os.environ) == preloaded.changed_in(os.environ | FORK_SAFE) == set()
    assert preloaded.changed_in(os.environ | {variable: "0"}) == {variable}
