"""Loops of other shapes resume bit for bit too. These fail if torch changes the private names that we rely on."""

import pytest
import torch

STEPS = 9


def assert_resumes_exactly(make_job, recipe, ranks, *arguments):
    undisturbed, job = make_job(), make_job()
    for each in (undisturbed, job):
        each.configure("recipes.py", recipe, STEPS, *arguments, nproc_per_node=ranks, snapshot_every=1)
    assert undisturbed.start("a").exit_code() == 0

    holds = [job.points.hold("step", epoch=epoch, step=step) for epoch, step in enumerate((2, 4, 5, 8), start=1)]
    node = job.start("a")
    for hold in holds:
        job.kill_worker(hold, sealed=hold.fields["step"] - 1)
    assert node.exit_code() == 0
    assert [point.epoch for point in job.points.seen("finished")] == [5] * ranks
    assert job.digests() == undisturbed.digests()


@pytest.mark.slow(but=["epochs"])
@pytest.mark.parametrize(
    "recipe",
    ["epochs", "accumulation", *(pytest.param(each, marks=pytest.mark.campaign) for each in ("persistent", "drift"))],
)
def test_on_three_ranks(make_job, recipe):
    assert_resumes_exactly(make_job, recipe, 3)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.device_count(), reason="needs a GPU")
@pytest.mark.parametrize("recipe", ["epochs", "accumulation"])
def test_on_cuda_and_nccl(make_job, recipe):
    if recipe == "accumulation":
        pytest.importorskip("torchdata")
    assert_resumes_exactly(make_job, recipe, min(torch.cuda.device_count(), 4), "cuda")
