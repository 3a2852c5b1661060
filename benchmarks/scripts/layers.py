"""`ddp_recoverable.py` with as many layers as its argument says. It can be held before each step."""

import itertools
import sys
import time

import torch
import torch.distributed as dist
from mlp_model import loss_of
from probe import point

import phalanx_train as phalanx

net = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(int(sys.argv[1]))))


@phalanx.recoverable
def train():
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    model = torch.nn.parallel.DistributedDataParallel(net)
    optim = torch.optim.AdamW(model.parameters())
    state = phalanx.State(model=model, optim=optim)
    point("restored")
    for step in itertools.count(state.step + 1):
        point("idle", step=step)
        began = time.monotonic()
        optim.zero_grad()
        loss_of(model).backward()
        optim.step()
        point("step", step=step, seconds=time.monotonic() - began)
        dist.barrier()
        point("commits", step=step)
        state.commit()


train()
