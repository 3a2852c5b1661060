"""Fine-tune a language model with an unmodified transformers.Trainer, on sentences that it makes itself.

    phalanx-run --nproc-per-node 2 --cold-dir cold examples/train_trainer.py
    phalanx export cold tuned    # a folder for from_pretrained

The lines marked `# phalanx` are all that makes it resume; it runs under torchrun and plain python too.
"""

import argparse
import hashlib
import random

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments, set_seed

from phalanx_train.hf import PhalanxCallback  # phalanx

CONTEXT = 32


def make_examples(tokenizer, sentences: int = 2000) -> list[dict[str, list[int]]]:
    dice = random.Random(0)
    pairs = [(dice.randrange(10), dice.randrange(10)) for _ in range(sentences)]
    encoded = tokenizer([f" {a} plus {b} is {a + b}." for a, b in pairs], add_special_tokens=False)
    tokens = [token for sentence in encoded["input_ids"] for token in sentence]
    windows = [tokens[start : start + CONTEXT] for start in range(0, len(tokens) - CONTEXT, CONTEXT)]
    return [{"input_ids": window, "labels": window} for window in windows]


def main() -> None:
    parser = argparse.ArgumentParser(description="Fine-tune a language model.")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the Hub, or a folder")
    parser.add_argument("--output", default="trainer-output", help="Trainer's output_dir")
    for flag, default in {"steps": 30, "batch": 2, "accumulate": 2, "log-every": 5}.items():
        parser.add_argument(f"--{flag}", type=int, default=default, help=f"default {default}")
    parser.add_argument("--cpu", action="store_true", help="leave the GPUs alone")
    args = parser.parse_args()

    on_cpu = args.cpu or not torch.cuda.is_available()
    training = TrainingArguments(
        output_dir=args.output,
        max_steps=args.steps,
        per_device_train_batch_size=args.batch,
        gradient_accumulation_steps=args.accumulate,
        logging_steps=args.log_every,
        save_strategy="no",
        use_cpu=on_cpu,
        full_determinism=not on_cpu,
        ddp_find_unused_parameters=False,
        disable_tqdm=True,
    )
    set_seed(training.seed)
    model = AutoModelForCausalLM.from_pretrained(args.model)
    examples = make_examples(AutoTokenizer.from_pretrained(args.model))

    callback = PhalanxCallback()  # phalanx
    trainer = Trainer(model, training, train_dataset=examples, callbacks=[callback])  # phalanx
    trainer.train(resume_from_checkpoint=callback.resume_path())  # phalanx

    if trainer.is_world_process_zero():
        digest = hashlib.sha256()
        for parameter in model.parameters():
            digest.update(parameter.detach().float().cpu().numpy())
        print("weights:", digest.hexdigest()[:16])


if __name__ == "__main__":
    main()
