"""Fine-tune a pretrained language model, distilgpt2 by default, on a text file.

    phalanx-run --nproc-per-node 2 examples/finetune.py --text book.txt --tokens all
    phalanx drill examples/finetune.py

It needs the `hf` extra (`pip install '.[hf]'`), and downloads the model (350 MB) on first use. It runs on CUDA and
NCCL where there is a GPU for each worker, and on CPU and Gloo otherwise.

Without `--text` it trains on the Python language reference, which comes with Python as `pydoc_data.topics`
(copyright Python Software Foundation, under the PSF License). By default only the text's first 4,096 tokens are used,
so that a run takes a minute or two on a CPU. The last eighth of them is held out.

The lines marked `# phalanx` are all that makes it resume; it runs under torchrun too.
"""

import argparse
import contextlib
import math
import os
import sys
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler
from transformers import AutoModelForCausalLM, AutoTokenizer, get_cosine_schedule_with_warmup

import phalanx_train as phalanx  # phalanx


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def token_count(text: str) -> int | None:
    return None if text == "all" else positive(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Fine-tune a language model on a text file.")
    parser.add_argument("--text", type=Path, help="a UTF-8 file; default: the Python language reference")
    parser.add_argument("--tokens", type=token_count, default=4096, help="how many to use, or 'all'; default 4096")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder; default %(default)s")
    parser.add_argument("--output", type=Path, default="tuned", help="the model's folder; default %(default)s")
    parser.add_argument("--lr", type=float, default=1e-4, help="the peak learning rate; default %(default)s")
    for flag, default, meaning in (
        ("epochs", 2, "passes over the text"),
        ("context", 64, "tokens in a sample"),
        ("batch", 1, "samples in each rank's batch"),
        ("accumulate", 2, "batches in a step"),
        ("workers", 1, "loader processes for each rank"),
    ):
        parser.add_argument(f"--{flag}", type=positive, default=default, help=f"{meaning}; default {default}")
    parser.add_argument("--cpu", action="store_true", help="leave the GPUs alone")
    return parser.parse_args()


def read_text(path: Path | None) -> str:
    if path is None:
        return "\n".join(dict.fromkeys(topics.values()))  # some topics have the same text
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        sys.exit(f"cannot read {path}: {error.strerror}")
    except UnicodeDecodeError as error:
        sys.exit(f"{path} is not UTF-8 text (see byte {error.start}); save it as UTF-8")
    if "\0" in text:
        sys.exit(f"{path} is not UTF-8 text (it has NUL bytes); save it as UTF-8")
    if not text.strip():
        sys.exit(f"{path} is empty")
    return text


def split(tokens: list[int], context: int) -> tuple[Tensor, Tensor]:
    """Samples to train on, and samples to hold out."""
    count = len(tokens) // context
    if count < 8:
        sys.exit(
            f"too little text: {len(tokens)} tokens, and --context {context} needs {8 * context}; "
            "give a longer text, more --tokens or a smaller --context"
        )
    samples = torch.tensor(tokens[: count * context]).view(count, context)
    return samples[: -(count // 8)], samples[-(count // 8) :]


def choose_device() -> torch.device:
    if torch.cuda.device_count() < int(os.environ["LOCAL_WORLD_SIZE"]):
        return torch.device("cpu")
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    return torch.device("cuda", torch.cuda.current_device())


def loss_on(model: nn.Module, samples: Tensor) -> Tensor:
    logits = model(samples, use_cache=False).logits
    return functional.cross_entropy(logits[:, :-1].flatten(0, 1), samples[:, 1:].flatten())


@torch.no_grad()
def evaluate(model: nn.Module, held_out: Tensor, batch: int, device: torch.device) -> float:
    """The mean loss for a token. Each rank takes a share of the samples."""
    model.eval()
    total = torch.zeros((), device=device)
    for samples in DataLoader(held_out[dist.get_rank() :: dist.get_world_size()], batch):
        total += loss_on(model, samples.to(device)) * len(samples)
    model.train()
    dist.all_reduce(total)
    return total.item() / len(held_out)


def log(line: str) -> None:
    if dist.get_rank() == 0:
        print(line, flush=True)


def main() -> None:
    args = parse_arguments()
    if "RANK" not in os.environ:
        sys.exit("start this script with phalanx-run or torchrun")
    if args.output.exists() and not args.output.is_dir():
        sys.exit(f"--output {args.output} is not a folder")
    text = read_text(args.text)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    if not 2 <= args.context <= tokenizer.model_max_length:
        sys.exit(f"--context must be from 2 to {tokenizer.model_max_length} for {args.model}")
    tokens = tokenizer(text, verbose=False).input_ids
    train, held_out = split(tokens[: args.tokens], args.context)

    device = torch.device("cpu") if args.cpu else choose_device()
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    torch.manual_seed(dist.get_rank())
    log(f"of the text's {len(tokens):,} tokens, {train.numel():,} are trained on and {held_out.numel():,} held out")
    loader = DataLoader(train, args.batch, sampler=DistributedSampler(train), num_workers=args.workers)
    net = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(device).train()
    model = DistributedDataParallel(net, gradient_as_bucket_view=True)
    optim = torch.optim.AdamW(model.parameters(), lr=args.lr, fused=True)
    steps = args.epochs * math.ceil(len(loader) / args.accumulate)
    sched = get_cosine_schedule_with_warmup(optim, steps // 10, steps)
    scores: dict[str, float] = {}

    state = phalanx.State(model=model, optim=optim, sched=sched, scores=scores)  # phalanx
    if not state.restored:  # phalanx
        scores["before"] = scores["best"] = evaluate(net, held_out, args.batch, device)
        log(f"before training  held-out loss {scores['before']:.4f}")
    for epoch in state.epochs(args.epochs):  # phalanx
        for index, samples in state.batches(loader).enumerate():  # phalanx
            ends_step = (index + 1) % args.accumulate == 0 or index + 1 == len(loader)
            with contextlib.nullcontext() if ends_step else model.no_sync():
                loss = loss_on(model, samples.to(device))
                (loss / args.accumulate).backward()
            if ends_step:
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optim.step()
                sched.step()
                optim.zero_grad()
                log(f"step {state.step + 1:4} of {steps}  loss {loss.item():.4f}")
                state.commit()  # phalanx
        scores["last"] = evaluate(net, held_out, args.batch, device)
        scores["best"] = min(scores["best"], scores["last"])
        log(f"epoch {epoch + 1} of {args.epochs}  held-out loss {scores['last']:.4f}")

    log(f"held-out loss: {scores['before']:.4f} before, {scores['last']:.4f} after, {scores['best']:.4f} at best")
    if dist.get_rank() == 0:
        net.save_pretrained(args.output)
        tokenizer.save_pretrained(args.output)
        log(f"the model is in {args.output}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
