"""The set-up and the training of `endless.py`."""

import hashlib
import random
import sys
import time

import numpy as np
import torch
import torch.distributed as dist
from probe import point
from torch import nn

import phalanx_train as phalanx


def network():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Linear(16, 40), nn.BatchNorm1d(40), nn.Tanh(), nn.Dropout(0.2), nn.Linear(40, 30), nn.Linear(30, 4)
    )


def train(net):
    point("start")
    dist.init_process_group("gloo")
    random.seed(rank := dist.get_rank())
    np.random.seed(rank)
    torch.manual_seed(rank)
    model = nn.parallel.DistributedDataParallel(net)
    optim = torch.optim.AdamW(model.parameters(), lr=0.01)
    trail = torch.zeros((), dtype=torch.float64)  # of every loss, since weights can forget a wrong step

    def digest():
        moments = (tensor for each in optim.state.values() for tensor in each.values())
        tensors = [trail, *model.state_dict().values(), *moments]
        return hashlib.sha256(b"".join(tensor.numpy().tobytes() for tensor in tensors)).hexdigest()

    state = phalanx.State(model=model, optim=optim, trail=trail)
    point("restored", step=state.step)
    while point("step", step=state.step, digest=digest()) != "end":
        if point("rest") != "sprint":
            time.sleep(float(sys.argv[1]))
        optim.zero_grad()
        loss = nn.functional.mse_loss(model(torch.randn(8, 16) + random.random() + np.random.rand()), torch.randn(8, 4))
        loss.backward()
        optim.step()
        trail += loss.detach()
        state.commit()

    point("finished", digest=digest())
    dist.destroy_process_group()
