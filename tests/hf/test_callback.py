"""What needs no job: the callback outside phalanx-run, its refusals, and what it saves of a PEFT model."""

import importlib
from unittest import mock

import pytest
import torch

from phalanx_train.errors import StateError


@pytest.fixture
def hf():
    """Imported late, so that collecting the other tests does not pay for transformers."""
    return importlib.import_module("phalanx_train.hf")


@pytest.fixture
def under_an_agent():
    with mock.patch("phalanx_train.worker.session.current") as current:
        current().preview.return_value = None
        current().open.return_value = None
        current().resizable = False
        yield current()


def commits(session):
    """Each step, and whether its snapshot was forced."""
    return [(call.args[1], call.args[3]) for call in session.commit.mock_calls]


class Line(torch.nn.Linear):
    def forward(self, x):
        return {"loss": super().forward(x).square().mean()}


@pytest.fixture
def make_trainer(tmp_path):
    from transformers import Trainer, TrainingArguments

    def make(*callbacks, **options):
        torch.manual_seed(0)
        options = {"max_steps": 3, "save_strategy": "no", "use_cpu": True, "disable_tqdm": True} | options
        data = [{"x": row} for row in torch.randn(16, 4)]
        args = TrainingArguments(str(tmp_path), **options)
        return Trainer(Line(4, 4), args, train_dataset=data, eval_dataset=data, callbacks=list(callbacks))

    return make


def test_outside_phalanx_run_it_does_nothing(hf, make_trainer, tmp_path):
    callback = hf.PhalanxCallback()
    plain, trainer = make_trainer(), make_trainer(callback)
    for _ in range(2):
        assert callback.resume_path() is None
        plain.train()
        trainer.train(resume_from_checkpoint=callback.resume_path())
    assert torch.equal(trainer.model.weight, plain.model.weight)
    assert vars(trainer).keys() == vars(plain).keys() and not list(tmp_path.iterdir())


def test_it_commits_each_step_forces_the_last_and_then_lets_go(hf, make_trainer, under_an_agent):
    plain, trainer = make_trainer(), make_trainer(hf.PhalanxCallback())
    plain.train()
    trainer.train()
    assert commits(under_an_agent) == [(1, False), (2, False), (3, True)]
    assert vars(trainer).keys() == vars(plain).keys()
    trainer.train()
    assert commits(under_an_agent)[3:] == [(4, True), (5, False), (6, True)]


@pytest.mark.parametrize("kept", ["Trainer", "optimizer"])
def test_a_call_that_goes_on_with_what_the_last_did_not_save_is_refused(hf, make_trainer, under_an_agent, kept):
    first, second, third = (make_trainer(hf.PhalanxCallback()) for _ in range(3))
    first.train()
    second.train()
    third.model, third.optimizer = first.model, first.optimizer.optimizer
    with pytest.raises(StateError, match=f"goes back to the {kept} of an earlier one"):
        (first if kept == "Trainer" else third).train()
    assert len(commits(under_an_agent)) == 6


def test_a_call_after_one_that_raised_is_refused(hf, make_trainer, under_an_agent):
    trainer = make_trainer(hf.PhalanxCallback())
    with mock.patch.object(trainer, "training_step", side_effect=MemoryError), pytest.raises(MemoryError):
        trainer.train()
    with pytest.raises(StateError, match=r"another call of train\(\), since the last one did not come to its end"):
        trainer.train()


def test_the_loop_is_said_to_have_ended_before_the_best_model_is_loaded(hf, make_trainer, under_an_agent):
    options = {"eval_strategy": "steps", "save_strategy": "steps", "eval_steps": 1, "save_steps": 1}
    best = {"load_best_model_at_end": True, "metric_for_best_model": "step", "greater_is_better": False}
    trainer, weights = make_trainer(hf.PhalanxCallback(), **options, **best), {}
    trainer.evaluate = lambda **_: {"eval_step": trainer.state.global_step}
    under_an_agent.commit.side_effect = lambda _, step, *__: weights.update({step: trainer.model.weight.clone()})
    under_an_agent.end_loop.side_effect = lambda step: weights.update({("end", step): trainer.model.weight.clone()})
    trainer.train()
    assert weights["end", 3].equal(weights[3]) and trainer.model.weight.equal(weights[1])
    assert not weights[3].equal(weights[1])


def test_a_job_can_begin_from_a_checkpoint_of_trainers_own(hf, make_trainer, under_an_agent, tmp_path):
    make_trainer(max_steps=2, save_strategy="steps").train()
    callback = hf.PhalanxCallback()
    make_trainer(callback).train(resume_from_checkpoint=callback.resume_path() or str(tmp_path / "checkpoint-2"))
    assert commits(under_an_agent) == [(3, True)]


def test_a_run_that_stopped_early_stays_stopped(hf, make_trainer, under_an_agent):
    from transformers import EarlyStoppingCallback

    def train():
        callback, stopper = hf.PhalanxCallback(), EarlyStoppingCallback(2, early_stopping_threshold=100)
        trainer = make_trainer(callback, stopper, max_steps=9, eval_strategy="steps", eval_steps=1, **best)
        trainer.can_return_loss = True
        trainer.train(resume_from_checkpoint=callback.resume_path())
        return trainer.state.global_step

    best, saved = {"metric_for_best_model": "loss"}, {}
    under_an_agent.commit.side_effect = lambda *_: saved.update(
        under_an_agent.open.call_args.args[1]["trainer"].state_dict()
    )
    assert train() == 3
    hf.calls._by_session.clear()  # as in a new process
    under_an_agent.preview.return_value = saved
    under_an_agent.open.side_effect = lambda _, objects, *__: objects["trainer"].load_state_dict(saved)
    assert train() == 3


def test_a_trainer_that_lacks_the_callback_cannot_resume_from_its_path(hf, make_trainer, under_an_agent):
    under_an_agent.preview.return_value = {"state": '{"global_step": 1, "train_batch_size": 8}'}
    callback = hf.PhalanxCallback()
    with pytest.raises(StateError, match="must be among the Trainer's callbacks"):
        make_trainer().train(resume_from_checkpoint=callback.resume_path())
    with pytest.raises(StateError, match="there is a checkpoint of step 1"):
        make_trainer(callback).train()


def test_a_later_call_that_resumes_from_a_folder_of_trainers_own_is_refused(hf, make_trainer, under_an_agent, tmp_path):
    """That folder may be of the last step, after which Trainer would leave the checkpoint's remaining steps out."""
    make_trainer(save_strategy="steps").train()
    trainer = make_trainer(hf.PhalanxCallback())
    calls = hf.calls.of(under_an_agent)
    calls.number, calls._saved = 1, [{}, {"state": '{"global_step": 1}'}]
    with pytest.raises(StateError, match="there is a checkpoint of step 1"):
        trainer.train(resume_from_checkpoint=str(tmp_path / "checkpoint-3"))


@pytest.mark.parametrize(
    ("objects", "options", "complaint"),
    [
        ({}, {"auto_find_batch_size": True}, "does not work with auto_find_batch_size"),
        ({"model": torch.zeros(1)}, {}, "saves the Trainer's own model"),
    ],
)
def test_what_cannot_resume_is_refused_before_a_step(hf, make_trainer, under_an_agent, objects, options, complaint):
    with pytest.raises(StateError, match=complaint):
        make_trainer(hf.PhalanxCallback(**objects), **options).train()
    assert not under_an_agent.commit.called


def test_a_peft_models_frozen_weights_are_left_out(hf, make_trainer, under_an_agent):
    trainer = make_trainer(hf.PhalanxCallback())
    trainer.model.peft_config = {"default": object()}
    trainer.model.weight.requires_grad_(False)
    trainer.train()
    saved = under_an_agent.open.call_args.args[1]["model"]
    assert list(saved.state_dict()) == ["bias"]
    saved.load_state_dict({"bias": torch.ones(4)})
    assert torch.equal(trainer.model.bias, torch.ones(4))
