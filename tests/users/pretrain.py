"""nanoGPT's loop with FSDP2: a memmap, a batch fetched ahead, accumulation, clipping and evaluation."""

import math
import os
import time

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import phalanx_train as phalanx

block_size, batch_size, gradient_accumulation_steps, max_iters, eval_interval, warmup_iters = 8, 4, 2, 14, 5, 3

dist.init_process_group("gloo")
master_process = dist.get_rank() == 0
if master_process and not os.path.exists("train.bin"):
    np.random.default_rng(0).integers(32, size=4096).astype(np.uint16).tofile("train.bin")
dist.barrier()


def get_batch():
    data = np.memmap("train.bin", dtype=np.uint16, mode="r")
    ix = torch.randint(len(data) - block_size, (batch_size,))
    tokens = torch.stack([torch.from_numpy(data[i : i + block_size + 1].astype(np.int64)) for i in ix])
    return tokens[:, :-1], tokens[:, 1:]


class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.wte, self.wpe = nn.Embedding(32, 16), nn.Embedding(block_size, 16)
        self.block = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.1, batch_first=True, norm_first=True)
        self.lm_head = nn.Linear(16, 32, bias=False)
        self.wte.weight = self.lm_head.weight

    def forward(self, idx, targets):
        mask = nn.Transformer.generate_square_subsequent_mask(block_size)
        x = self.block(self.wte(idx) + self.wpe(torch.arange(block_size)), mask, is_causal=True)
        return F.cross_entropy(self.lm_head(x).float().flatten(0, 1), targets.flatten())


torch.manual_seed(1337)
model = GPT()
torch.manual_seed(1337 + dist.get_rank())
mesh = init_device_mesh("cpu", (dist.get_world_size(),))
policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
fully_shard(model.block, mesh=mesh, mp_policy=policy)
fully_shard(model, mesh=mesh, mp_policy=policy)
groups = [
    {"params": [p for p in model.parameters() if p.dim() >= 2], "weight_decay": 0.1},
    {"params": [p for p in model.parameters() if p.dim() < 2], "weight_decay": 0.0},
]
optimizer = torch.optim.AdamW(groups, lr=1e-2, betas=(0.9, 0.95))


@torch.no_grad()
def estimate_loss():
    model.eval()
    losses = torch.zeros(2)
    for k in range(2):
        X, Y = get_batch()
        losses[k] = model(X, Y).item()
    model.train()
    dist.all_reduce(losses)
    return losses.mean() / dist.get_world_size()


def get_lr(it):
    if it < warmup_iters:
        return 1e-2 * (it + 1) / (warmup_iters + 1)
    return 1e-3 + 0.5 * (1.0 + math.cos(math.pi * (it - warmup_iters) / (max_iters - warmup_iters))) * 9e-3


progress = {"best_val_loss": 1e9}
progress["X"], progress["Y"] = get_batch()
state = phalanx.State(model=model, optimizer=optimizer, progress=progress)
t0 = time.time()
running_dt = -1.0
while True:
    for param_group in optimizer.param_groups:
        param_group["lr"] = get_lr(state.step)
    if state.step % eval_interval == 0:
        val_loss = estimate_loss()
        if val_loss < progress["best_val_loss"]:
            progress["best_val_loss"] = val_loss
            weights = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
            if master_process:
                torch.save({"model": weights, "iter_num": state.step, "best_val_loss": val_loss}, "ckpt.pt")
    for micro_step in range(gradient_accumulation_steps):
        model.set_requires_gradient_sync(micro_step == gradient_accumulation_steps - 1)
        loss = model(progress["X"], progress["Y"]) / gradient_accumulation_steps
        progress["X"], progress["Y"] = get_batch()
        loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad(set_to_none=True)
    t1 = time.time()
    dt, t0 = t1 - t0, t1
    running_dt = dt if running_dt == -1.0 else 0.9 * running_dt + 0.1 * dt
    if master_process:
        print(f"iter {state.step}: loss {loss.item():.4f}, time {running_dt * 1000:.2f}ms")
    state.commit()
    if state.step > max_iters:
        break
weights = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
if master_process:
    torch.save(weights, "final.pt")
dist.destroy_process_group()
