"""Sharded models resume bit for bit, load at other world sizes, and can be exported."""

import pytest
import safetensors.torch
import torch

from phalanx_launcher.cli.main import run_operator
from phalanx_train.errors import PhalanxError
from tests.harness.releases import needs_fsdp_on_cpu

STEPS = 6


def run(job, script, ranks, argument=STEPS, **flags):
    job.configure(script, argument, nproc_per_node=ranks, snapshot_every=1, **flags)
    return job.start("a")


def reports(job, name):
    return {point.rank: (point.step, point.digest) for point in job.points.seen(name)}


@needs_fsdp_on_cpu
def test_fsdp2_hsdp_and_tp_survive_a_node_load_on_two_and_six_ranks_and_export(make_job, tmp_path):
    cold, undisturbed, job = tmp_path / "cold", make_job(), make_job()
    assert run(undisturbed, "sharded.py", 4, tp=2, cold_dir=cold).exit_code() == 0
    expected = reports(undisturbed, "finished")

    hold = job.points.hold("step", epoch=1, step=4)
    job.configure("sharded.py", STEPS, nnodes=2, nproc_per_node=2, tp=2, snapshot_every=1)
    a, b, c = job.gang("ab", spares="c")
    hold.reached(4)
    job.sealed(3)
    b.kill()
    assert (a.exit_code(), c.exit_code()) == (0, 0)
    assert {point.step for point in job.points.seen("restored", epoch=2)} == {3}
    assert reports(job, "finished") == expected

    for name, weights in torch.load(undisturbed.folder / "weights.pt").items():
        assert run_operator(["export", str(cold), str(tmp_path / name), "--module", name]) == 0
        plain = {key.removeprefix("module."): each for key, each in weights.items()}
        exported = safetensors.torch.load_file(tmp_path / name / "model.safetensors")
        torch.testing.assert_close(exported, plain, rtol=0, atol=0)

    for ranks, steps in ((2, STEPS), (6, STEPS + 1)):
        resized = make_job()
        assert run(resized, "sharded.py", ranks, steps, tp=2, cold_dir=cold, cold_resume="latest").exit_code() == 0
        assert reports(resized, "restored") == dict.fromkeys(range(ranks), expected[0])


@pytest.mark.slow
def test_pipeline_stages_keep_their_own_state_at_any_size(make_job, tmp_path):
    cold, job, halved = tmp_path / "cold", make_job(), make_job()
    hold = job.points.hold("finished", epoch=1)
    node = run(job, "stages.py", 4, pp=2, cold_dir=cold)
    hold.reached(4)
    saved = reports(job, "finished")
    job.kill_worker(hold, sealed=STEPS)
    assert node.exit_code() == 0
    assert reports(job, "restored") == saved and len({digest[1] for _, digest in saved.values()}) == 4

    assert run(halved, "stages.py", 2, pp=2, cold_dir=cold).exit_code() == 0
    assert reports(halved, "restored") == {0: saved[0], 1: saved[2]}

    export = ["export", str(cold), str(tmp_path / "out.safetensors")]
    with pytest.raises(PhalanxError, match=r"two pipeline stages have different tensors named 0\.weight"):
        run_operator(export)
    assert not list(tmp_path.glob("*out*"))
    assert run_operator([*export, "--ranks", "2-3"]) == 0
    stage = torch.nn.Sequential(torch.nn.Linear(5, 5), torch.nn.BatchNorm1d(5))
    stage.load_state_dict(safetensors.torch.load_file(export[-1]))
    assert stage[1].num_batches_tracked == STEPS


@pytest.mark.slow
@needs_fsdp_on_cpu
def test_weights_that_differ_between_groups_of_ranks_are_neither_resized_nor_exported_as_one(make_job, tmp_path):
    assert run(make_job(), "apart.py", 4, "pairs", cold_dir=tmp_path / "cold").exit_code() == 0
    for name in ("sharded", "replicated"):
        export = ["export", str(tmp_path / "cold"), str(tmp_path / name), "--module", name]
        with pytest.raises(PhalanxError, match="differs between ranks 0 and 2"):
            run_operator(export)
        assert run_operator([*export, "--ranks=2-3"]) == 0
    node = run(make_job(), "apart.py", 2, "pairs", cold_dir=tmp_path / "cold")
    assert node.exit_code() == 1 and node.lines("differs between data-parallel ranks")


@pytest.mark.slow
@needs_fsdp_on_cpu
def test_with_another_tp_a_groups_ranks_draw_alike(make_job, tmp_path):
    for tp, draws in ((1, 2), (2, 1)):
        job = make_job()
        assert run(job, "apart.py", 2, "buffers", tp=tp, cold_dir=tmp_path / "cold").exit_code() == 0
        assert len(set(job.digests().values())) == draws
    assert job.nodes[0].lines("resuming from step 1")


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_sharded_models_resume_on_gpus(make_job):
    undisturbed, job = make_job(), make_job()
    assert run(undisturbed, "sharded.py", 2, tp=2).exit_code() == 0
    hold = job.points.hold("step", epoch=1, step=5)
    node = run(job, "sharded.py", 2, tp=2)
    job.kill_worker(hold, sealed=4)
    assert node.exit_code() == 0 and reports(job, "finished") == reports(undisturbed, "finished")
