"""A Trainer on one rank, resumed from each of its steps, for each kind of data. The agent is a stand-in."""

import contextlib
import gc
import importlib
import logging
import random
from unittest import mock

import pytest
import torch

from phalanx_train.errors import StateError
from phalanx_train.shards.tree import flatten, unflatten
from phalanx_train.worker.contents import random_state
from tests.harness.job import SCRIPTS

pytestmark = pytest.mark.filterwarnings("ignore:.*(pin_memory|worker processes)")

SAMPLES, STEPS = 18, 12  # an epoch is nine batches: four whole steps and a short one
IN_PROCESS = ["random collator", "seeded collator", "counting collator", "random data set", "seeded data set"]
IN_PROCESS += ["grouped by length", "unseedable sampler", "ignore_data_skip"]
IN_PROCESS += ["stream", "stream on each rank", "hub stream"]
IN_WORKERS = [f"{data} in {which}workers" for data in ("plain", "random", "stream") for which in ("", "persistent ")]


@pytest.fixture
def data(monkeypatch):
    monkeypatch.syspath_prepend(SCRIPTS)
    module, threads = importlib.import_module("trainer_data"), torch.get_num_threads()
    torch.set_num_threads(1)
    gc.freeze()  # each `train` collects garbage, which would take most of the time
    yield module
    gc.unfreeze()
    torch.set_num_threads(threads)


@contextlib.contextmanager
def agent(snapshot=None, resizable=False, is_relaunch=False):
    """Gives a Trainer the snapshot to resume from, and yields those that it takes, by step."""
    snapshots = {}

    def saved():
        tensors, tree = snapshot
        return unflatten(tree, lambda path: tensors[path].clone())

    class State:
        def __init__(self, **objects):
            self.objects = objects
            if snapshot:
                for name, each in objects.items():
                    each.load_state_dict(saved()[name])
                random_state.reinstate(saved()["random"])

        def commit(self, **_):
            self.step += 1
            state = {name: each.state_dict() for name, each in self.objects.items()}
            tensors, tree = flatten(state | {"random": random_state.capture()})
            snapshots[self.step] = {path: each.clone() for path, each in tensors.items()}, tree

    with (
        mock.patch("phalanx_train.worker.session.current") as current,
        mock.patch("phalanx_train.hf.callback._TrainerState", State),
    ):
        current().preview.side_effect = lambda name: snapshot and saved()[name]
        current().resizable, current().identity.is_same_launch = resizable, not is_relaunch
        yield snapshots


@pytest.fixture
def train(data, tmp_path):
    from phalanx_train.hf import PhalanxCallback

    def train(kind, callbacks=(), own=None, change=lambda trainer: None, **options):
        callback, options = PhalanxCallback(), {"max_steps": STEPS} | options
        trainer = data.make_trainer(kind, SAMPLES, tmp_path, [callback, *callbacks], **options)
        change(trainer)
        trainer.train(resume_from_checkpoint=callback.resume_path() or own)
        return data.outcome(trainer)

    return train


def assert_resumes(train, caplog, *args, steps=None, **kwargs):
    expected = train(*args, **kwargs)
    with agent() as snapshots:
        assert train(*args, **kwargs) == expected
    assert len(snapshots) > 4
    for step in steps or snapshots:
        with agent(snapshots[step]) as later:
            assert train(*args, **kwargs) == expected, f"from step {step}"
        if step + 1 in later and step % 3 == 0:
            with agent(later[step + 1]):
                assert train(*args, **kwargs) == expected, f"from step {step}, and again from the next"
    assert not [each for each in caplog.records if each.name.startswith("phalanx") and each.levelno >= logging.WARNING]


@pytest.mark.slow
@pytest.mark.parametrize("kind", IN_PROCESS)
def test_it_ends_as_a_trainer_with_no_agent_does_from_any_step(train, caplog, kind):
    assert_resumes(train, caplog, kind)


@pytest.mark.slow
@pytest.mark.parametrize("kind", IN_WORKERS)
def test_so_it_does_with_loader_workers(train, caplog, kind):
    assert_resumes(train, caplog, kind, steps=[3, 5, 11])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["random collator", "stream"])
def test_so_it_does_with_a_loader_that_accelerate_has_not_prepared(train, caplog, kind):
    def change(trainer):
        shuffle = kind != "stream"
        trainer.get_train_dataloader = lambda: torch.utils.data.DataLoader(
            trainer.train_dataset, 3, shuffle=shuffle, collate_fn=trainer.data_collator
        )

    assert_resumes(train, caplog, kind, change=change)


@pytest.mark.slow
def test_so_it_does_if_a_callback_draws_and_cuts_epochs_short(train, caplog):
    from transformers import TrainerCallback

    class Cutter(TrainerCallback):
        def on_train_begin(self, *_, **__):
            torch.rand(1)

        on_epoch_begin = on_train_begin

        def on_step_end(self, args, state, control, **_):
            control.should_epoch_stop = state.global_step == 2

    assert_resumes(train, caplog, "random collator", [Cutter()])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["random collator", "hub stream"])
def test_so_it_does_if_it_began_from_a_checkpoint_of_trainers_own(train, caplog, tmp_path, kind):
    train(kind, save_strategy="steps", save_steps=2)
    assert_resumes(train, caplog, kind, own=str(tmp_path / "checkpoint-2"))


def test_a_resume_loads_two_batches_again_and_not_the_epoch(train, data):
    with agent() as snapshots:
        train("seeded data set")
    with agent(snapshots[4]), mock.patch.object(data, "row", wraps=data.row) as row:
        train("seeded data set", max_steps=5)
    assert row.call_count == 2 * (2 + 1)


def test_data_that_cannot_be_repeated_gets_a_warning(train, caplog):
    def change(trainer):
        trainer.train_dataset.draw = random.SystemRandom().random

    with agent() as snapshots:
        train("random data set", change=change, max_steps=3)
    with agent(snapshots[2]):
        train("random data set", change=change, max_steps=3)
    assert "gives other batches than before the checkpoint" in caplog.text


def test_a_stream_that_has_become_shorter_is_refused(train):
    with agent() as snapshots:
        train("stream", max_steps=4)
    with agent(snapshots[3]), pytest.raises(StateError, match="ended after 2 batches, and had given 6"):
        train("stream", change=lambda trainer: setattr(trainer.train_dataset, "count", 4))


@pytest.mark.parametrize(
    ("kind", "options", "complaint"),
    [
        ("stream on each rank", {}, "each rank reads its own stream.*ignore_data_skip=True"),
        ("plain in workers", {"dataloader_in_order": False}, "dataloader_in_order=False"),
    ],
)
def test_what_could_not_go_on_is_refused_before_a_step(train, kind, options, complaint):
    with agent(resizable=True) as snapshots, pytest.raises(StateError, match=complaint):
        train(kind, **options)
    assert not snapshots


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setting", "sizes"),
    [
        *[("per_device_train_batch_size", sizes) for sizes in [(2, 3), (3, 1), (1, 4, 2), (4, 4, 1)]],
        *[("gradient_accumulation_steps", sizes) for sizes in [(1, 3), (4, 1, 2)]],
    ],
)
def test_another_batch_size_still_sees_each_sample_once_an_epoch_and_ends_the_schedule(train, setting, sizes):
    seen, snapshot = [], None

    def change(trainer):
        trainers.append(trainer)
        trainer.model.register_forward_pre_hook(
            lambda _, __, inputs: by_step.setdefault(trainer.state.global_step, []).extend(inputs["labels"].tolist()),
            with_kwargs=True,
        )

    for step, size in enumerate(sizes):
        by_step, trainers = {}, []
        with agent(snapshot) as snapshots:
            train("seeded data set", change=change, max_steps=-1, num_train_epochs=2, **{setting: size})
        seen += by_step.pop(step)
        snapshot = snapshots[step + 1]
    seen += [each for samples in by_step.values() for each in samples]
    assert sorted(seen[:SAMPLES]) == sorted(seen[SAMPLES:]) == list(range(SAMPLES))
    state = trainers[0].state
    assert (state.global_step, state.epoch, trainers[0].lr_scheduler.get_last_lr()[0]) == (state.max_steps, 2, 0)


def test_the_runtime_counts_the_time_before_the_checkpoint(train):
    with agent() as snapshots:
        train("seeded data set", max_steps=4)
    tensors, tree = snapshots[2]
    state, trainers = unflatten(tree, tensors.__getitem__), []
    state["trainer"]["seconds"] = 1000.0
    with agent(flatten(state)):
        train("seeded data set", max_steps=4, change=trainers.append)
    metrics = trainers[0].state.log_history[-1]
    assert metrics["train_runtime"] > 1000
    assert (metrics["train_steps_per_second"], metrics["train_samples_per_second"]) == (0.004, 0.016)


def with_state(name, *arguments):
    """A `change` that gives a Trainer one of the things in trainer_attributes.py."""
    return lambda trainer: getattr(importlib.import_module("trainer_attributes"), name)(trainer, *arguments)


@pytest.mark.slow(but=["average"])
@pytest.mark.parametrize(
    "name", ["average", "anchor", "baseline", "meters", "lazy_log", "late_hook", "late_clipping", "loss_with_a_global"]
)
def test_what_callbacks_and_a_subclass_keep_in_attributes_goes_on(train, caplog, name):
    assert_resumes(train, caplog, "plain", change=with_state(name), steps=[1, 3, 5, 8])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["plain", "plain in workers"])
@pytest.mark.parametrize("name", ["counters", "curriculum", "by_step", "closure", "reshuffled", "shards"])
def test_so_does_what_the_data_keeps(train, caplog, kind, name):
    assert_resumes(train, caplog, kind, change=with_state(name), steps=[3, 5, 7, 11])


@pytest.mark.slow
def test_so_does_a_count_in_persistent_workers(train, caplog):
    assert_resumes(train, caplog, "plain in persistent workers", change=with_state("counters"), steps=[3, 5, 11])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["counters", "curriculum", "stream_with_a_level"])
def test_so_it_does_with_a_stream(train, caplog, name):
    assert_resumes(train, caplog, "stream", change=with_state(name), steps=[3, 5, 7, 11])


@pytest.mark.slow
def test_a_data_sets_cache_is_not_saved(train):
    with agent() as snapshots:
        train("plain", change=with_state("cached"))
    assert not [path for tensors, _ in snapshots.values() for path in tensors if "cache" in path]


@pytest.mark.slow
def test_a_module_that_a_callback_makes_in_mid_run_is_refused(train):
    with agent(), pytest.raises(StateError, match=r"Late\.0\.teacher has become a Net"):
        train("plain", change=with_state("late_teacher"))


@pytest.mark.slow
def test_a_resume_that_lacks_a_replaced_transform_is_refused(train):
    with agent() as snapshots:
        train("plain", change=with_state("replaced_once"))
    with agent(snapshots[4]) as later, pytest.raises(StateError, match=r"data\.draw had been replaced"):
        train("plain", change=with_state("replaced_once"))
    assert not later


@pytest.mark.slow
@pytest.mark.parametrize("name", ["time_limit", "signalled"])
def test_a_relaunch_trains_on_after_a_callback_has_stopped_training(train, name):
    trainers = []

    def change(trainer):
        with_state(name, not trainers)(trainer)
        trainers.append(trainer)

    with agent() as snapshots:
        train("plain", change=change)
    with agent(snapshots[2 if name == "time_limit" else 3], is_relaunch=True):
        train("plain", change=change)
    assert [each.state.global_step for each in trainers] == [3, STEPS]
