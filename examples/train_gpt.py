"""Train a small character-level GPT, data-parallel, on arithmetic sentences that it makes itself.

    phalanx-run --nproc-per-node 2 examples/train_gpt.py

It runs on CUDA and NCCL where there is a GPU for each worker, and on CPU and Gloo otherwise.
The lines marked `# phalanx` are all that makes it resume; it runs under torchrun too.
"""

import argparse
import hashlib
import os
import random

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

import phalanx_train as phalanx  # phalanx

CONTEXT = 64
ALPHABET = " .abcdefghijklmnopqrstuvwxyz"
DIGITS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
NUMBERS = (*DIGITS, "ten", "eleven", "twelve", "thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen")


def make_text(sentences: int = 2000) -> Tensor:
    dice, text = random.Random(0), []
    for _ in range(sentences):
        a, b = dice.randrange(10), dice.randrange(10)
        left, verb, right, result = dice.choice([(a, "plus", b, a + b), (a + b, "minus", b, a)])
        text.append(f"{NUMBERS[left]} {verb} {NUMBERS[right]} is {NUMBERS[result]}. ")
    return torch.frombuffer(bytearray(map(ALPHABET.index, "".join(text))), dtype=torch.uint8).long()


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.mix = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )
        self.dropout = nn.Dropout(0.1)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.dropout(self.mix(attended.transpose(1, 2).flatten(2)))
        return x + self.dropout(self.mlp(x))


class GPT(nn.Module):
    def __init__(self, width: int, layers: int, heads: int = 4) -> None:
        super().__init__()
        self.tokens = nn.Embedding(len(ALPHABET), width)
        self.positions = nn.Embedding(CONTEXT, width)
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(layers)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, len(ALPHABET)))

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.blocks(self.tokens(tokens) + self.positions.weight[: tokens.shape[1]]))


@torch.no_grad()
def complete(model: GPT, prompt: str, length: int, device: torch.device) -> str:
    model.eval()
    for _ in range(length):
        tokens = torch.tensor([[ALPHABET.index(char) for char in prompt[-CONTEXT:]]], device=device)
        prompt += ALPHABET[int(model(tokens)[0, -1].argmax())]
    return prompt


def choose_device() -> torch.device:
    if torch.cuda.device_count() < int(os.environ["LOCAL_WORLD_SIZE"]):
        return torch.device("cpu")
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    return torch.device("cuda", torch.cuda.current_device())


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a small GPT.")
    for flag, default in {"steps": 200, "batch": 8, "width": 64, "layers": 2, "log-every": 20}.items():
        parser.add_argument(f"--{flag}", type=int, default=default, help=f"default {default}")
    parser.add_argument("--cpu", action="store_true", help="leave the GPUs alone")
    args = parser.parse_args()

    device = torch.device("cpu") if args.cpu else choose_device()
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    rank = dist.get_rank()
    torch.manual_seed(rank)
    windows = make_text().unfold(0, CONTEXT + 1, CONTEXT // 4)
    loader = DataLoader(windows, args.batch, sampler=DistributedSampler(windows))
    model = DistributedDataParallel(GPT(args.width, args.layers).to(device))
    optim = torch.optim.AdamW(model.parameters(), lr=3e-3)

    state = phalanx.State(model=model, optim=optim)  # phalanx
    while state.step < args.steps:  # phalanx
        for batch in state.batches(loader):  # phalanx
            tokens = batch.to(device)
            loss = functional.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
            optim.zero_grad()
            loss.backward()
            optim.step()
            if rank == 0 and (state.step == 0 or (state.step + 1) % args.log_every == 0):
                print(f"step {state.step + 1:4}  loss {loss.item():.4f}")
            state.commit()  # phalanx
            if state.step == args.steps:
                break

    if rank == 0:
        weights = nn.utils.parameters_to_vector(model.parameters()).detach().cpu().numpy()
        print("sample:", complete(model.module, "three plus four is", 40, device))
        print("weights:", hashlib.sha256(weights.tobytes()).hexdigest()[:16])
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
