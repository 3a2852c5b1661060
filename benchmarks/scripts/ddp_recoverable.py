"""`ddp.py` with `phalanx.recoverable`."""

from probe import point

point("start")

# ruff: noqa: E402
import itertools

import torch
import torch.distributed as dist
from workload import loss_of, network

import phalanx_train as phalanx

net = network()
point("built")


@phalanx.recoverable
def train():
    point("entered")
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    model = torch.nn.parallel.DistributedDataParallel(net)
    optim = torch.optim.AdamW(model.parameters())
    point("grouped")

    state = phalanx.State(model=model, optim=optim)
    point("restored")

    for step in itertools.count(state.step + 1):
        optim.zero_grad()
        loss_of(model).backward()
        optim.step()
        point("step", step=step, world=dist.get_world_size())
        state.commit()


train()
