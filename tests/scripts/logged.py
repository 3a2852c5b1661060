"""Logs six steps to TensorBoard and to W&B: with `trainer` by Trainer's own loggers, or else as the manual says."""

import sys

import torch
import wandb
from probe import point
from torch.utils.tensorboard import SummaryWriter

import phalanx_train as phalanx

STEPS = 6

if "trainer" in sys.argv:
    from trainer_data import make_trainer
    from transformers import TrainerCallback

    from phalanx_train.hf import PhalanxCallback

    class Witness(TrainerCallback):
        def on_log(self, args, state, control, **_):
            point("logged", step=state.global_step, run=run_id, wandb=wandb.run.id)

    callback = PhalanxCallback()
    run_id = callback.run_id
    options = {"max_steps": STEPS, "logging_steps": 1, "report_to": ["tensorboard", "wandb"]}
    trainer = make_trainer("random collator", 18, ".", [callback, Witness()], eval_strategy="no", **options)
    trainer.train(resume_from_checkpoint=callback.resume_path())
else:
    weight = torch.zeros(1)
    state = phalanx.State(weight=weight)
    writer = SummaryWriter(f"runs/{state.run_id}", purge_step=state.step + 1)
    wandb.init(id=state.run_id, resume="allow")
    for step in range(state.step + 1, STEPS + 1):
        weight += 1
        writer.add_scalar("train/loss", weight.item(), step)
        writer.flush()
        wandb.log({"train/loss": weight.item()})
        point("logged", step=step, run=state.run_id, wandb=wandb.run.id)
        state.commit()
    writer.close()
wandb.finish()
