"""A Trainer whose checkpoint of step 3, in mid-epoch, release 0.2.0 has stored. It did so with the argument `store`.

Without that, it trains once with no callback, and then resumes.
"""

import sys

import torch
from probe import point
from trainer_data import Net, make_trainer
from transformers import TrainerCallback

from phalanx_train.hf import PhalanxCallback


class Noise(torch.nn.Module):
    """In place of dropout, whose draws differ between builds of torch."""

    def forward(self, x):
        return x * torch.rand(x.shape)


class Witness(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        steps.append(state.global_step)
        control.should_training_stop |= "store" in sys.argv and state.global_step == 3


for callbacks in [[PhalanxCallback()]] if "store" in sys.argv else [[], [PhalanxCallback()]]:
    torch.manual_seed(0)
    model, steps = Net(), []
    model.layers[1] = Noise()
    trainer = make_trainer("plain", 18, "output", [*callbacks, Witness()], model, max_steps=8)
    trainer.train(resume_from_checkpoint=callbacks[0].resume_path() if callbacks else None)
    if "store" not in sys.argv:
        losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
        weights = torch.nn.utils.parameters_to_vector(model.parameters()).tolist()
        point("trained", steps=steps, losses=losses, weights=weights)
