"""A Trainer under DeepSpeed, with dropout, shuffling, accumulation, evaluation and saves.

The arguments are the base model's folder, the variant, and the number of epochs.
"""

import os
import sys

import deepspeed
import torch
from accelerate import PartialState
from probe import point
from transformers import GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments, set_seed
from zero_models import digest, join

from phalanx_train.hf import PhalanxCallback

OPTIMIZER = {"optimizer": {"type": "AdamW", "params": {"lr": "auto", "torch_adam": True}}}
AUTO = dict.fromkeys(("warmup_max_lr", "warmup_num_steps", "total_num_steps"), "auto")
SCHEDULER = {"scheduler": {"type": "WarmupDecayLR", "params": AUTO}}
# By name: the stage, and the rest of the configuration. Trainer makes the optimizer or scheduler that it lacks.
VARIANTS = {
    "zero0": (0, OPTIMIZER),
    "zero1": (1, OPTIMIZER | SCHEDULER),
    "zero2_lora": (2, SCHEDULER),
    "zero3": (3, {}),
    "zero3_lora": (3, OPTIMIZER),
}


class Witness(TrainerCallback):
    def on_train_begin(self, args, state, control, model, **_):
        point("restored", step=state.global_step, weights=weights_of(model))

    def on_step_end(self, args, state, control, **_):
        point("step", step=state.global_step)


def weights_of(model):
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        return {name: digest([each]) for name, each in model.named_parameters()}


join()
# On CPUs, accelerate would take each of DeepSpeed's ranks for the only process.
os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
PartialState(backend="gloo")
base, variant, epochs = sys.argv[1], sys.argv[2], int(sys.argv[3])
stage, rest = VARIANTS[variant]
batch = dict.fromkeys(("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"), "auto")
args = TrainingArguments(
    "output",
    deepspeed={"zero_optimization": {"stage": stage, "reduce_bucket_size": 1000}} | batch | rest,
    num_train_epochs=epochs,
    per_device_train_batch_size=2,
    gradient_accumulation_steps=2,
    learning_rate=0.01,
    warmup_steps=2,
    logging_steps=3,
    eval_strategy="steps",
    eval_steps=2,
    save_strategy="epoch",
    accelerator_config={"use_configured_state": True},
    dataloader_pin_memory=False,
    disable_tqdm=True,
)
set_seed(0)
model = GPT2LMHeadModel.from_pretrained(base)
if variant.endswith("lora"):
    import peft

    model = peft.get_peft_model(model, peft.LoraConfig(r=2, lora_dropout=0.1, fan_in_fan_out=True))
# On three ranks an epoch is seven batches: three whole steps and a short one.
data = [{"input_ids": row, "labels": row} for row in torch.randint(50, (42, 8))]
callback = PhalanxCallback()
trainer = Trainer(model, args, train_dataset=data, eval_dataset=data[:8], callbacks=[callback, Witness()])
set_seed(args.process_index)
trainer.train(resume_from_checkpoint=callback.resume_path())

engine = trainer.model_wrapped
# Under ZeRO 3, Trainer counts the operations of only those parameters that happen to be gathered.
varying = ("runtime", "per_second", *(["total_flos"] if stage == 3 else []))
states = getattr(engine.optimizer, "optimizer", engine.optimizer).state.values()
point(
    "finished",
    state={
        "weights": weights_of(model),
        "moments": digest(each["exp_avg_sq"] for each in states),
        "random": digest([torch.get_rng_state()]),
        "counters": [engine.zero_optimization_stage(), engine.dp_world_size, engine.global_steps],
        "log": [{k: v for k, v in entry.items() if not k.endswith(varying)} for entry in trainer.state.log_history],
    },
)
torch.distributed.barrier()
