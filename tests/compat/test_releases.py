"""Which releases of torch are taken, and what a torch that lacks a private name costs."""

import subprocess
import sys
import tomllib

import pytest
import torch
from packaging.requirements import Requirement

from phalanx_train.compat import features, versions
from phalanx_train.errors import StateError
from phalanx_train.worker.contents.tracked import check_saveable
from tests.harness.machine import ROOT
from tests.harness.releases import RELEASE
from tests.worker.inline import configure
from tests.worker.test_results import plain_digests


@pytest.mark.parametrize(
    ("version", "release"),
    [("2.6.0a0+ecf3bae40a.nv25.01", (2, 6)), ("2.13.0+cpu", (2, 13)), ("3.0.0.dev20270101+rocm7.1", (3, 0))],
)
def test_a_vendors_build_counts_as_its_release(version, release):
    assert versions.release(version) == release


def test_the_package_accepts_whatever_torch_is_there_so_that_pip_never_replaces_it():
    needs = map(Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    assert [str(each.specifier) for each in needs if each.name == "torch"] == [""]


def test_the_installed_torch_has_every_name_and_is_one_that_is_tested():
    assert features.missing() == features.notices() == []


def launch(job, change, *flags):
    """An agent on a torch to which `change` has been done."""
    (job.folder / "changed.py").write_text(
        f"import runpy, torch\n{change}\nrunpy.run_module('phalanx_launcher', run_name='__main__')\n"
    )
    return job.launch("a", [sys.executable, "changed.py", *flags])


def test_a_torch_that_is_too_old_is_refused_in_one_line(job):
    node = launch(job, "torch.__version__ = '2.5.1'", "--no-python", "true")
    assert node.exit_code() == 2
    assert node.log == "phalanx-run: error: Phalanx needs torch 2.6 or later, and this is 2.5.1\n"


def test_a_newer_torch_with_names_gone_starts_with_one_notice_for_each(job):
    change = (
        "import phalanx_train.compat.versions as versions; versions.NEWEST_TESTED = (2, 5)\n"
        "del torch._C._dispatch_keyset_full_after, torch.serialization._open_zipfile_writer\n"
    )
    node = launch(job, change, "--no-python", "true")
    assert node.exit_code() == 0
    notices = "has no torch._C._dispatch_", "has no torch.serialization", "is newer than"
    assert [len(node.lines(each)) for each in notices] == [1, 1, 1]


WITHOUT = """
    import phalanx_train.compat.features as features
    del {names}
    for feature in features.ALL:
        vars(feature).pop("missing", None)  # the zygote has looked already
    model = DDP(net{ddp})
    loader = DataLoader(data, 4, sampler=DistributedSampler(data))
    phalanx.untracked(checks := DataLoader(data, 24))
    state = phalanx.State(model=model, optim=optim)
    for epoch in state.epochs(3):
        for x in {batches}:
            train(x)
            point("here", step=state.step + 1)
            state.commit()
    results.append(sum(x.sum() for x in checks))
"""
BUCKETS, FETCH = "dist.Reducer._reset_state", "torch.utils.data.dataloader._BaseDataLoaderIter._next_data"
MENDED = {"ddp": ", find_unused_parameters=True", "batches": "state.batches(loader)"}


@pytest.mark.parametrize(
    ("names", "unmended", "message"),
    [
        (BUCKETS, {"ddp": ""}, "Reducer._reset_state, so DDP on three ranks or more cannot resume exactly"),
        (FETCH, {"batches": "loader"}, "_next_data, so State cannot follow a DataLoader by itself"),
    ],
    ids=["DDP", "DataLoader"],
)
def test_what_cannot_resume_exactly_without_a_name_is_refused_before_its_first_step(job, names, unmended, message):
    configure(job, WITHOUT.format(names=names, **MENDED | unmended), 3)
    node = job.start("a")
    assert node.exit_code() == 1 and node.lines(message) and not job.points.seen("here")


@pytest.mark.parametrize("when", ["before", "after"])
def test_on_two_ranks_a_communication_hook_needs_the_buckets_names_too(job, when):
    """What a hook makes of a bucket may depend on what is in it, as PowerSGD's does."""
    make, register = "state = phalanx.State(model=model, optim=optim)", "model.register_comm_hook(None, hook)"
    body = f"""
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook as hook
    del {BUCKETS}
    vars(phalanx.compat.features.DDP_BUCKETS).pop("missing", None)
    model = DDP(net)
    {f"{register}; {make}" if when == "before" else f"{make}; {register}"}
    train()
    state.commit()
    """
    configure(job, body, 2, snapshot_every=1, max_restarts=0)
    node = job.start("a")
    assert node.exit_code() == 1 and node.lines("has no torch.distributed.Reducer._reset_state")


def test_a_pipeline_is_refused_if_its_first_steps_extra_pass_cannot_be_undone(job):
    body = """
    from torch.distributed.pipelining import PipelineStage
    for kind in PipelineStage.__mro__[:2]:
        del kind._prepare_forward_infra
    state = phalanx.State(model=net, optim=optim)
    point("here")
    """
    configure(job, body, 1, max_restarts=0)
    node = job.start("a")
    assert node.exit_code() == 1 and not job.points.seen("here")
    assert node.lines("PipelineStage._prepare_forward_infra, so a pipeline cannot resume exactly")


def test_a_zero_optimizer_that_does_not_tell_when_it_steps_is_refused():
    class ZeroRedundancyOptimizer(torch.optim.SGD):
        pass

    with pytest.raises(StateError, match=r"has no ZeroRedundancyOptimizer\._overlap_with_ddp"):
        check_saveable("optim", ZeroRedundancyOptimizer([torch.zeros(1)]))


@pytest.mark.slow
def test_the_lines_that_those_refusals_give_resume_exactly(make_job):
    body, job = WITHOUT.format(names=f"{BUCKETS}, {FETCH}", **MENDED), make_job()
    configure(job, body, 3, snapshot_every=3)
    hold = job.points.hold("here", epoch=1, step=8)
    node = job.start("a")
    job.kill_worker(hold, sealed=6)
    assert node.exit_code() == 0
    assert min(point.step for point in job.points.seen("here", epoch=2)) == 7
    assert job.digests() == plain_digests(make_job, body, 3)


@pytest.mark.slow
def test_without_the_dispatchers_names_a_state_trains_with_no_fence(job):
    body = "\n    del torch._C._dispatch_keyset_full_after" + WITHOUT.format(names=BUCKETS, **MENDED)
    configure(job, body, 1, no_warm_start=True)
    assert job.start("a").exit_code() == 0 and len(job.points.seen("here")) == 36


@pytest.mark.slow
def test_an_overload_that_a_newer_torch_adds_to_a_collective_is_fenced_too(job):
    (job.folder / "newer.py").write_text(
        "import pytest, torch\n"
        "from phalanx_train.ipc import control; from phalanx_train.worker.progress import fence\n"
        "library = torch.library.Library('c10d', 'FRAGMENT')\n"
        "library.define('allreduce_.newer(Tensor x) -> Tensor')\n"
        "library.impl('allreduce_.newer', torch.neg, 'CPU')\n"
        "fence.arm(page := control.ControlPage.create(), 1, 0)\n"
        "assert torch.ops.c10d.allreduce_.newer(torch.ones(1)) == -1\n"
        "page.fence(1)\n"
        "pytest.raises(fence.StaleEpochError, torch.ops.c10d.allreduce_.newer, torch.ones(1))\n"
    )
    assert job.launch("a", [sys.executable, "newer.py"]).exit_code() == 0


@pytest.mark.slow
def test_a_warm_worker_ends_as_quietly_as_a_cold_one(job):
    """It has something to say only with a CUDA build of torch, whose Triton reports what was never collected."""
    (job.folder / "quiet.py").write_text("import torch")
    node = job.launch("a", [sys.executable, "-m", "phalanx_launcher", "quiet.py"])
    assert node.exit_code() == 0 and "cold" not in node.log
    assert node.log.splitlines() == node.lines("")


@pytest.mark.skipif(RELEASE >= (2, 11), reason="this torch has no such folder")
def test_workers_start_warm_again_after_one_has_ended_and_can_each_make_a_remote_module(job):
    """Older releases of torch load a module from a temporary folder, which the first worker to end would remove."""
    (job.folder / "fails.py").write_text(
        "import os, sys, torch\n"
        "from torch.distributed.nn.jit.instantiator import instantiate_scriptable_remote_module_template as make\n"
        "@torch.jit.interface\n"
        "class Face:\n"
        "    def forward(self, x: torch.Tensor) -> torch.Tensor:\n"
        "        pass\n"
        "make(Face, False)\n"
        "sys.exit(os.environ['PHALANX_EPOCH'] == '1')\n"
    )
    node = job.launch("a", [sys.executable, "-m", "phalanx_launcher", "--max-restarts=1", "fails.py"])
    assert node.exit_code() == 0 and node.lines("succeeded in RRP epoch 2") and not node.lines("cold")


def test_the_launchers_look_at_the_features_does_not_import_the_compiler():
    """That takes seconds, and sets TORCHINDUCTOR_CACHE_DIR, which workers would inherit."""
    code = "from phalanx_train.compat import features; features.notices()\n"
    code += "import sys; print('torch._dynamo' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "False\n"
