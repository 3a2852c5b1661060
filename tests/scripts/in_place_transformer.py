"""A transformer as it is trained on a GPU: mixed precision, a fused optimizer, clipping and a loader that pins.

`in_place_transformer.py fp16|inductor|graphs`: with a GradScaler that skips steps; compiled; compiled to CUDA graphs.
"""

import sys

import torch
import torch.distributed as dist
from in_place_digest import DEVICE, digest
from probe import point
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

import phalanx_train as phalanx

recipe = sys.argv[1]
point("set-up")
torch.manual_seed(0)
layer = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)
net = nn.Sequential(nn.Embedding(50, 64), layer, nn.Linear(64, 50))
forward = net if recipe == "fp16" else torch.compile(net, mode="reduce-overhead" if recipe == "graphs" else None)
data = torch.randint(50, (60, 17))


@phalanx.recoverable
def train():
    dist.init_process_group("nccl" if DEVICE == "cuda" else "gloo")
    torch.manual_seed(dist.get_rank())
    model = nn.parallel.DistributedDataParallel(forward.to(DEVICE))
    optim = torch.optim.AdamW(model.parameters(), 0.01, fused=True)
    scaler = torch.amp.GradScaler(DEVICE, 2.0**19, growth_interval=2, enabled=recipe == "fp16")
    loader = DataLoader(data, 4, sampler=DistributedSampler(data), num_workers=1, pin_memory=DEVICE == "cuda")
    state = phalanx.State(model=model, optim=optim, scaler=scaler)
    point("restored", step=state.step)
    for _ in state.epochs(3):
        for tokens in state.batches(loader):
            tokens = tokens.to(DEVICE, non_blocking=True)
            optim.zero_grad()
            with torch.autocast(DEVICE, torch.float16 if recipe == "fp16" else torch.bfloat16):
                loss = nn.functional.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
            scaler.scale(loss).backward()
            scaler.unscale_(optim)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optim)
            scaler.update()
            point("step", step=state.step + 1)
            state.commit()
    return digest(net, optim, scaler.state_dict())


point("finished", digest=train())
dist.barrier()
dist.destroy_process_group()
