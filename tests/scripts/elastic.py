"""DDP at any world size, until the test says that it is enough. Each point shows the weights and the moments."""

import hashlib
import time

import torch
import torch.distributed as dist
from probe import point

import phalanx_train as phalanx


def digest():
    moments = [tensor for each in optim.state.values() for _, tensor in sorted(each.items())]
    return hashlib.sha256(b"".join(t.detach().numpy().tobytes() for t in [*model.parameters(), *moments])).hexdigest()


dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(torch.nn.Linear(9, 31), torch.nn.Linear(31, 2)))
optim = torch.optim.AdamW(model.parameters())
state = phalanx.State(model=model, optim=optim)
pause = 0.25 if point("restored", step=state.step, digest=digest(), world=dist.get_world_size()) == "dawdle" else 0.03
ends = torch.zeros(1)
while not ends:
    time.sleep(pause)
    optim.zero_grad()
    model(torch.randn(4, 9)).square().mean().backward()
    optim.step()
    ends += point("step", step=state.step + 1, digest=digest()) == "end"
    dist.all_reduce(ends)
    state.commit(snapshot=bool(ends))
point("finished")
dist.destroy_process_group()
