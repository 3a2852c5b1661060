"""Trains several DeepSpeed engines side by side, with a commit after each micro-batch.

The arguments are the number of epochs, and the variants to train if not all.
"""

import sys

import torch
import torch.distributed as dist
from probe import point
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
from zero_models import VARIANTS, digest, join, make_engine, whole_state

import phalanx_train as phalanx

join()
torch.manual_seed(0)
data = torch.randn(60, 7)  # five batches on three ranks, so that every other epoch ends between two backward passes
loader = DataLoader(TensorDataset(data), 4, sampler=DistributedSampler(data))
engines = {name: make_engine(*VARIANTS[name]) for name in sys.argv[2:] or VARIANTS}
own_loader = next(iter(engines.values())).deepspeed_io(TensorDataset(data), pin_memory=False, num_local_io_workers=0)
torch.manual_seed(dist.get_rank())
losses = []


@torch.no_grad()
def evaluate():
    for engine in engines.values():
        engine.eval()
        losses.append(engine(data[:4]).item())
        engine.train()


state = phalanx.State(**engines, losses=losses)
if state.restored:
    point("restored", step=state.step, state={name: whole_state(each) for name, each in engines.items()})
for epoch in state.epochs(int(sys.argv[1])):
    evaluate()  # a resume in mid-epoch runs this again, and under ZeRO 3 it gathers and frees parameters
    for (x,) in state.batches(own_loader if epoch == 2 else loader):
        for engine in engines.values():
            loss = engine(x)
            engine.backward(loss)
            engine.step()
            losses.append(loss.item())
        point("step", step=state.step + 1)
        state.commit()

point(
    "finished",
    state={name: whole_state(each) for name, each in engines.items()},
    digest=digest([torch.tensor(losses), torch.get_rng_state(), *(each.module.mean for each in engines.values())]),
)
dist.barrier()
dist.destroy_process_group()
