"""One job trains an engine of each kind through faults. These fail if DeepSpeed changes the names that we rely on."""

import shutil

import pytest
from safetensors.torch import load_file

from phalanx_launcher.cli.main import run_operator
from phalanx_train.shards.layout import ShardLayout
from tests.deepspeed.jobs import states, under_torchrun, with_faults
from tests.harness.job import SCRIPTS
from tests.hf.gang import RANKS

pytestmark = pytest.mark.slow

SCRIPT = SCRIPTS / "zero_engines.py"
EPOCHS, STEPS = 4, 20  # micro-steps, of which two make an optimizer step
# Where the workers stand when a fault ends each epoch of the job, and the last optimizer step before that.
FAULTS = [
    (4, 2),  # a node. Step 3 has been committed, between two backward passes
    (11, 10),  # after an epoch's end
    (14, 12),
]


@pytest.mark.timeout(300)
def test_a_job_that_loses_a_node_and_a_worker_ends_with_the_bits_of_a_run_under_torchrun(tmp_path):
    arguments = SCRIPT, 2, "zero2", "zero3_bf16"
    run, reference = with_faults(tmp_path, [(4, 2), (8, 6)], *arguments), under_torchrun(tmp_path, *arguments)
    assert [point.step for point in run.points.seen("restored", rank=0)] == [2, 6]
    final = states(run.points, "finished")
    assert len(final) == RANKS and final == states(reference.points, "finished")
    assert run.digests() == reference.digests()


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return with_faults(tmp_path_factory.mktemp("zero"), FAULTS, SCRIPT, EPOCHS)


@pytest.mark.timeout(600)
def test_every_stage_and_precision_ends_with_the_bits_of_a_run_under_torchrun(run, tmp_path):
    reference = under_torchrun(tmp_path, SCRIPT, EPOCHS)
    final = states(run.points, "finished")
    assert len(final) == RANKS and final == states(reference.points, "finished")
    assert run.digests() == reference.digests() and len(set(run.digests().values())) == RANKS
    assert final[0]["zero0_fp16"]["scale"] > 2**17  # where it began
    for name in ("zero2_fp16", "zero3_fp16"):  # the loss scaler has skipped some steps, and not all
        steps, *_, skipped = final[0][name]["counters"]
        assert 0 < skipped < steps


def test_a_snapshot_that_is_due_between_two_backward_passes_waits_for_the_step(run):
    assert [point.step for point in run.points.seen("restored", rank=0)] == [step for _, step in FAULTS]


def test_deepspeed_is_preloaded(run):
    assert run.first.lines("warm, now with deepspeed")
    assert not run.first.lines("each restart imports")


def test_what_the_ranks_keep_identical_is_stored_once(run):
    (folder,) = run.cold.glob(f"step-*{STEPS}-*")
    layouts = [ShardLayout.read(memoryview(path.read_bytes())) for path in folder.glob("rank-*")]
    for path in ("zero2_fp16/wide.weight", "zero2_fp16/frozen.weight", "zero0_fp16.deepspeed/masters/1"):
        rows = sum(each.pieces[path].shape[0] for each in layouts if path in each.pieces)
        assert rows == layouts[0].tensors[path].shape[0]
    assert not [path for path in layouts[0].tensors if path.startswith("zero3.deepspeed/masters")]  # they are weights


@pytest.mark.parametrize("ranks", [2, pytest.param(4, marks=pytest.mark.campaign)])
def test_a_relaunch_at_another_world_size_has_the_same_whole_state_and_trains_on(run, job, tmp_path, ranks):
    cold = shutil.copytree(run.cold, tmp_path / "cold")
    job.configure(SCRIPT, EPOCHS + 1, nproc_per_node=ranks, cold_dir=cold, cold_resume="latest")
    assert job.start("a").exit_code(180) == 0
    saved = states(run.points, "finished")[0]
    assert states(job.points, "restored") == dict.fromkeys(range(ranks), saved)
    for name, state in states(job.points, "finished")[0].items():
        assert state["masters"] != saved[name]["masters"]


@pytest.mark.parametrize("name", ["zero0", "zero2_fp16", "zero3", "zero3_bf16"])
def test_an_export_has_the_whole_weights(run, tmp_path, monkeypatch, name):
    monkeypatch.syspath_prepend(SCRIPTS)
    from zero_models import Net, digest

    assert run_operator(["export", str(run.cold), str(tmp_path / "model.safetensors"), "--module", name]) == 0
    model, weights = Net(), load_file(tmp_path / "model.safetensors")
    model.to(weights["first.weight"].dtype).load_state_dict(weights)
    assert digest(model.parameters()) == states(run.points, "finished")[0][name]["weights"]
