"""Trains a model of 64 MiB, with Adam's state, for as many seconds as it is told, and notes when it snapshots."""

import sys
import time

import torch
import torch.distributed as dist
from probe import point
from torch import nn

import phalanx_train as phalanx

dist.init_process_group("gloo")
model = nn.parallel.DistributedDataParallel(nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(16))))
optim = torch.optim.AdamW(model.parameters(), fused=True)
snapshots: list[int] = []
ends: list[float] = []
model.register_state_dict_pre_hook(lambda *_: snapshots.append(len(ends)))
state = phalanx.State(model=model, optim=optim)
done, deadline = torch.zeros(1), time.monotonic() + float(sys.argv[1])
while not done:
    model(torch.randn(16, 1024)).square().mean().backward()
    optim.step()
    optim.zero_grad()
    state.commit()
    dist.all_reduce(done.fill_(time.monotonic() > deadline))
    ends.append(time.monotonic())
point("finished", ends=ends, snapshots=snapshots)
