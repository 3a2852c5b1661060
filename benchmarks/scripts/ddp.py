"""DDP on the model of `workload.py`.

`ddp.py state` uses a State; `disk` saves a file every 20 steps and loads it; `bare` saves nothing. A second argument
is the process group's timeout. With TEST_DEVICE=cuda, the ranks share one GPU.
"""

from probe import point

point("start")  # before the imports, which are most of a cold start

# ruff: noqa: E402
import itertools
import os
import sys
from datetime import timedelta

import torch
import torch.distributed as dist
from one_gpu import join_group
from workload import load_file, loss_of, network, save_file

mode, timeout = sys.argv[1], timedelta(seconds=float(sys.argv[2])) if sys.argv[2:] else None
device = os.environ.get("TEST_DEVICE", "cpu")
net = network().to(device)
optim = torch.optim.AdamW(net.parameters())
point("built")

join_group(device, timeout=timeout)
torch.manual_seed(dist.get_rank())
model = torch.nn.parallel.DistributedDataParallel(net)
point("grouped")

state, start = None, 0
if mode == "state":
    import phalanx_train as phalanx

    state = phalanx.State(model=model, optim=optim)
    start = state.step
else:
    start = load_file(model, optim)
point("restored")

for step in itertools.count(start + 1):
    optim.zero_grad()
    loss_of(model, device).backward()
    optim.step()
    if device == "cuda":
        torch.cuda.current_stream().synchronize()
    point("step", step=step, first=step == start + 1, fresh=start == 0, world=dist.get_world_size())
    if state:
        state.commit()
    elif mode == "disk":
        save_file(model, optim, step)
