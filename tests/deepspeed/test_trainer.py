"""A Trainer that uses DeepSpeed, with PhalanxCallback."""

import os
import shutil

import pytest
import torch

from phalanx_launcher.cli.main import run_operator
from tests.deepspeed.jobs import states, under_torchrun, with_faults
from tests.harness.job import SCRIPTS
from tests.hf.gang import RANKS

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

SCRIPT = SCRIPTS / "zero_trainer.py"
FAULTS = [(4, 3), (5, 4)]  # a node in mid-epoch, and a worker after an epoch's end, with its evaluation and its save


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    from transformers import GPT2Config, GPT2LMHeadModel

    folder, sizes = tmp_path_factory.mktemp("base"), {"n_positions": 8, "n_embd": 16, "n_layer": 1, "n_head": 2}
    torch.manual_seed(0)
    GPT2LMHeadModel(GPT2Config(vocab_size=50, **sizes, bos_token_id=0, eos_token_id=0)).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def run(tmp_path_factory, base):
    return with_faults(tmp_path_factory.mktemp("trainer"), FAULTS, SCRIPT, base, "zero3", 2)


def exported(cold, folder):
    assert run_operator(["export", str(cold), str(folder)]) == 0
    return os.fspath(folder)


def weights_of(model, monkeypatch):
    monkeypatch.syspath_prepend(SCRIPTS)
    from zero_models import digest

    return {name: digest([each]) for name, each in model.named_parameters()}


def test_a_job_that_loses_a_node_and_a_worker_ends_as_under_torchrun(run, base, tmp_path):
    assert [point.step for point in run.points.seen("restored", rank=0)] == [0, 3, 4]
    final = states(run.points, "finished")
    assert [each["counters"] for each in final.values()] == [[3, RANKS, 8]] * RANKS
    assert final == states(under_torchrun(tmp_path, SCRIPT, base, "zero3", 2).points, "finished")


def test_from_pretrained_loads_the_export_of_zero_3(run, tmp_path, monkeypatch):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(exported(run.cold, tmp_path / "tuned"))
    assert weights_of(model, monkeypatch) == states(run.points, "finished")[0]["weights"]


def test_a_relaunch_at_another_world_size_has_the_weights_and_a_schedule_for_its_steps(run, base, job, tmp_path):
    cold = shutil.copytree(run.cold, tmp_path / "cold")
    job.configure(SCRIPT, base, "zero3", 3, cold_dir=cold, cold_resume="latest")
    assert job.start("a").exit_code(180) == 0
    assert job.points.seen("restored")[0].weights == states(run.points, "finished")[0]["weights"]
    final = states(job.points, "finished")[0]
    assert final["counters"] == [3, 1, 8 + 11]  # one rank takes 11 steps for an epoch
    assert [each["learning_rate"] for each in final["log"] if "learning_rate" in each][-1] == pytest.approx(0.02 / 17)


def test_a_schedule_of_deepspeeds_is_refused_where_a_resize_would_change_its_length(base, job):
    job.configure(SCRIPT, base, "zero1", 1, nnodes="1:2", rdzv_conf="last_call_timeout=1")
    node = job.start("a")
    assert node.exit_code(180) == 1
    assert node.lines("DeepSpeed has the learning-rate schedule. Set max_steps") and not job.points.seen("step")


@pytest.mark.campaign
@pytest.mark.parametrize("variant", ["zero0", "zero1", "zero2_lora", "zero3_lora"])
def test_it_resumes_exactly_whoever_makes_the_optimizer_and_the_scheduler(base, job, tmp_path, monkeypatch, variant):
    job.configure(SCRIPT, base, variant, 1, snapshot_every=1, max_restarts=1, cold_dir=tmp_path / "cold")
    hold = job.points.hold("step", epoch=1, step=6)
    node = job.start("a")
    job.points.wait("step", 1, timeout=180, **hold.fields)
    job.kill_worker(hold, sealed=5)
    assert node.exit_code(180) == 0
    assert [point.step for point in job.points.seen("restored")] == [0, 5]
    final = states(job.points, "finished")
    assert final == states(under_torchrun(tmp_path, SCRIPT, base, variant, 1, ranks=1).points, "finished")
    if variant == "zero3_lora":
        from peft import AutoPeftModelForCausalLM

        model = AutoPeftModelForCausalLM.from_pretrained(exported(tmp_path / "cold", tmp_path / "tuned"))
        assert weights_of(model, monkeypatch) == final[0]["weights"]
