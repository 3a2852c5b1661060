"""Wrote tests/cold/version-1, on two ranks, and checks what it loads from there."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import phalanx_train as phalanx

dist.init_process_group("gloo")
START = torch.arange(15.0).view(5, 3)
layers = [nn.Linear(3, 5, bias=False) for _ in range(2)]
for layer in layers:
    layer.weight.data.copy_(START)
sharded, replicated = fully_shard(layers[0]), nn.parallel.DistributedDataParallel(layers[1])
optim = torch.optim.SGD([*sharded.parameters(), *replicated.parameters()], lr=0.5, momentum=0.5, foreach=False)
own = torch.tensor(-1)
state = phalanx.State(sharded=sharded, replicated=replicated, optim=optim, own=own)
for step in range(state.step, 3 if state.step else 2):
    own.fill_(dist.get_rank()) if step == 0 else None
    (sharded(torch.ones(3)) + replicated(torch.ones(3))).sum().backward()
    optim.step()
    optim.zero_grad()
    state.commit(snapshot=True)
for weight in (sharded.weight.full_tensor(), replicated.module.weight):
    assert torch.equal(weight, START - {2: 1.25, 3: 2.125}[state.step])
assert own == dist.get_rank() % 2
dist.destroy_process_group()
