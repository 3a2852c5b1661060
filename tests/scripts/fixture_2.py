"""Wrote tests/cold/version-2, on two ranks, and checks what it loads from there."""

import argparse
import enum
import pathlib
import random
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn

import phalanx_train as phalanx

Phase = enum.Enum("Phase", "FIRST SECOND")


class Best(NamedTuple):
    phase: Phase
    path: pathlib.Path


dist.init_process_group("gloo")
net = nn.Sequential(nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False))
for layer in net:
    layer.weight.data.fill_(1)
model = nn.parallel.DistributedDataParallel(net)
optim = torch.optim.SGD(net[0].parameters(), lr=0.25, momentum=0.5)
values, draws = {"rule": abs}, random.Random(0)
LATER = {"best": Best(Phase.SECOND, pathlib.Path("best.pt")), "args": argparse.Namespace(rate=0.5)}
state = phalanx.State(model=model, optim=optim, values=values, draws=draws)
for step in range(state.step, 3 if state.step else 2):
    if step == 1:
        optim.add_param_group({"params": net[1].parameters(), "lr": 0.5})
        net[1].eval().register_buffer("seen", torch.arange(3), persistent=False)
        values |= LATER | {"sparse": torch.eye(2).to_sparse(), "complex": torch.tensor(1j, dtype=torch.complex128)}
        draws.seed(7)
    model(torch.ones(1)).backward()
    optim.step()
    model.zero_grad()
    state.commit(snapshot=True)
assert [layer.weight.item() for layer in net] == {2: [0.375, 0.625], 3: [0.03125, 0.25]}[state.step]
assert net[1].seen.tolist() == [0, 1, 2] and net[0].training and not net[1].training
assert torch.equal(values.pop("sparse").to_dense(), torch.eye(2)) and values.pop("complex") == 1j
assert values == LATER | {"rule": abs} and draws.random() == random.Random(7).random()
dist.destroy_process_group()
