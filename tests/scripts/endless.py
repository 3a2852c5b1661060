"""DDP with dropout, BatchNorm and every generator, until the step at which the test says "end".

With the habit `untidy`, some calls leave something behind, for which their worker cannot stay.
"""

import os
import random
import threading

import numpy as np
import torch
import torch.distributed as dist
from endless_pace import digest, goes_on, habits, training
from probe import point
from torch import nn

import phalanx_train as phalanx

torch.manual_seed(0)
net = nn.Sequential(
    nn.Linear(16, 40), nn.BatchNorm1d(40), nn.Tanh(), nn.Dropout(0.2), nn.Linear(40, 30), nn.Linear(30, 4)
)


def leave_something_behind():
    match (int(os.environ.get("PHALANX_EPOCH", 0)) + dist.get_rank()) % 4:
        case 0:
            threading.Thread(target=threading.Event().wait, daemon=True).start()
        case 1:
            torch.kept = dist.group.WORLD


@training
def train():
    dist.init_process_group("gloo")
    if "untidy" in habits:
        leave_something_behind()
    random.seed(rank := dist.get_rank())
    np.random.seed(rank)
    torch.manual_seed(rank)
    model = nn.parallel.DistributedDataParallel(net)
    optim = torch.optim.AdamW(model.parameters(), lr=0.01)
    trail = torch.zeros((), dtype=torch.float64)  # of every loss, since weights can forget a wrong step
    state = phalanx.State(model=model, optim=optim, trail=trail)
    point("restored", step=state.step)
    while goes_on(state.step, digest(model, optim, trail)):
        optim.zero_grad()
        loss = nn.functional.mse_loss(model(torch.randn(8, 16) + random.random() + np.random.rand()), torch.randn(8, 4))
        loss.backward()
        optim.step()
        trail += loss.detach()
        state.commit()
    dist.destroy_process_group()


if __name__ == "__main__":
    train()
