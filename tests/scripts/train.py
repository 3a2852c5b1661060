"""DDP with default arguments, dropout, BatchNorm, and a shuffled stateful loader with two workers."""

import hashlib
import os
import random
import sys
import warnings

import numpy as np
import torch
import torch.distributed as dist
from probe import point
from torch import nn
from torchdata.stateful_dataloader import StatefulDataLoader

import phalanx_train as phalanx

warnings.simplefilter("ignore", UserWarning)
steps = int(sys.argv[1])
point("start", master_port=os.environ["MASTER_PORT"])
dist.init_process_group("gloo")
rank = dist.get_rank()
random.seed(rank)
np.random.seed(rank)
torch.manual_seed(rank)

data = torch.utils.data.TensorDataset(torch.randn(56, 16), torch.randn(56, 4))
loader = StatefulDataLoader(data, batch_size=8, shuffle=True, num_workers=2)
width = 48 if point("build") == "widen" else 40
net = nn.Sequential(
    nn.Linear(16, width), nn.BatchNorm1d(width), nn.ReLU(), nn.Dropout(0.2), nn.Linear(width, 30), nn.Linear(30, 4)
)
model = nn.parallel.DistributedDataParallel(net)
optim = torch.optim.AdamW(model.parameters(), lr=0.01)
schedule = torch.optim.lr_scheduler.MultiStepLR(optim, [4, 11], 0.5)

state = phalanx.State(model=model, optim=optim, schedule=schedule, loader=loader)
point("restored", step=state.step)
while state.step < steps:
    for inputs, targets in loader:
        noise = 0.01 * (random.random() + np.random.rand())
        optim.zero_grad()
        nn.functional.mse_loss(model(inputs + noise), targets).backward()
        optim.step()
        schedule.step()
        point("step", step=state.step + 1)
        state.commit()
        point("committed", step=state.step)
        if state.step == steps:
            break

moments = [tensor for each in optim.state.values() for tensor in each.values()]
digest = hashlib.sha256(b"".join(tensor.numpy().tobytes() for tensor in [*model.state_dict().values(), *moments]))
point("finished", digest=digest.hexdigest())
dist.destroy_process_group()
