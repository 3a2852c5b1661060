"""Hugging Face's Trainer in a recoverable function. `in_place_trainer.py BASE [HABIT...]`, with a model's folder.

It has dropout, accumulation, evaluation, saves, loader workers, a progress bar and TensorBoard.
"""

import sys

import torch
from in_place_digest import DEVICE, digest
from probe import point
from transformers import GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments, set_seed

import phalanx_train as phalanx
from phalanx_train.hf import PhalanxCallback

base, *habits = sys.argv[1:]


class Witness(TrainerCallback):
    def __init__(self):
        self.steps = []

    def on_train_begin(self, args, state, control, **_):
        point("restored", step=state.global_step)

    def on_step_end(self, args, state, control, **_):
        self.steps.append(state.global_step)
        point("step", step=state.global_step)


def arguments():
    return TrainingArguments(
        "output",
        max_steps=10,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        learning_rate=0.01,
        logging_steps=1,
        eval_strategy="steps",
        eval_steps=3,
        save_strategy="epoch",
        use_cpu=DEVICE == "cpu",
        ddp_find_unused_parameters=False,
        dataloader_num_workers=1,
        dataloader_persistent_workers=True,
        report_to="tensorboard",
    )


point("set-up")
early = arguments() if "arguments" in habits else None
set_seed(0)
model = GPT2LMHeadModel.from_pretrained(base)
data = [{"input_ids": row, "labels": row} for row in torch.randint(50, (42, 8))]
callback, witness = PhalanxCallback(), Witness()


@phalanx.recoverable
def train():
    trainer = Trainer(
        model, early or arguments(), train_dataset=data, eval_dataset=data[:8], callbacks=[callback, witness]
    )
    trainer.train(resume_from_checkpoint=callback.resume_path())
    losses = [entry.get("loss", entry.get("eval_loss")) for entry in trainer.state.log_history]
    return digest(model, trainer.optimizer, losses, witness.steps)


point("finished", digest=train())
torch.distributed.barrier()
