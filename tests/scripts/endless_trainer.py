"""Hugging Face's Trainer, with dropout, shuffling, accumulation and evaluation, until the test says "end"."""

import torch
from endless_pace import digest, goes_on, training
from probe import point
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments, set_seed

from phalanx_train.hf import PhalanxCallback


class Pace(TrainerCallback):
    def on_train_begin(self, args, state, control, **_):
        point("restored", step=state.global_step)

    def on_step_end(self, args, state, control, model, optimizer, **_):
        control.should_training_stop = not goes_on(state.global_step, digest(model, optimizer))


set_seed(0)
sizes = {"n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 1}
model = GPT2LMHeadModel(GPT2Config(vocab_size=50, bos_token_id=0, eos_token_id=0, **sizes))
data = [{"input_ids": row, "labels": row} for row in torch.randint(50, (80, 8))]


@training
def train():
    arguments = TrainingArguments(
        "output",
        max_steps=10**5,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        learning_rate=0.01,
        eval_strategy="steps",
        eval_steps=11,
        save_strategy="no",
        use_cpu=True,
        ddp_find_unused_parameters=False,
        disable_tqdm=True,
    )
    callback = PhalanxCallback()
    trainer = Trainer(model, arguments, train_dataset=data, eval_dataset=data[:6], callbacks=[callback, Pace()])
    trainer.train(resume_from_checkpoint=callback.resume_path())
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    train()
