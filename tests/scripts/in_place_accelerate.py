"""A loop with accelerate in a recoverable function. A fault finds it in the middle of an accumulation."""

import torch
from accelerate import Accelerator
from in_place_digest import DEVICE, digest
from probe import point
from torch import nn
from torch.utils.data import DataLoader

import phalanx_train as phalanx

point("set-up")
torch.manual_seed(0)
net = nn.Sequential(nn.Linear(8, 33), nn.Dropout(0.2), nn.Linear(33, 8))
adam = torch.optim.AdamW(net.parameters(), 0.01)
batches = DataLoader(torch.randn(48, 8), 2, shuffle=True)


@phalanx.recoverable
def train():
    accelerator = Accelerator(cpu=DEVICE == "cpu", gradient_accumulation_steps=2)
    model, optim, loader = accelerator.prepare(net, adam, batches)
    state = phalanx.State(model=model, optim=optim)
    point("restored", step=state.step)
    for _ in state.epochs(2):
        for batch in state.batches(loader):
            with accelerator.accumulate(model):
                accelerator.backward((model(batch) - batch).square().mean())
                optim.step()
                optim.zero_grad()
            point("step", step=state.step + 1)
            state.commit()
    return digest(net, adam, accelerator.process_index, accelerator.num_processes)


point("finished", digest=train())
torch.distributed.barrier()
