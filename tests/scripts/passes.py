"""An epoch loop over `state.batches`, which reports the samples of each step. `passes.py [LAST_STEP]`."""

import hashlib
import random
import sys
import warnings

import torch
import torch.distributed as dist
from probe import point
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler
from torchdata.stateful_dataloader import StatefulDataLoader

import phalanx_train as phalanx

warnings.simplefilter("ignore")


class Noisy(Dataset):
    def __len__(self):
        return 24

    def __getitem__(self, index):
        return index, torch.randn(4) + random.random()


last_step = int(sys.argv[1]) if sys.argv[1:] else None
dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
random.seed(0)
model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(4, 9), nn.Dropout(), nn.Linear(9, 1)))
optim = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
sched = torch.optim.lr_scheduler.ExponentialLR(optim, 0.5)
data = Noisy()
loader = StatefulDataLoader(data, batch_size=2, sampler=DistributedSampler(data), num_workers=int(not last_step))
held_out = DataLoader(data, batch_size=12, shuffle=True)
scores = {"sum": 0.0}
state = phalanx.State(model=model, optim=optim, sched=sched, scores=scores, loader=loader)
for epoch in state.epochs(2):
    sched.step()
    scale = torch.rand(())
    for indices, inputs in state.batches(loader):
        model(scale * inputs).square().mean().backward()
        optim.step()
        optim.zero_grad()
        point("step", step=state.step + 1, number=epoch, samples=indices.tolist())
        state.commit(snapshot=state.step + 1 == last_step)
        if state.step == last_step:
            break
    if state.step == last_step:
        break
    with torch.no_grad():
        scores["sum"] += sum(model.module(inputs).sum().item() for _, inputs in state.batches(held_out))

weights = b"".join(each.detach().numpy().tobytes() for each in model.parameters())
point("finished", digest=hashlib.sha256(weights + repr(scores).encode()).hexdigest())
dist.destroy_process_group()
