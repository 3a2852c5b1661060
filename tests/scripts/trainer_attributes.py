"""State that scripts keep in callbacks, subclasses and data. Each function gives a Trainer one kind."""

import copy
import io
import random
import time
from collections import defaultdict

import torch
from torch.utils.data import default_collate
from trainer_data import Rows, Stream, row
from transformers import Trainer, TrainerCallback


def on(trainer, **events):
    """Add a callback whose events call these functions with Trainer's state."""
    methods = {name: lambda self, args, state, *_, call=call, **__: call(state) for name, call in events.items()}
    trainer.add_callback(type("Events", (TrainerCallback,), methods)())


def nudge(model, by):
    next(model.parameters()).data.add_(by / 100)


class Average(TrainerCallback):
    def on_train_begin(self, *_, model, **__):
        self.model, self.updates = model, 0
        self.shadow = {name: each.clone() for name, each in model.state_dict().items()}

    def on_step_end(self, *_, **__):
        self.updates += 1
        for name, each in self.model.state_dict().items():
            self.shadow[name].lerp_(each, 1 / self.updates)

    def on_train_end(self, *_, **__):
        self.model.load_state_dict(self.shadow)


def average(trainer):
    trainer.add_callback(Average())


class Anchor(TrainerCallback):
    """What it makes as training begins never changes, but a resume would make it from other weights."""

    def on_train_begin(self, *_, model, optimizer, **__):
        self.first, self.rate = copy.deepcopy(model), optimizer.param_groups[0]["lr"]
        self.pairs = [(each, each.detach().clone()) for each in model.parameters()]

    def on_step_end(self, *_, **__):
        for (each, one), other in zip(self.pairs, self.first.parameters(), strict=True):
            each.data.lerp_((one + other.data) / 2, self.rate)


def anchor(trainer):
    trainer.add_callback(Anchor())


class BaselineTrainer(Trainer):
    baseline = None

    def compute_loss(self, *args, **kwargs):
        loss = super().compute_loss(*args, **kwargs)
        self.last = loss
        self.baseline = loss.detach() if self.baseline is None else self.baseline.lerp(loss.detach(), 0.1)
        return loss / self.baseline


def baseline(trainer):
    trainer.__class__ = BaselineTrainer


class Meter:
    def __init__(self):
        self.total = 0.0


class Meters(TrainerCallback):
    def __init__(self):
        self.dice, self.epochs, self.is_late = random.Random(0), 0, False
        self.meters, self.history = {"run": Meter()}, defaultdict(list)

    def on_epoch_begin(self, args, state, *_, **__):
        self.epochs, self.epoch, self.is_late = self.epochs + 1, Meter(), state.global_step > 1

    def on_step_end(self, *_, model, **__):
        self.history["draws"].append(self.dice.random())
        for meter in (self.epoch, self.meters["run"]):
            meter.total += sum(self.history["draws"]) + self.epochs + self.is_late
            nudge(model, meter.total / 10)


def meters(trainer):
    trainer.add_callback(Meters())


class LazyLog(TrainerCallback):
    is_open, lines = False, 0

    def on_step_end(self, *_, model, **__):
        if not self.is_open:
            self.file, self.is_open = io.StringIO(), True
        self.lines += self.file.write("\n")
        nudge(model, self.lines)


def lazy_log(trainer):
    trainer.add_callback(LazyLog())


class LateHook(TrainerCallback):
    is_hooked = False

    def on_step_begin(self, *_, model, **__):
        if not self.is_hooked:
            model.layers.register_forward_hook(lambda _, __, output: output * 2)
            self.is_hooked = True


def late_hook(trainer):
    trainer.add_callback(LateHook())


class LateClipping(TrainerCallback):
    is_done = False

    def on_step_end(self, args, state, *_, **__):
        if state.global_step >= 2 and not self.is_done:
            args.max_grad_norm, self.is_done = 0.01, True


def late_clipping(trainer):
    trainer.add_callback(LateClipping())


CALLS = 0


def warming_loss(outputs, *_, **__):
    global CALLS
    CALLS += 1
    return outputs["loss"] * CALLS


def loss_with_a_global(trainer):
    global CALLS
    CALLS = 0
    trainer.compute_loss_func = warming_loss  # with which Trainer keeps the labels from the model
    trainer.model.register_forward_pre_hook(lambda _, args, x: (args, x | {"labels": x["x"][:, 0]}), with_kwargs=True)


class Late(TrainerCallback):
    def on_step_end(self, *_, model, **__):
        self.teacher = copy.deepcopy(model)


def late_teacher(trainer):
    trainer.add_callback(Late())


class TimeLimit(TrainerCallback):
    def __init__(self, is_long_ago):
        self.offset = 1000 * is_long_ago

    def on_train_begin(self, *_, **__):
        self.began = time.monotonic() - self.offset

    def on_step_end(self, args, state, control, **_):
        control.should_training_stop |= state.global_step >= 3 and time.monotonic() - self.began > 500


def time_limit(trainer, is_first):
    trainer.add_callback(TimeLimit(is_first))


class Signalled(TrainerCallback):
    def __init__(self, step):
        self.step, self.has_signal = step, False

    def on_step_end(self, args, state, control, **_):
        self.has_signal |= state.global_step == self.step
        control.should_training_stop |= self.has_signal


def signalled(trainer, is_first):
    trainer.add_callback(Signalled(3 if is_first else None))


class Collator:
    def __init__(self, increment):
        self.level, self.increment = 0, increment

    def __call__(self, rows):
        self.level += self.increment
        batch = default_collate(rows)
        return batch | {"x": batch["x"] + self.level / 10}


class CountingRows(Rows):
    _count = 0

    def __getitem__(self, number):
        self._count += 1
        return row(number, self._count / 10)


def counters(trainer):
    trainer.data_collator = Collator(1)
    if isinstance(trainer.train_dataset, Rows):
        trainer.train_dataset = torch.utils.data.ConcatDataset([CountingRows(18)])


def curriculum(trainer):
    collator = trainer.data_collator = Collator(0)

    def harder(state):
        collator.level += state.global_step % 3 != 2

    on(trainer, on_step_end=harder, on_epoch_begin=harder)


def by_step(trainer):
    def collate(rows):
        batch = default_collate(rows)
        return batch | {"x": batch["x"] + trainer.state.global_step / 10}

    trainer.data_collator = collate


def replaced_once(trainer):
    rows = trainer.train_dataset
    on(trainer, on_step_end=lambda state: setattr(rows, "draw", (lambda: 1.0) if state.global_step == 2 else rows.draw))


def closure(trainer):
    count = 0

    def collate(rows):
        nonlocal count
        count += 1
        batch = default_collate(rows)
        return batch | {"x": batch["x"] + count / 10}

    trainer.data_collator = collate


class Reshuffled(Rows):
    def __init__(self):
        self.count, self.order, self.dice = 18, list(range(5000)), random.Random(0)

    def __getitem__(self, number):
        return row(self.order[number])


def reshuffled(trainer):
    rows = trainer.train_dataset = Reshuffled()
    on(trainer, on_epoch_begin=lambda _: rows.dice.shuffle(rows.order))


class Shards(Rows):
    """Its number is of no use without its rows."""

    shard = rows = None

    def __getitem__(self, number):
        if self.shard != number // 16:
            self.shard, self.rows = number // 16, [row(number // 16 * 16 + each) for each in range(16)]
        return self.rows[number % 16]


def shards(trainer):
    trainer.train_dataset = Shards(18)


class Cached(Rows):
    def __init__(self):
        self.count, self.cache = 18, {}

    def __getitem__(self, number):
        return self.cache.setdefault(number, row(number))


def cached(trainer):
    trainer.train_dataset = Cached()


class LevelledStream(Stream):
    level = 2

    def __iter__(self):
        return (each for each in super().__iter__() if each["labels"] % self.level)


def stream_with_a_level(trainer):
    stream = trainer.train_dataset = LevelledStream(30)
    on(trainer, on_step_end=lambda state: setattr(stream, "level", stream.level + state.global_step % 2))
