"""A ZeroRedundancyOptimizer that gains a group, and a DDP model inside a wrapper. `zero.py STEPS`."""

import hashlib
import sys

import torch
import torch.distributed as dist
from probe import point
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer

import phalanx_train as phalanx

dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
net = nn.Sequential(nn.Linear(8, 33), nn.Linear(33, 33), nn.Linear(33, 33), nn.Linear(33, 8))
ddp = nn.parallel.DistributedDataParallel(net, bucket_cap_mb=0.002)
optim = ZeroRedundancyOptimizer(net[1:].parameters(), torch.optim.Adam, lr=0.01)


class App:
    def state_dict(self):
        return {"model": ddp.state_dict()}

    def load_state_dict(self, state):
        ddp.load_state_dict(state["model"])


def report(name):
    """The weights, and the optimizer's state from all ranks."""
    mine = {index: optim.optim.state[each] for index, each in enumerate(net.parameters()) if each in optim.optim.state}
    shares = [None] * dist.get_world_size()
    dist.all_gather_object(shares, mine)
    moments = sorted(((index, own) for share in shares for index, own in share.items()), key=lambda pair: pair[0])
    tensors = [*net.state_dict().values(), *(each for _, own in moments for each in own.values())]
    digest = hashlib.sha256(b"".join(each.numpy().tobytes() for each in tensors)).hexdigest()
    point(name, step=state.step, digest=digest)


state = phalanx.State(app=App(), optims=[optim])
report("restored")
for step in range(state.step, int(sys.argv[1])):
    if step == 2:
        optim.add_param_group({"params": net[0].parameters(), "lr": 0.1})
    optim.param_groups[0]["lr"] *= 0.9
    ddp(torch.randn(4, 8)).pow(2).mean().backward()
    optim.step()
    ddp.zero_grad()
    point("step", step=step + 1)
    state.commit(snapshot=True)
report("finished")
dist.destroy_process_group()
