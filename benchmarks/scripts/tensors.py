"""A model of many small tensors, under DDP and AdamW. `tensors.py PARAMETERS`."""

import sys
import time

import torch
import torch.distributed as dist
from probe import point
from torch import nn

import phalanx_train as phalanx

dist.init_process_group("gloo")


class Wide(nn.ModuleList):
    def forward(self, inputs):
        return torch.stack([layer(inputs) for layer in self]).sum()


model = nn.parallel.DistributedDataParallel(Wide(nn.Linear(4, 4) for _ in range(int(sys.argv[1]) // 2)))
optim = torch.optim.AdamW(model.parameters())
started = time.process_time()
state = phalanx.State(model=model, optim=optim)
point("timed", what="restore" if state.step else "State()", seconds=time.process_time() - started)
for step in range(state.step, 2):
    model(torch.ones(4)).backward()
    optim.step()
    optim.zero_grad()
    started = time.process_time()
    state.commit(snapshot=True)
    point("timed", what="later commit" if step else "first commit", seconds=time.process_time() - started)
point("finished")
dist.destroy_process_group()
