"""A real Trainer in this process, with no agent: it is stopped after every step, and begun again from a real shard."""

import argparse
import copy
import gc
import logging
import optparse
import random
import sys
import threading
from collections import defaultdict, deque
from pathlib import Path
from types import SimpleNamespace

import lightning as L
import numpy as np
import pytest
import torch
import torchmetrics
from lightning.pytorch import callbacks as stock
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins.io import AsyncCheckpointIO
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from omegaconf import OmegaConf
from torch import nn
from torch.optim import optimizer
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, Subset, WeightedRandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader

from phalanx_train import StateError
from phalanx_train.lightning import PhalanxCallback, refusals
from phalanx_train.lightning import callback as adapter
from phalanx_train.worker.checks.script import Checks
from phalanx_train.worker.checks.source import ScriptAnalysis
from phalanx_train.worker.contents.attributes import ModuleAttributes
from phalanx_train.worker.contents.tracked import TrackedObjects
from phalanx_train.worker.drill.digests import digest
from phalanx_train.worker.loaders.iterators import Iterators
from phalanx_train.worker.restore.load import restore
from phalanx_train.worker.restore.rewind import rewind
from tests.lightning.helpers import Meter
from tests.worker.test_checks import Checked
from tests.worker.test_loaders import unwatch
from tests.worker.test_restore import Checkpoint

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


class Killed(Exception):
    pass


class Job:
    """Stands for the session and the State. Each attempt saves its first commit, and dies `loses` commits later."""

    def __init__(self, loses=0, attempts=100):
        self.loses, self.attempts = loses, attempts
        self.saved, self.resumed_from, self.resizable, self.run_id = None, [], False, "run"
        self.identity = SimpleNamespace(is_same_launch=True)

    def run(self, script):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(adapter, "session", SimpleNamespace(current=lambda: self))
            patch.setattr(adapter, "_TrainerState", self.open)
            while True:
                self.attempts -= 1
                patch.setattr(optimizer, "_global_optimizer_post_hooks", optimizer.OrderedDict())
                gc.collect()
                gc.freeze()  # what earlier attempts have left on the heap is not this one's
                try:
                    return script()
                except Killed:
                    pass
                finally:
                    unwatch()

    def preview(self, name):
        return self.saved and copy.deepcopy(self.saved.home.held()[name])

    def open(self, **objects):
        self.tracked, self.commits, self.restoring = TrackedObjects(objects), 0, self.saved
        self.tracked.parts["attributes"] = ModuleAttributes(self.tracked.held)
        self.checks = Checks(
            self.tracked, ScriptAnalysis(sys._getframe(1), self, self.tracked.held), sys._getframe(1), False
        )
        self.tracked.parts["iterators"] = self.iterators = Iterators(objects, lambda: False, None, False)
        self.restored = self.saved is not None
        self.step = restore(self.tracked, self.saved) if self.saved else 0
        if self.restored:
            self.iterators.restored()
        self.resumed_from.append(self.step)
        return self

    def rewind(self):
        return rewind(self.tracked, self.restoring)

    def commit(self, snapshot):
        self.step, self.commits = self.step + 1, self.commits + 1
        self.iterators.commit()
        self.checks.left_out.commit()
        self.checks.left_out.check([], self.step)
        if self.commits == 1 or not self.attempts:
            self.saved = Checkpoint(self.tracked, self.step)
        if self.commits > self.loses and self.attempts:
            raise Killed

    def end_loop(self, step):
        assert step == self.step


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(logging.getLogger("lightning.pytorch"), "level", logging.ERROR)
    gc.freeze()
    yield
    gc.unfreeze()


class Numbers(Dataset):
    loads = 0

    def __init__(self, size=6, draws=False):
        self.size, self.draws, self.scale, self.own = size, draws, 1.0, random.Random(0)

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        Numbers.loads += 1
        noise = random.random() + self.own.random() + torch.rand(()).item() if self.draws else 0
        return torch.tensor([self.scale * index + noise])


class Stream(IterableDataset):
    def __init__(self):
        self.passes, self.own = 0, random.Random(0)

    def __iter__(self):
        self.passes += 1
        for index in self.own.sample(range(7), 7):
            yield torch.tensor([index + self.passes + 0.0])


class NoisyStream(IterableDataset):
    def __iter__(self):
        return (torch.rand(1) for _ in range(7))


class Counted(IterableDataset):
    def __init__(self):
        self.start = self.done = 0

    def __iter__(self):
        start, self.start = self.start, 0
        for self.done in range(start + 1, 12):
            Numbers.loads += 1
            yield torch.tensor([self.done + 0.0])

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.start = self.done = state["done"]


class Batches:
    def __init__(self, batches):
        self.batches = batches

    def __len__(self):
        return len(self.batches)

    def __iter__(self):
        return iter(self.batches)


class Reshuffling:
    def __init__(self):
        self.order = list(range(6))

    def __len__(self):
        return 6

    def __iter__(self):
        random.shuffle(self.order)
        return iter(self.order)


class Net(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(1, 8), nn.Dropout(0.3), nn.Linear(8, 1))
        self.seen = []

    def loss(self, batch):
        x = torch.cat([each for each in batch if each is not None]) if isinstance(batch, list) else batch
        self.seen.append([self.trainer.state.stage.value, x.flatten().tolist(), torch.rand(()).item()])
        return (self.net(x) - x).square().mean()

    def training_step(self, batch, index):
        loss = self.loss(batch)
        self.log("loss", loss, on_epoch=True, batch_size=1)
        self.log("worst", loss, on_step=False, on_epoch=True, reduce_fx=max)
        return loss

    def validation_step(self, batch, index):
        self.log("error", self.loss(batch), batch_size=1)

    def on_train_epoch_end(self):
        self.seen.append({name: float(value) for name, value in self.trainer.callback_metrics.items()})

    def configure_optimizers(self):
        optim = torch.optim.Adam([each for each in self.parameters() if each.requires_grad], 0.01)
        return [optim], [torch.optim.lr_scheduler.StepLR(optim, 1, 0.5)]


def shuffled(data=None, **options):
    return DataLoader(data or Numbers(), 2, shuffle=True, **options)


def script(train=shuffled, held_out=lambda: None, net=Net, callbacks=list, file=None, **settings):
    def run():
        L.seed_everything(0, verbose=False)
        module, callback = net(), PhalanxCallback()
        others = callbacks()
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "max_epochs": 3}
        quiet["enable_checkpointing"] = any(isinstance(each, stock.ModelCheckpoint) for each in others)
        run.trainer = trainer = L.Trainer(accelerator="cpu", callbacks=[callback, *others], **quiet | settings)
        trainer.fit(module, train(), held_out(), ckpt_path=callback.resume_path() or file)
        counters = trainer.global_step, trainer.current_epoch, trainer.fit_loop.epoch_loop._batches_that_stepped
        return module.seen, counters, digest({"net": module, "optimizers": trainer.optimizers})

    return run


def assert_resumes(run, loses=0):
    job = Job(loses)
    expected = run()
    assert job.run(run) == expected
    assert job.resumed_from == list(range(len(job.resumed_from))) and len(job.resumed_from) > 3
    return job


LOADERS = {
    "shuffled": shuffled,
    "augmented": lambda: shuffled(Numbers(draws=True)),
    "generator": lambda: shuffled(generator=torch.Generator().manual_seed(1)),
    "workers": lambda: shuffled(Numbers(8), num_workers=1),
    "augmented in workers": lambda: shuffled(Numbers(8, draws=True), num_workers=1),
    "persistent workers": lambda: shuffled(num_workers=1, persistent_workers=True),
    "weighted": lambda: DataLoader(Numbers(), 2, sampler=WeightedRandomSampler(range(1, 7), 6)),
    "reshuffled in place": lambda: DataLoader(Numbers(), 2, sampler=Reshuffling()),
    "stream": lambda: DataLoader(Stream(), 2),
    "noisy stream": lambda: DataLoader(NoisyStream(), 2),
    "stateful": lambda: StatefulDataLoader(Numbers(), 2, shuffle=True),
    "stateful stream": lambda: StatefulDataLoader(Counted(), 3),
    "cycled": lambda: [shuffled(Numbers(10)), shuffled(Numbers(4, draws=True))],
    "no DataLoader": lambda: Batches(torch.arange(6.0).view(3, 2, 1)),
}


@pytest.mark.parametrize("kind", LOADERS)
def test_a_loader_gives_the_batches_that_it_would_have_given(kind):
    assert_resumes(script(LOADERS[kind]))


@pytest.mark.parametrize(
    "train", [lambda: shuffled(Numbers(24)), lambda: StatefulDataLoader(Counted(), 1)], ids=["indexed", "stateful"]
)
def test_the_batches_before_the_checkpoint_are_not_loaded_again(train):
    run = script(train, max_epochs=1)
    Numbers.loads = 0
    run()
    undisturbed, Numbers.loads, job = Numbers.loads, 0, Job()
    job.run(run)
    assert Numbers.loads <= undisturbed + 2 * len(job.resumed_from)


@pytest.mark.parametrize(
    "settings",
    [
        {"accumulate_grad_batches": 2, "val_check_interval": 1},
        {"val_check_interval": 2, "check_val_every_n_epoch": None, "max_steps": 7},
        {"limit_train_batches": 2, "check_val_every_n_epoch": 2, "num_sanity_val_steps": 0},
        {"enable_progress_bar": True, "logger": True, "log_every_n_steps": 1},
    ],
    ids=["in accumulation", "across epochs", "limited", "displayed"],
)
def test_validation_falls_where_it_would_have(settings):
    assert_resumes(script(held_out=lambda: shuffled(Numbers(4, draws=True)), **settings))


def test_a_validation_loader_whose_workers_persist_draws_no_second_seed():
    held_out = lambda: DataLoader(Numbers(2), 2, num_workers=1, persistent_workers=True)  # noqa: E731
    assert_resumes(script(held_out=held_out, num_sanity_val_steps=0))


class Remembering(Net):
    def __init__(self):
        super().__init__()
        self.outputs, self.count, self.own = [], 0, torch.Generator().manual_seed(0)
        pair = {"mae": torchmetrics.MeanAbsoluteError(), "rank": torchmetrics.SpearmanCorrCoef()}
        self.scores = torchmetrics.MetricCollection(pair)

    def on_train_epoch_start(self):
        self.outputs.clear()
        self.count += 100
        self.trainer.train_dataloader.dataset.scale *= 1.5
        self.seen.append(torch.rand(()).item())

    def training_step(self, batch, index):
        loss = super().training_step(batch, index) * torch.rand((), generator=self.own)
        self.outputs.append(loss)
        self.count += 1
        self.scores.update(self.net(batch).detach().flatten(), batch.flatten())
        self.log_dict(self.scores, on_step=False, on_epoch=True)
        return loss

    def on_train_epoch_end(self):
        super().on_train_epoch_end()
        self.seen.append([self.count, torch.stack(self.outputs).sum().item()])


class Shadow(L.Callback):
    """An EMA with no state dict."""

    def on_train_start(self, trainer, module):
        self.shadow, self.helper = copy.deepcopy(module.net), SimpleNamespace(updates=0)

    def on_train_batch_end(self, trainer, module, *_):
        self.helper.updates += 1
        for mine, theirs in zip(self.shadow.parameters(), module.net.parameters(), strict=True):
            mine.data.lerp_(theirs.data, 1 / (1 + self.helper.updates))

    def on_train_end(self, trainer, module):
        module.net.load_state_dict(self.shadow.state_dict())


class SavedShadow(Shadow):
    def state_dict(self):
        return self.shadow.state_dict()

    def load_state_dict(self, state):
        self.shadow.load_state_dict(state)


class Unfreezing(stock.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.net[0])

    def finetune_function(self, module, epoch, optim):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.net[0], optim)


class Manual(Net):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, index):
        for optim in self.optimizers():
            optim.zero_grad()
            self.manual_backward(self.loss(batch))
            optim.step()

    def configure_optimizers(self):
        return [torch.optim.Adam(self.net[index].parameters(), 0.01) for index in (0, 2)]


class Unscheduled(Net):
    def configure_optimizers(self):
        return super().configure_optimizers()[0]


class Metering(Net):
    """It keeps objects of a class from another file: one made anew for each epoch, and some in a dict."""

    def __init__(self):
        super().__init__()
        self.meters, self.counts = {"all": Meter()}, defaultdict(lambda: 10)

    def on_train_epoch_start(self):
        self.meter = Meter()

    def on_train_batch_end(self, output, *_):
        self.counts[self.current_epoch] += 1
        self.seen.append([each.add(output["loss"].item()) for each in (self.meter, self.meters["all"])])
        self.seen.append(dict(self.counts))


class Replaying(Net):
    def __init__(self):
        super().__init__()
        self.memory = deque([0.0] * 2000, maxlen=2000)

    def on_train_batch_end(self, output, *_):
        self.memory.append(output["loss"].item())
        self.seen.append(sum(self.memory))


class Queue(nn.Module):
    def __init__(self):
        super().__init__()
        self.means = [0.0]

    def forward(self, x):
        self.means.append(x.mean().item())
        return x + self.means[-2]


class Queueing(Net):
    def __init__(self):
        super().__init__()
        self.net.append(Queue())


class Mining(Net):
    """It reorders its data by what it has learnt."""

    def on_train_epoch_end(self):
        random.Random(self.net[0].bias.sum().item()).shuffle(self.trainer.train_dataloader.dataset.indices)


class Deciding(Net):
    """Run again in mid-epoch, its hook would decide otherwise."""

    def __init__(self):
        super().__init__()
        self.phase = "early"

    def on_train_epoch_start(self):
        if self.global_step > 0:
            self.phase = "late"

    def on_train_batch_end(self, *_):
        self.seen.append(self.phase)


class Weighing(Net):
    """The same, in place."""

    def __init__(self):
        super().__init__()
        self.weights = np.ones(2)

    def on_train_epoch_start(self):
        self.weights[:] = 1 + self.global_step

    def loss(self, batch):
        return super().loss(batch) * self.weights[0]


class Choosing(Net):
    def __init__(self):
        super().__init__()
        self.decayed = []

    def on_train_epoch_end(self):
        self.decayed.append(list(self.parameters())[self.current_epoch])

    def on_train_batch_end(self, *_):
        for each in self.decayed:
            each.data.mul_(0.5)


class TensorShadow(L.Callback):
    """Its writes change no version counter."""

    def on_train_start(self, trainer, module):
        self.shadow = {name: each.detach().clone() for name, each in module.named_parameters()}

    def on_train_batch_end(self, trainer, module, *_):
        for name, each in module.named_parameters():
            self.shadow[name].data.lerp_(each.data, 0.5)

    def on_train_end(self, trainer, module):
        module.load_state_dict(self.shadow)


class Alternating(Net):
    def __init__(self):
        super().__init__()
        self.squash = torch.tanh

    def on_train_epoch_start(self):
        self.squash = torch.sigmoid if self.current_epoch else torch.tanh

    def loss(self, batch):
        return self.squash(super().loss(batch))


SCRIPTS = {
    "function set at each epoch": script(net=Alternating),
    "meters": script(net=Metering),
    "replay memory": script(net=Replaying),
    "list in a submodule": script(net=Queueing),
    "reordered data": script(lambda: DataLoader(Subset(Numbers(), list(range(6))), 2), net=Mining),
    "decision at the top of an epoch": script(net=Deciding),
    "array set at the top of an epoch": script(net=Weighing),
    "list of parameters": script(net=Choosing),
    "ema in a dict": script(callbacks=lambda: [TensorShadow()]),
    "attributes": script(net=Remembering),
    "ema": script(callbacks=lambda: [Shadow()]),
    "ema with a state dict": script(callbacks=lambda: [SavedShadow()]),
    "averaging": script(callbacks=lambda: [stock.EMAWeightAveraging(decay=0.5)], held_out=shuffled),
    "unfreezing": script(net=Unscheduled, callbacks=lambda: [Unfreezing()]),
    "accumulation schedule": script(callbacks=lambda: [stock.GradientAccumulationScheduler({1: 2})]),
    "manual": script(net=Manual),
    "early stopping": script(callbacks=lambda: [stock.EarlyStopping("worst", 99, patience=2)], max_epochs=9),
}


@pytest.mark.parametrize("kind", SCRIPTS)
def test_what_hooks_and_callbacks_keep_comes_back(kind):
    assert_resumes(SCRIPTS[kind])


class Splitting(L.LightningDataModule):
    def __init__(self):
        super().__init__()
        self.batches = 0

    def setup(self, stage):
        self.train, self.held_out = torch.utils.data.random_split(Numbers(10, draws=True), [6, 4])

    def train_dataloader(self):
        return shuffled(self.train)

    def val_dataloader(self):
        return DataLoader(self.held_out, 2)

    def on_after_batch_transfer(self, batch, index):
        self.batches += 1
        return batch + self.batches / 100

    def state_dict(self):
        return {"batches": self.batches}

    def load_state_dict(self, state):
        self.batches = state["batches"]


class Jitter:
    def __init__(self):
        self.own = random.Random(0)

    def __call__(self, samples):
        return torch.stack(samples) + self.own.random()


class Collating(Splitting):
    def __init__(self):
        super().__init__()
        self.jitter = Jitter()

    def val_dataloader(self):
        return DataLoader(self.held_out, 2, collate_fn=self.jitter)


class OnPlateau(Net):
    def configure_optimizers(self):
        optim = torch.optim.Adam(self.parameters(), 0.01)
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optim, "max", patience=0)
        config = {"scheduler": scheduler, "monitor": "error", "interval": "step", "frequency": 2}
        return {"optimizer": optim, "lr_scheduler": config}


class Compiled(Net):
    def __init__(self):
        super().__init__()
        self.net = torch.compile(self.net, backend="eager")


class Skipping(Net):
    def on_train_batch_start(self, batch, index):
        return -1 if index == 2 else None


class Labelled(Numbers):
    """Hooks give it labels, and it keeps a cache of its own."""

    def __init__(self):
        super().__init__()
        self.labels, self.extra, self._epoch = None, {}, 0
        self.cache, self.is_open, self.lock = [None] * 6, False, None

    def __getitem__(self, index):
        if not self.is_open:
            self.is_open, self.lock = True, threading.Lock()
        with self.lock:
            self.cache[index] = self.cache[index] or f"cached {index}"
        label = 0 if self.labels is None else self.labels[index].item()
        return super().__getitem__(index) + label + self.extra.get(index, 0) + self._epoch


def hooked(train=shuffled, held_out=lambda: None, settings=None, **hooks):
    """A script whose hooks are each given the Trainer's training loader, and the module."""

    def hook(call):
        return lambda trainer, module, *_: call(trainer.train_dataloader, module)

    callbacks = lambda: [stock.LambdaCallback(**{name: hook(call) for name, call in hooks.items()})]  # noqa: E731
    return script(train, held_out, callbacks=callbacks, **settings or {})


def label(loader, module):
    data, learnt = loader.dataset, module.net[0].bias.detach()
    data.labels, data.extra[module.current_epoch], data._epoch = learnt[:6].clone(), 0.5, module.current_epoch + 1


def weigh(loader, module):
    loader.sampler.weights = (module.net[0].bias.detach()[:6].double() * 1e5 % 1) ** 4


def reweigh(loader, module):
    loader.sampler.weights[module.global_step % 6] *= 30


def scale(loader, module):
    loader.dataset.scale = 1.0 + module.global_step


def rotate(loader, module):
    loader.sampler.order = [(index + module.global_step) % 6 for index in range(6)]


def scale_held_out(loader, module):
    module.trainer.val_dataloaders.dataset.scale *= 2


def validate_oftener(loader, module):
    module.trainer.val_check_batch = 1


def train_longer(loader, module):
    if module.current_epoch == 0:
        module.trainer.fit_loop.max_epochs = 4


def weighted():
    return DataLoader(Numbers(), 2, sampler=WeightedRandomSampler(range(1, 7), 6))


ORDINARY = {
    "data module": script(Splitting),
    "data module that validates late": script(Collating, check_val_every_n_epoch=2, num_sanity_val_steps=0),
    "bf16": script(precision="bf16-mixed", gradient_clip_val=0.1, limit_train_batches=0.7),
    "plateau": script(lambda: shuffled(Numbers(8)), shuffled, OnPlateau, val_check_interval=2),
    "compiled layers": script(net=Compiled),
    "epochs cut short": script(net=Skipping),
    "labels from a hook": hooked(lambda: shuffled(Labelled()), on_train_epoch_end=label),
    "weights after an epoch": hooked(weighted, on_train_epoch_end=weigh),
    "weights before an epoch": hooked(weighted, on_train_epoch_start=weigh),
    "weights at each step": hooked(weighted, on_train_batch_end=reweigh),
    "order before an epoch": hooked(
        lambda: DataLoader(Numbers(), 2, sampler=Reshuffling()), on_train_epoch_start=rotate
    ),
    "data that workers have copied": hooked(lambda: shuffled(num_workers=1), on_train_batch_end=scale),
    "validation data": hooked(held_out=shuffled, on_train_epoch_end=scale_held_out),
    "more epochs": hooked(on_train_epoch_end=train_longer),
    "validation interval": hooked(held_out=shuffled, on_train_epoch_end=validate_oftener),
}


@pytest.mark.parametrize("kind", ORDINARY)
def test_a_script_goes_on_with_the_data_and_the_settings_that_it_had(kind):
    assert_resumes(ORDINARY[kind])


def test_what_a_data_set_fills_as_it_reads_is_not_saved():
    job = Job(attempts=1)
    job.run(script(lambda: shuffled(Labelled())))
    assert "cached" not in repr(job.preview("trainer"))


class Configured(Net):
    def __init__(self):
        super().__init__()
        self.save_hyperparameters(OmegaConf.create({"weight": 1.0}))
        self.args, self.config = argparse.Namespace(weight=1.0), OmegaConf.create({"loss": {"weight": 1.0}})
        self.env = optparse.Values(
            {"inner": optparse.Values({"_place": np.zeros(2), "_draws": np.random.default_rng(0)})}
        )

    def loss(self, batch):
        self.args.weight *= 0.9
        self.config.loss.weight *= 0.8
        self.hparams.weight *= 0.7
        self.seen.append(self.hparams.weight)
        self.env.inner._place += self.env.inner._draws.random(2)
        return super().loss(batch) * self.args.weight * self.config.loss.weight * self.env.inner._place.sum()


tokens, history, args = 0, [], argparse.Namespace()


def count(batch):
    global tokens
    tokens += len(batch)
    return tokens


def with_variables():
    global tokens, history, args
    tokens, history, args = 0, [], argparse.Namespace(weight=1.0)
    steps, losses = 0, []

    class WithVariables(Net):
        calls, indices = 0, []

        def on_train_batch_end(self, output, batch, index):
            nonlocal steps
            steps, args.weight, WithVariables.calls = steps + 1, args.weight / 2, self.calls + 1
            for each in (history, losses, self.indices):
                each.append(index)
            self.seen.append([count(batch), steps, args.weight, self.calls, history + losses + self.indices])

    return WithVariables()


@pytest.mark.parametrize("net", [Configured, with_variables])
def test_a_librarys_objects_and_the_variables_that_hooks_name_come_back(net):
    assert_resumes(script(net=net))


@pytest.mark.parametrize("version", [None, 0])
def test_a_csv_log_has_each_row_once(version):
    def logged(folder):
        def run():
            logger = CSVLogger(folder, version=version, flush_logs_every_n_steps=2)
            script(held_out=shuffled, logger=logger, log_every_n_steps=1)()
            return Path(logger.log_dir, "metrics.csv").read_text()

        return run

    assert Job(loses=2).run(logged("faulted")) == logged("plain")()


def test_a_run_that_began_from_lightnings_own_file_resumes_without_reading_it_again():
    first = script(max_steps=4)
    first()
    first.trainer.save_checkpoint("start.ckpt")
    run, job = script(file="start.ckpt", max_epochs=4), Job()
    expected = run()
    assert job.run(run) == expected and job.resumed_from[1:3] == [5, 6]
    assert run.trainer.ckpt_path == "start.ckpt"


def files(checkpoint):
    names = {str(path.relative_to(checkpoint.dirpath)) for path in Path(checkpoint.dirpath).glob("*.ckpt")}
    return names, {Path(path).name: float(score) for path, score in checkpoint.best_k_models.items()}


@pytest.mark.parametrize("name", [None, "{epoch}"])
def test_the_files_of_lost_steps_are_written_again_under_their_names_and_another_runs_are_left(name):
    def saving(folder):
        Path(folder).mkdir()
        Path(folder, "last.ckpt").write_text("another run's")
        options = {"monitor": "error", "save_top_k": 2, "save_last": True, "save_on_train_epoch_end": False}
        checkpoint = lambda: [stock.ModelCheckpoint(folder, name, **options)]  # noqa: E731
        return script(held_out=lambda: DataLoader(Numbers(), 6), callbacks=checkpoint, val_check_interval=1)

    plain, faulted = saving("plain"), saving("faulted")
    assert plain() == Job(loses=3).run(faulted)
    assert files(faulted.trainer.checkpoint_callback) == files(plain.trainer.checkpoint_callback)
    assert Path("faulted/last.ckpt").read_text() == "another run's"


def test_the_best_file_of_lost_steps_stands_in_if_the_repeated_steps_do_worse(caplog):
    job = Job(loses=2, attempts=2)

    class Scored(Net):
        def validation_step(self, batch, index):
            self.log("error", 9.0 if job.restored else 5.0 - self.global_step)

    checkpoint = lambda: [stock.ModelCheckpoint("best", monitor="error", save_on_train_epoch_end=False)]  # noqa: E731
    run = script(held_out=shuffled, net=Scored, callbacks=checkpoint, val_check_interval=1, num_sanity_val_steps=0)
    job.run(run)
    best = run.trainer.checkpoint_callback
    assert files(best) == ({"epoch=0-step=3.ckpt"}, {"epoch=0-step=3.ckpt": 2.0})
    assert Path(best.best_model_path).exists() and best.best_model_score == 2 and "steps that were lost" in caplog.text


@pytest.mark.parametrize(("stopper", "steps"), [(stock.EarlyStopping, 6), (L.Callback, 9)], ids=["early", "other"])
def test_a_relaunch_trains_on_unless_early_stopping_ended_the_run(stopper, steps):
    class Stopping(Net):
        def on_train_epoch_end(self):
            self.trainer.should_stop |= self.current_epoch == 1

    make = lambda: [stopper("worst", 99, patience=1) if stopper is stock.EarlyStopping else stopper()]  # noqa: E731
    run, job = script(net=Stopping, callbacks=make), Job()
    assert job.run(run)[1][0] == 6
    job.identity.is_same_launch, job.attempts = False, 1
    assert job.run(run)[1][0] == steps


def test_another_batch_size_goes_on_in_the_same_permutation():
    def sized(size):
        return script(
            lambda: DataLoader(data := Numbers(24), size, sampler=DistributedSampler(data, 1, 0)), max_epochs=1
        )

    job = Job(attempts=3)
    with pytest.raises(ZeroDivisionError):
        job.run(lambda: sized(4)() if job.attempts else 1 / 0)
    job.attempts = 1
    batches = [each[1] for each in job.run(sized(2))[0][:-1]]
    assert list(map(len, batches)) == [4, 4] + [2] * 8
    assert sorted(sample for batch in batches for sample in batch) == list(range(24))


def test_persistent_workers_that_draw_get_one_notice(caplog):
    Job(attempts=1).run(script(lambda: shuffled(Numbers(draws=True), num_workers=1, persistent_workers=True)))
    assert caplog.text.count("persistent workers draw random numbers") == 1


class Iterating(Net):
    def on_train_epoch_start(self):
        self.unlabelled = iter(shuffled())


class Switching(Net):
    def __init__(self):
        super().__init__()
        self.criterion = nn.functional.mse_loss

    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            self.criterion = nn.functional.l1_loss


class Teaching(L.Callback):
    def on_train_epoch_start(self, trainer, module):
        self.teacher = copy.deepcopy(module.net)


class Replacing(Net):
    def on_train_epoch_start(self):
        self.trainer.strategy.setup_optimizers(self.trainer)


class Fetching(Net):
    def training_step(self, dataloader_iter):
        raise AssertionError


class Simulating(Net):
    def __init__(self):
        super().__init__()
        self.env = argparse.Namespace(engine=threading.Lock(), draws=None)

    def on_train_batch_start(self, *_):
        self.env.draws = self.env.draws or np.random.default_rng(0)
        self.env.draws.random()


class Clustering(Net):
    def on_train_batch_start(self, *_):
        self.clusters = optparse.Values({"centres": np.ones(2)})


def tabulate(loader, module):
    import pandas as pd

    loader.dataset.table = pd.DataFrame({"label": [module.global_step]})


REFUSED = {
    "module.env draws random numbers": script(net=Simulating),
    "module.clusters has become a Values": script(net=Clustering),
    "dataset.table has become a DataFrame": hooked(on_train_epoch_start=tabulate),
    "StochasticWeightAveraging": script(callbacks=lambda: [stock.StochasticWeightAveraging(0.1)]),
    "LearningRateFinder": script(callbacks=lambda: [stock.LearningRateFinder()]),
    "AsyncCheckpointIO": script(plugins=[AsyncCheckpointIO()]),
    "reload_dataloaders_every_n_epochs": script(reload_dataloaders_every_n_epochs=1),
    "dataloader_iter": script(net=Fetching),
    "several training loaders": script(lambda: [shuffled(), DataLoader(Stream(), 2)]),
    "unlabelled is an iterator": script(net=Iterating),
    "Teaching.teacher has become a Sequential": script(callbacks=lambda: [Teaching()]),
    "optimizers or schedulers have been replaced": script(net=Replacing),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_what_cannot_resume_exactly_is_refused_by_name_before_anything_is_saved(reason):
    job = Job()
    with pytest.raises(StateError, match=reason):
        job.run(REFUSED[reason])
    assert job.saved is None


@pytest.mark.parametrize(
    ("strategy", "reason"),
    [
        (ModelParallelStrategy, "ModelParallelStrategy"),
        (lambda: DDPStrategy(start_method="spawn"), "ddp_spawn"),
        (lambda: DDPStrategy(model_averaging_period=4), "post-local SGD"),
        (lambda: DDPStrategy(static_graph=True), "static_graph under manual optimization"),
    ],
)
def test_other_strategies_are_refused(strategy, reason):
    trainer = L.Trainer(accelerator="cpu", strategy=strategy(), logger=False)
    trainer.strategy.connect(Manual())
    with pytest.raises(StateError, match=reason):
        refusals.check_supported(trainer)


def test_a_function_that_was_replaced_in_an_earlier_epoch_stops_the_resume():
    job = Job()
    with pytest.raises(StateError, match=r"module\.criterion had been replaced"):
        job.run(script(net=Switching))
    assert job.resumed_from[-1] == 6


def test_an_iterator_that_is_there_from_the_start_is_refused_before_the_first_step():
    module = Net()
    module.unlabelled = iter(shuffled())
    with pytest.raises(StateError, match="unlabelled is an iterator"):
        Job().run(
            script(net=lambda: module, callbacks=lambda: [stock.LambdaCallback(on_train_batch_start=pytest.fail)])
        )


def test_a_state_in_place_of_the_callback_is_refused_with_the_callback_as_the_fix(monkeypatch):
    class Committing(L.Callback):
        def on_train_start(self, trainer, module):
            self.state = Checked(model=module, optim=trainer.optimizers[0])

        def on_train_batch_end(self, *_):
            self.state.commit()

    monkeypatch.setattr(optimizer, "_global_optimizer_post_hooks", optimizer.OrderedDict())
    run = script(net=Unscheduled, callbacks=lambda: [Committing()])
    with pytest.raises(StateError, match=r"phalanx_train\.lightning\.PhalanxCallback\(\)"):
        run()
    assert run.trainer.global_step == 1


def test_a_trainer_of_the_pytorch_lightning_package_is_refused():
    import pytorch_lightning as old

    class Old(old.LightningModule):
        training_step = configure_optimizers = lambda *_: pytest.fail("it has begun")

    with pytest.raises(StateError, match=r"import lightning\.pytorch"):
        Job().run(lambda: old.Trainer(logger=False, callbacks=[PhalanxCallback()]).fit(Old(), shuffled()))


def test_a_second_fit_is_refused():
    def twice():
        (run := script())()
        run.trainer.fit(run.trainer.lightning_module, shuffled())

    with pytest.raises(StateError, match="one call of fit"):
        Job(attempts=1).run(twice)


def test_a_job_that_may_be_resized_needs_a_loader_that_can_be():
    job = Job()
    job.resizable = True
    with pytest.raises(StateError, match="may be resized"):
        job.run(script(LOADERS["stream"]))
    assert not job.resumed_from
