"""Train LoRA adapters with TRL, by SFT and then by DPO. The model and the data are small and made here.

    pip install trl peft
    phalanx-run --nproc-per-node 2 --cold-dir cold examples/train_trl.py

The lines marked `# phalanx` are all that makes it resume, in either stage; it runs under torchrun and plain python too.
"""

import argparse
import hashlib
import os

os.environ["HF_HUB_OFFLINE"] = "1"  # it needs nothing from the Hub, and so TRL sends no usage statistics

import torch
from datasets import Dataset
from peft import LoraConfig
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, set_seed
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

from phalanx_train.hf import PhalanxCallback  # phalanx

WORDS = ["<pad>", "<eos>", "plus", "is", *map(str, range(20))]
SUMS = [(f"{a} plus {b} is", a + b) for a in range(10) for b in range(10)]


def make_model() -> tuple[LlamaForCausalLM, PreTrainedTokenizerFast]:
    words = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, unk_token="<pad>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<eos>")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=len(WORDS), pad_token_id=0, bos_token_id=None, eos_token_id=1, **sizes)
    return LlamaForCausalLM(config), tokenizer


def main() -> None:
    parser = argparse.ArgumentParser(description="Train LoRA adapters by SFT and then by DPO.")
    parser.add_argument("--output", default="trainer-output", help="the folder for the trainers' output_dir")
    parser.add_argument("--steps", type=int, default=20, help="of each stage; default 20")
    parser.add_argument("--cpu", action="store_true", help="leave the GPUs alone")
    args = parser.parse_args()

    on_cpu = args.cpu or not torch.cuda.is_available()
    settings = {
        "max_steps": args.steps,
        "per_device_train_batch_size": 2,
        "learning_rate": 0.01,
        "logging_steps": 3,
        "save_strategy": "no",
        "use_cpu": on_cpu,
        "bf16": False,
        "full_determinism": not on_cpu,
        "ddp_find_unused_parameters": False,
        "disable_tqdm": True,
    }
    set_seed(0)
    model, tokenizer = make_model()
    callback = PhalanxCallback()  # phalanx

    sft = SFTTrainer(
        model,
        SFTConfig(f"{args.output}/sft", **settings),
        train_dataset=Dataset.from_list([{"prompt": prompt, "completion": f" {total}"} for prompt, total in SUMS]),
        processing_class=tokenizer,
        peft_config=LoraConfig(r=4, lora_dropout=0.1, target_modules="all-linear", task_type="CAUSAL_LM"),
        callbacks=[callback],  # phalanx
    )
    sft.train(resume_from_checkpoint=callback.resume_path())  # phalanx

    pairs = [{"prompt": prompt, "chosen": f" {total}", "rejected": f" {total + 1}"} for prompt, total in SUMS]
    dpo = DPOTrainer(
        sft.model,  # a copy of its adapters, as they are now, is the reference
        args=DPOConfig(f"{args.output}/dpo", **settings),
        train_dataset=Dataset.from_list(pairs),
        processing_class=tokenizer,
        callbacks=[callback],  # phalanx
    )
    dpo.train(resume_from_checkpoint=callback.resume_path())  # phalanx

    if dpo.is_world_process_zero():
        digest = hashlib.sha256()
        for parameter in dpo.model.parameters():
            digest.update(parameter.detach().float().cpu().numpy())
        print("weights:", digest.hexdigest()[:16])


if __name__ == "__main__":
    main()
