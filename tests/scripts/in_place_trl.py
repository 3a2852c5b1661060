"""TRL's SFTTrainer in a recoverable function, which puts LoRA into the set-up's model. `in_place_trl.py BASE`."""

import sys

import torch
from datasets import Dataset
from in_place_digest import digest
from peft import LoraConfig
from probe import point
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import GPT2LMHeadModel, PreTrainedTokenizerFast, TrainerCallback, set_seed
from trl import SFTConfig, SFTTrainer

import phalanx_train as phalanx
from phalanx_train.hf import PhalanxCallback


class Witness(TrainerCallback):
    def on_train_begin(self, args, state, control, **_):
        point("restored", step=state.global_step)

    def on_step_end(self, args, state, control, **_):
        point("step", step=state.global_step)


point("set-up")
set_seed(0)
words = Tokenizer(models.WordLevel({word: n for n, word in enumerate(["<eos>", *map(str, range(20))])}, "<eos>"))
words.pre_tokenizer = pre_tokenizers.Whitespace()
tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<eos>")
model = GPT2LMHeadModel.from_pretrained(sys.argv[1])
data = Dataset.from_list([{"text": f"{a} {b} {a + b}"} for a in range(7) for b in range(6)])


@phalanx.recoverable
def train():
    settings = {"max_steps": 10, "per_device_train_batch_size": 2, "learning_rate": 0.01, "logging_steps": 4}
    args = SFTConfig("output", **settings, save_strategy="no", use_cpu=True, bf16=False, max_length=8)
    lora = LoraConfig(r=2, lora_dropout=0.1, fan_in_fan_out=True, task_type="CAUSAL_LM")
    callback = PhalanxCallback()
    trainer = SFTTrainer(
        model, args, train_dataset=data, processing_class=tokenizer, peft_config=lora, callbacks=[callback, Witness()]
    )
    trainer.train(resume_from_checkpoint=callback.resume_path())
    log = [(entry.get("loss"), entry.get("num_tokens")) for entry in trainer.state.log_history]
    return digest(trainer.model, trainer.optimizer, log)


point("finished", digest=train())
torch.distributed.barrier()
