"""A Trainer with dropout, shuffling, accumulation, a scaler, evaluation, saves and a callback that has state.

With `compare`, the job's first workers also train without PhalanxCallback beforehand.
"""

import copy
import hashlib
import os
import sys

import torch
from probe import point
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments, set_seed
from transformers.trainer_callback import ExportableState

from phalanx_train.hf import PhalanxCallback

steps, compare = int(sys.argv[1]), "compare" in sys.argv


class Witness(TrainerCallback, ExportableState):
    def __init__(self, prefix):
        self.prefix, self.events = prefix, []

    def state(self):
        return {"args": {"prefix": self.prefix}, "attributes": {"events": self.events}}

    def on_train_begin(self, args, state, control, model, **_):
        point(f"{self.prefix}restored", step=state.global_step, weights=digest(model.state_dict().values()))

    def on_step_end(self, args, state, control, **_):
        point(f"{self.prefix}step", step=state.global_step)

    def on_evaluate(self, args, state, control, **_):
        self.events.append(f"evaluate {state.global_step}")
        point(f"{self.prefix}evaluate", step=state.global_step)

    def on_save(self, args, state, control, **_):
        self.events.append(f"save {state.global_step}")

    def on_epoch_end(self, args, state, control, **_):
        self.events.append(f"epoch {state.global_step}")


class Average(TrainerCallback):
    """It exports no state, and makes its module when training begins."""

    def on_train_begin(self, *_, model, **__):
        self.model, self.updates = copy.deepcopy(model).requires_grad_(False), 0

    def on_step_end(self, *_, model, **__):
        self.updates += 1
        for mine, theirs in zip(self.model.parameters(), model.parameters(), strict=True):
            mine.lerp_(theirs.data, 1 / self.updates)


def digest(tensors):
    return hashlib.sha256(b"".join(tensor.numpy().tobytes() for tensor in tensors)).hexdigest()


def train(prefix, callback=None):
    args = TrainingArguments(
        f"{prefix}output",
        max_steps=steps,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        learning_rate=0.01,
        warmup_steps=2,
        logging_steps=3,
        eval_on_start=True,
        eval_strategy="steps",
        eval_steps=2,
        save_strategy="epoch",
        use_cpu=True,
        ddp_find_unused_parameters=False,  # so that DDP regroups its buckets
        disable_tqdm=True,
    )
    set_seed(0)
    sizes = {"vocab_size": 50, "n_positions": 8, "n_embd": 16, "n_layer": 2, "n_head": 2}
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    # On three ranks an epoch is seven batches: three whole steps and a short one.
    data = [{"input_ids": row, "labels": row} for row in torch.randint(50, (42, 8))]
    witness, average = Witness(prefix), Average()
    callbacks = [callback, witness, average] if callback else [witness, average]
    trainer = Trainer(model, args, train_dataset=data, eval_dataset=data[:8], callbacks=callbacks)
    trainer.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=3.0, growth_factor=1.5, growth_interval=3)
    set_seed(args.process_index)
    resume = callback and point("resume") != "forget"
    trainer.train(resume_from_checkpoint=callback.resume_path() if resume else None)

    timings = ("runtime", "per_second")
    point(
        f"{prefix}finished",
        weights=digest(model.state_dict().values()),
        moments=digest(tensor for each in trainer.optimizer.state.values() for tensor in each.values()),
        random=digest([torch.get_rng_state()]),
        scaler=trainer.accelerator.scaler.state_dict(),
        log=[{k: v for k, v in entry.items() if not k.endswith(timings)} for entry in trainer.state.log_history],
        events=witness.events,
        average=digest(average.model.state_dict().values()),
    )


if compare and os.environ["PHALANX_EPOCH"] == "1":
    train("plain ")
train("", PhalanxCallback())
