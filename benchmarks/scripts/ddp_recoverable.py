"""`ddp.py` with `phalanx.recoverable`."""

from probe import point

point("start")

# ruff: noqa: E402
import itertools
import os

import torch
import torch.distributed as dist
from one_gpu import join_group
from workload import loss_of, network

import phalanx_train as phalanx

device = os.environ.get("TEST_DEVICE", "cpu")
net = network()
point("built")


@phalanx.recoverable
def train():
    point("entered")
    join_group(device)
    torch.manual_seed(dist.get_rank())
    model = torch.nn.parallel.DistributedDataParallel(net.to(device))
    optim = torch.optim.AdamW(model.parameters())
    point("grouped")

    state = phalanx.State(model=model, optim=optim)
    point("restored")

    for step in itertools.count(state.step + 1):
        optim.zero_grad()
        loss_of(model, device).backward()
        optim.step()
        if device == "cuda":
            torch.cuda.current_stream().synchronize()
        point("step", step=step, world=dist.get_world_size())
        state.commit()


train()
