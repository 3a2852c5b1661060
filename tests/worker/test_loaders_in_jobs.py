"""Real jobs whose loaders are not under `state.batches`."""

import textwrap

import pytest


@pytest.mark.slow
@pytest.mark.parametrize(
    "recipe",
    [
        "islice",
        *(pytest.param(each, marks=pytest.mark.campaign) for each in ("stateful", "accelerate", "accelerate-stateful")),
    ],
)
def test_a_resume_within_a_pass_and_at_its_end_is_exact_on_three_ranks(make_job, recipe):
    undisturbed, job = make_job(), make_job()
    for each in (undisturbed, job):
        each.configure("own_loaders.py", recipe, nproc_per_node=3, snapshot_every=1)
    assert undisturbed.start("a").exit_code() == 0

    holds = [job.points.hold("step", epoch=epoch, step=step) for epoch, step in enumerate((3, 5, 8), start=1)]
    node = job.start("a")
    for hold in holds:
        job.kill_worker(hold, sealed=hold.fields["step"] - 1)
    assert node.exit_code() == 0
    assert [point.epoch for point in job.points.seen("finished")] == [4] * 3
    assert job.digests() == undisturbed.digests()


def test_a_loader_that_would_begin_again_ends_the_job_with_one_line(job):
    script = """
    import torch, phalanx_train as phalanx
    batches = iter(torch.utils.data.DataLoader(range(50)))
    state = phalanx.State(total=(total := torch.zeros(())))
    for _ in range(state.step, 50):
        total += next(batches).item()
        state.commit()
    """
    (job.folder / "again.py").write_text(textwrap.dedent(script))
    job.configure(job.folder / "again.py")
    node = job.start("a")
    assert node.exit_code() == 1
    assert "line 7: the DataLoader over a range of 50 samples would begin its pass again" in node.says("job failed")
