"""`ddp_recoverable.py` with as many layers as its argument says. It stands still after each commit, which it times."""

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
        began = time.monotonic()
        optim.zero_grad()
        loss_of(model).backward()
        optim.step()
        point("step", step=step, seconds=time.monotonic() - began)
        dist.barrier()
        began, cpu = time.monotonic(), time.thread_time()
        state.commit()
        point("committed", step=step, began=began, cpu=time.thread_time() - cpu)


train()
