"""`ddp.py` for torchft. Each process is a replica group, so that a death takes no other rank with it.

It reduces the gradients itself, as one tensor. In torchft 0.2.0 the DDP wrapper's hook fails an assertion after an
all-reduce that a death has broken, which kills the survivors.
"""

from probe import point

point("start")

# ruff: noqa: E402
import os
import sys
from datetime import timedelta

import torch
import torch.distributed as dist
import torchft
from workload import loss_of, network

timeout = timedelta(seconds=float(sys.argv[1]))
torch.manual_seed(0)
net = network()
adam = torch.optim.AdamW(net.parameters())
point("built")


def load(saved):
    net.load_state_dict(saved["model"])
    adam.load_state_dict(saved["optim"])
    point("restored")


store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
manager = torchft.Manager(
    torchft.ProcessGroupGloo(timeout),
    load,
    lambda: {"model": net.state_dict(), "optim": adam.state_dict()},
    min_replica_size=2,
    timeout=timeout,
    rank=0,
    world_size=1,
    store_addr="127.0.0.1",
    store_port=store.port,
    hostname="127.0.0.1",
    replica_id=f"replica_{os.getpid()}",
)
sizes = [parameter.numel() for parameter in net.parameters()]
gradients = torch.zeros(sum(sizes))
for parameter, part in zip(net.parameters(), gradients.split(sizes), strict=True):
    parameter.grad = part.view_as(parameter)
optim = torchft.Optimizer(manager, adam)
torch.manual_seed(os.getpid())
point("grouped")

while True:
    optim.zero_grad(set_to_none=False)
    before = manager.current_step()
    loss_of(net).backward()
    manager.allreduce(gradients).wait()
    optim.step()
    if manager.current_step() > before and not manager.errored():
        point("step", step=manager.current_step(), world=manager.num_participants())
