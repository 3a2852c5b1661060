"""What a resumed Trainer makes of things outside the checkpoint: frozen weights, and its own checkpoint folders."""

import copy
import re
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch

from phalanx_train.errors import StateError
from tests.harness.machine import ROOT, tool


class Killed(Exception):
    pass


class Job:
    """Stands in for the agent: it keeps a snapshot of one step, and gives that to the next start."""

    def __init__(self, folder):
        self.folder, self.snapshot = folder, None

    def start(self, model, snapshot_at=None, killed_at=None, scores=None, callbacks=(), **options):
        from transformers import Trainer, TrainingArguments

        from phalanx_train.hf import PhalanxCallback

        job = self

        class State:
            def __init__(self, **objects):
                self.objects, self.step = objects, 0
                for name, saved in (job.snapshot or {}).items():
                    assert saved.keys() == objects[name].state_dict().keys() or name != "model"
                    objects[name].load_state_dict(copy.deepcopy(saved))
                if job.snapshot:
                    torch.set_rng_state(job.random)

            def commit(self, **_):
                self.step += 1
                if self.step == snapshot_at:
                    job.snapshot = copy.deepcopy({name: each.state_dict() for name, each in self.objects.items()})
                    job.random = torch.get_rng_state()
                if self.step == killed_at:
                    raise Killed

        rows = [{"input_ids": ids, "labels": ids} for ids in torch.arange(128).reshape(16, 8) % 50]
        options = {"max_steps": 8, "save_strategy": "no", "use_cpu": True, "disable_tqdm": True} | options
        args, callback = TrainingArguments(str(self.folder / "out"), learning_rate=0.01, **options), PhalanxCallback()
        trainer = Trainer(
            model,
            args,
            train_dataset=rows,
            eval_dataset=rows[:2],
            compute_metrics=lambda _: {"score": scores.get(trainer.state.global_step, 0.1)},
            callbacks=[callback, *callbacks],
        )
        with mock.patch("phalanx_train.worker.session.current") as current, mock.patch(STATE, State):
            current().resizable = False
            current().preview.side_effect = lambda name: self.snapshot and self.snapshot[name]
            trainer.train(resume_from_checkpoint=callback.resume_path())
        return trainer

    def start_and_die(self, *args, **kwargs):
        with pytest.raises(Killed):
            self.start(*args, **kwargs)

    def folders(self):
        return sorted(path.name for path in (self.folder / "out").iterdir())


STATE = "phalanx_train.hf.callback._TrainerState"


@pytest.fixture
def run(tmp_path):
    return Job(tmp_path)


def gpt(seed=0):
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(seed)
    return GPT2LMHeadModel(GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0))


def lora(base, seed=0, tokens=50):
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_pretrained(base)
    model.resize_token_embeddings(tokens, mean_resizing=False)
    return get_peft_model(model, LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True))


def same(one, other):
    return all(torch.equal(value, other.state_dict()[key]) for key, value in one.state_dict().items())


@pytest.mark.slow
@pytest.mark.parametrize("shard", ["1GB", "8KB"])
def test_frozen_rows_that_are_drawn_at_each_start_are_saved_and_the_base_model_is_not(run, tmp_path, shard):
    gpt().save_pretrained(tmp_path / "base", max_shard_size=shard)
    whole = run.start(lora(tmp_path / "base", seed=1, tokens=54), snapshot_at=3).model
    assert [key.split(".")[-2] for key in run.snapshot["model"] if "lora" not in key] == ["wte", "lm_head"]
    assert same(run.start(lora(tmp_path / "base", seed=2, tokens=54)).model, whole)


@pytest.mark.slow
def test_a_resume_over_another_base_model_is_stopped_and_checksums_are_computed_once_a_start(run, tmp_path):
    from phalanx_train.hf import adapters

    base = gpt()
    base.save_pretrained(tmp_path / "base")
    with mock.patch.object(adapters, "checksum", wraps=adapters.checksum) as checksum:
        run.start(lora(tmp_path / "base"), snapshot_at=3)
    assert checksum.call_count == len(base.state_dict())
    assert all("lora" in key for key in run.snapshot["model"])
    base.transformer.ln_f.bias.data[3] = 1e-30
    base.save_pretrained(tmp_path / "base")
    with pytest.raises(StateError, match=r"transformer\.ln_f\.bias changed since the last start.*set_seed"):
        run.start(lora(tmp_path / "base"))


def test_a_checkpoint_with_no_checksums_and_no_frozen_weights_still_loads(run, tmp_path):
    gpt().save_pretrained(tmp_path / "base")
    whole = run.start(lora(tmp_path / "base", tokens=54), snapshot_at=3).model
    del run.snapshot["trainer"]["frozen"]
    run.snapshot["model"] = {key: value for key, value in run.snapshot["model"].items() if "lora" in key}
    assert same(run.start(lora(tmp_path / "base", tokens=54)).model, whole)


BEST = {"eval_strategy": "steps", "eval_steps": 2, "save_strategy": "steps", "save_steps": 2, "save_total_limit": 1}
BEST |= {"load_best_model_at_end": True, "metric_for_best_model": "score"}


@pytest.mark.slow(but=["half deleted"])
@pytest.mark.parametrize("mishap", [None, "half deleted", "twice", "another run's"])
def test_the_best_model_of_the_lost_steps_is_kept_if_their_repeat_finds_no_better(run, tmp_path, mishap):
    from transformers import GPT2LMHeadModel

    if mishap == "another run's":
        Job(tmp_path / "other").start(gpt(1), scores={6: 0.99}, **BEST)
    run.start_and_die(gpt(), snapshot_at=3, killed_at=5, scores={2: 0.9, 4: 0.91}, **BEST)
    assert run.folders() == ["checkpoint-4"]
    best = copy.deepcopy(GPT2LMHeadModel.from_pretrained(tmp_path / "out" / "checkpoint-4"))
    if mishap == "half deleted":
        shutil.copytree(tmp_path / "out/checkpoint-4", tmp_path / "out/checkpoint-2")
        (tmp_path / "out/checkpoint-2/model.safetensors").unlink()
    elif mishap == "twice":
        run.start_and_die(gpt(), killed_at=7, scores={4: 0.89}, **BEST)
    elif mishap:
        shutil.move(tmp_path / "other/out/checkpoint-6", tmp_path / "out")
        ours, theirs = (tmp_path / f"out/checkpoint-{step}/trainer_state.json" for step in (4, 6))
        runtime = re.search(r'"eval_runtime": [\d.]+', ours.read_text())[0]  # rounded, and so often the same
        theirs.write_text(re.sub(r'"eval_runtime": [\d.]+', runtime, theirs.read_text()))
    trainer = run.start(gpt(), scores={4: 0.89}, **BEST)
    assert run.folders() == [Path(trainer.state.best_model_checkpoint).name] == ["checkpoint-4-kept"]
    assert (trainer.state.best_metric, trainer.state.best_global_step) == (0.91, 4)
    assert same(trainer.model, best)


@pytest.mark.slow
def test_a_run_that_repeats_itself_ends_with_the_same_folders_and_stops_at_the_same_step(run, tmp_path):
    from transformers import EarlyStoppingCallback

    def options():
        scores = {2: 0.5, 4: 0.6, 6: 0.7}
        return BEST | {
            "save_total_limit": 2,
            "max_steps": 20,
            "scores": scores,
            "callbacks": [EarlyStoppingCallback(2)],
        }

    clean = Job(tmp_path / "clean")
    whole = clean.start(gpt(), **options())
    run.start_and_die(gpt(), snapshot_at=3, killed_at=7, **options())
    resumed = run.start(gpt(), **options())
    assert (resumed.state.global_step, run.folders()) == (whole.state.global_step, clean.folders())
    assert same(resumed.model, whole.model)


def test_a_folder_that_the_lost_steps_left_half_written_is_removed(run, tmp_path):
    run.start_and_die(gpt(), snapshot_at=3, killed_at=6, save_strategy="steps", save_steps=2)
    (tmp_path / "out/checkpoint-6/trainer_state.json").write_text("{")
    run.start(gpt(), max_steps=4, save_strategy="steps", save_steps=2)
    assert run.folders() == ["checkpoint-2", "checkpoint-4"]


@pytest.mark.campaign
def test_every_rank_ends_with_the_best_model_of_the_lost_steps(job):
    """Each rank's log has timings of its own, and only the first's are in Trainer's folders."""
    (job.folder / "train.py").write_text(
        "from pathlib import Path\n"
        "from tests.hf.test_resumes import BEST, Job, gpt\n"
        "run = Job(Path.cwd())\n"
        "run.start_and_die(gpt(), snapshot_at=3, killed_at=5, scores={2: 0.9, 4: 0.91}, **BEST)\n"
        "trainer = run.start(gpt(), scores={4: 0.89}, **BEST)\n"
        "best = Path(trainer.state.best_model_checkpoint).name\n"
        "Path(f'best-{trainer.args.process_index}').write_text(f'{best} {next(trainer.model.parameters()).sum()}')\n"
    )
    flags = "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"
    assert job.launch("a", [tool("torchrun"), *flags, "train.py"], PYTHONPATH=str(ROOT)).exit_code(200) == 0
    first, second = ((job.folder / f"best-{rank}").read_text() for rank in range(2))
    assert first == second and first.startswith("checkpoint-4-kept")
