"""DDP on 2.1M parameters. `mlp.py state` uses a State; `mlp.py disk` saves a file every 20 steps and loads it."""

import itertools
import os
import sys

import torch
import torch.distributed as dist
from probe import point
from torch import nn

dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 1024)))
optim = torch.optim.AdamW(model.parameters())

state, start = None, 0
if sys.argv[1] == "state":
    import phalanx_train as phalanx

    state = phalanx.State(model=model, optim=optim)
    start = state.step
elif os.path.exists("checkpoint.pt"):
    saved = torch.load("checkpoint.pt")
    model.load_state_dict(saved["model"])
    optim.load_state_dict(saved["optim"])
    start = saved["step"]

for step in itertools.count(start + 1):
    optim.zero_grad()
    model(torch.randn(32, 1024)).square().mean().backward()
    optim.step()
    point("step", step=step, first=step == start + 1, fresh=start == 0, world=dist.get_world_size())
    if state:
        state.commit()
    elif step % 20 == 0 and dist.get_rank() == 0:
        torch.save({"model": model.state_dict(), "optim": optim.state_dict(), "step": step}, "checkpoint.tmp")
        os.replace("checkpoint.tmp", "checkpoint.pt")
