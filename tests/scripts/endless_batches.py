"""Passes through `state.batches`, with a state that is the same on one to four ranks.

A step takes 12 samples in all, and its gradient is a sum of whole numbers. So the bits show which samples each step
had, and what each drew, however the ranks shared them.
"""

import torch
import torch.distributed as dist
from endless_pace import digest, goes_on, training
from probe import point
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler

import phalanx_train as phalanx


class Noisy(Dataset):
    def __init__(self):
        self.rows = torch.randint(-1000, 1000, (132, 16))

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return (self.rows[index] + torch.randint(100, (16,))).double()


torch.manual_seed(0)
data, net = Noisy(), nn.Linear(16, 1).double()


@training
def train():
    dist.init_process_group("gloo")
    size = dist.get_world_size()
    model = nn.parallel.DistributedDataParallel(net)
    optim = torch.optim.AdamW(model.parameters(), lr=0.01)
    sched = torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(optim, 5)
    loader = DataLoader(data, 12 // size, sampler=DistributedSampler(data))
    state = phalanx.State(model=model, optim=optim, sched=sched)
    point("restored", step=state.step)
    for _ in state.epochs(10**6):
        for batch in state.batches(loader):
            if not goes_on(state.step, digest(model, optim)):
                return dist.destroy_process_group()
            optim.zero_grad()
            (model(batch).sum() * size).backward()
            for weights in model.parameters():
                weights.grad.round_()  # DDP's mean of three is not exact
            optim.step()
            state.commit()
        sched.step()
    return None


if __name__ == "__main__":
    train()
