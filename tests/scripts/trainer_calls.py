"""Several calls of `train`, with a point at each step and after each call.

The first argument is the samples in the data, and after a comma the steps of a call, or else it has two epochs. Each
other is a kind of data for a new Trainer of the same model, or `again`, or the path of an example to run as it is.
"""

import gc
import runpy
import sys

import accelerate.utils.other
import datasets  # noqa: F401  (so that it is preloaded)
import peft  # noqa: F401
from probe import point
from trainer_data import make_trainer, outcome
from transformers import Trainer, TrainerCallback

from phalanx_train.hf import PhalanxCallback

# Seconds at each start would go to importing DeepSpeed, and to the garbage collection in each `train`.
accelerate.utils.other.is_deepspeed_available = lambda: False
gc.freeze()


class Witness(TrainerCallback):
    def on_step_end(self, args, state, control, lr_scheduler, **_):
        point("step", call=len(losses), step=state.global_step, samples=samples, rate=lr_scheduler.get_last_lr()[0])
        samples.clear()


def watched_train(trainer, **options):
    trainer.add_callback(Witness)
    losses.append(train(trainer, **options).training_loss)
    trainer.remove_callback(Witness)
    if hasattr(trainer.model, "peft_config") and trainer.is_world_process_zero():
        trainer.model.save_pretrained(type(trainer).__name__)
    point("trained", call=len(losses) - 1, loss=losses[-1], **outcome(trainer))


train, Trainer.train = Trainer.train, watched_train
count, _, steps = sys.argv[1].partition(",")
length = {"max_steps": int(steps)} if steps else {"num_train_epochs": 2}
model, samples, losses = None, [], []
for call, kind in enumerate(sys.argv[2:]):
    if kind.endswith(".py"):
        sys.argv = [kind, "--cpu", f"--steps={steps}"]
        runpy.run_path(kind, run_name="__main__")
        continue
    if kind != "again":
        callback = PhalanxCallback()
        options = {"max_steps": 8} if "stream" in kind else {}
        trainer = make_trainer(kind, int(count), f"output{call}", [callback], model, **options | length)
    if model is None:
        model = trainer.model
        model.register_forward_pre_hook(
            lambda module, _, inputs: samples.extend(inputs["labels"].tolist() * module.training), with_kwargs=True
        )
    trainer.train(resume_from_checkpoint=callback.resume_path())
    model.layers[0].weight.data.mul_(0.9)  # as a merge of adapters would change it
point("finished")
