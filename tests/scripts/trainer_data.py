"""A small model with dropout, and kinds of data for a Trainer, each with draws or state of its own."""

import hashlib
import random

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset, default_collate
from transformers import Trainer, TrainingArguments, set_seed

WIDTH = 4


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(WIDTH, 7), torch.nn.Dropout(0.3), torch.nn.Linear(7, 1))

    def forward(self, x, labels):
        return {"loss": (self.layers(x)[:, 0] - labels.float().sin()).square().mean()}


def row(number, noise=0.0):
    return {"x": torch.arange(WIDTH).add(number).cos() + noise, "labels": number}


def noise():
    return random.random() + np.random.normal() + torch.rand(()).item()


class Rows(Dataset):
    def __init__(self, count, draw=float):
        self.count, self.draw = count, draw

    def __len__(self):
        return self.count

    def __getitem__(self, number):
        return row(number, self.draw())


class SeededRows(Rows):
    def __init__(self, count):
        self.count, self.dice = count, np.random.default_rng(1)

    def __getitem__(self, number):
        return row(number, self.dice.random())


class Stream(IterableDataset):
    """It has a shuffle buffer that draws on the generator that dropout uses, and it counts its passes."""

    def __init__(self, count):
        self.count, self.passes = count, 0

    def __iter__(self):
        self.passes += 1
        worker, buffer = torch.utils.data.get_worker_info(), []
        for number in range(worker.id, self.count, worker.num_workers) if worker else range(self.count):
            buffer.append(row(number, self.passes))
            if len(buffer) > 4:
                yield buffer.pop(torch.randint(len(buffer), ()).item())
        yield from buffer


def hub_stream(count):
    import datasets

    stream = datasets.Dataset.from_dict({"n": range(count)}).to_iterable_dataset(3).shuffle(seed=1, buffer_size=5)
    return stream.map(lambda each: row(each["n"], random.random()), remove_columns="n")


def noisy_collator(rows):
    batch = default_collate(rows)
    return batch | {"x": batch["x"] + noise()}


class SeededCollator:
    """It makes its generator at its first batch, as transformers' own do when they are given a seed."""

    dice = None

    def __call__(self, rows):
        self.dice = self.dice or torch.Generator().manual_seed(3)
        batch = default_collate(rows)
        return batch | {"x": batch["x"] + torch.rand((), generator=self.dice)}


class CountingCollator:
    count = 0

    def __call__(self, rows):
        self.count += 1
        batch = default_collate(rows)
        return batch | {"x": batch["x"] + self.count / 10}

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


WORKERS = {"dataloader_num_workers": 2}
KEPT = WORKERS | {"dataloader_persistent_workers": True}
APART = {"accelerator_config": {"dispatch_batches": False}}
EVALUATED = {"eval_strategy": "steps", "eval_steps": 2}

# By name, what makes the data set from its size; the collator, or its class; and Trainer's arguments.
KINDS = {
    "plain": (Rows, default_collate, {}),
    "random collator": (Rows, noisy_collator, EVALUATED),
    "seeded collator": (Rows, SeededCollator, EVALUATED),
    "counting collator": (Rows, CountingCollator, {}),
    "random data set": (lambda count: Rows(count, noise), default_collate, {}),
    "seeded data set": (SeededRows, default_collate, {}),
    "grouped by length": (Rows, noisy_collator, {"train_sampling_strategy": "group_by_length"}),
    "unseedable sampler": (Rows, noisy_collator, {"accelerator_config": {"use_seedable_sampler": False}}),
    "ignore_data_skip": (Rows, noisy_collator, {"ignore_data_skip": True}),
    "plain in workers": (Rows, default_collate, WORKERS),
    "random in workers": (lambda count: Rows(count, noise), SeededCollator, WORKERS),
    "plain in persistent workers": (Rows, default_collate, KEPT),
    "random in persistent workers": (lambda count: Rows(count, noise), noisy_collator, KEPT),
    "stream": (Stream, noisy_collator, {}),
    "stream on each rank": (Stream, noisy_collator, APART),
    "stream in workers": (Stream, noisy_collator, WORKERS),
    "stream in persistent workers": (Stream, default_collate, KEPT),
    "hub stream": (hub_stream, noisy_collator, {}),
    "hub stream on each rank": (hub_stream, noisy_collator, APART),
}


class LengthsTrainer(Trainer):
    def _get_train_sampler(self, dataset=None):
        from transformers.trainer_pt_utils import LengthGroupedSampler

        return LengthGroupedSampler(2, lengths=[number % 5 for number in range(len(dataset))])


def make_trainer(kind, count, folder, callbacks, model=None, **options):
    make, collator, own = KINDS[kind]
    options = {
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "learning_rate": 0.05,
        "logging_steps": 2,
        "save_strategy": "no",
        "use_cpu": True,
        "ddp_find_unused_parameters": False,
        "disable_tqdm": True,
    } | own | options  # fmt: skip
    set_seed(0)
    return (LengthsTrainer if kind == "grouped by length" else Trainer)(
        model or Net(),
        TrainingArguments(str(folder), **options),
        data_collator=collator() if isinstance(collator, type) else collator,
        train_dataset=make(count),
        eval_dataset=Rows(6),
        callbacks=callbacks,
    )


def digest(tensors):
    return hashlib.sha256(b"".join(each.detach().numpy().tobytes() for each in tensors)).hexdigest()


def outcome(trainer):
    """All that must not depend on a fault."""
    timings = ("runtime", "per_second", "preparation_time")
    return {
        "weights": digest(trainer.model.state_dict().values()),
        "random": [digest([torch.get_rng_state()]), hash(random.getstate()[1]), np.random.get_state()[2]],
        "log": [{k: v for k, v in entry.items() if not k.endswith(timings)} for entry in trainer.state.log_history],
    }
