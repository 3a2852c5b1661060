"""Trainer on a GPT-2 of 2.1M parameters. `trainer.py state` uses the callback; `trainer.py disk`, Trainer's saves."""

import os
import sys

import torch
from probe import point
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments, set_seed
from transformers.trainer_utils import get_last_checkpoint

on_disk = sys.argv[1] == "disk"


class Steps(TrainerCallback):
    def on_train_begin(self, args, state, control, **_):
        self.start = state.global_step

    def on_step_end(self, args, state, control, **_):
        step = state.global_step
        point("step", step=step, first=step == self.start + 1, fresh=self.start == 0, world=args.world_size)


args = TrainingArguments(
    "output",
    max_steps=100_000,
    per_device_train_batch_size=2,
    save_strategy="steps" if on_disk else "no",
    save_steps=20,
    use_cpu=True,
    ddp_find_unused_parameters=False,
    disable_tqdm=True,
)
set_seed(0)
sizes = {"vocab_size": 2000, "n_positions": 16, "n_embd": 256, "n_layer": 2, "n_head": 4}
model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
data = [{"input_ids": row, "labels": row} for row in torch.randint(2000, (2048, 16))]
trainer = Trainer(model, args, train_dataset=data, callbacks=[Steps()])

if on_disk:
    resume = get_last_checkpoint("output") if os.path.isdir("output") else None
else:
    from phalanx_train.hf import PhalanxCallback

    trainer.add_callback(callback := PhalanxCallback())
    resume = callback.resume_path()
trainer.train(resume_from_checkpoint=resume)
