"""Two compiled pipeline stages, with DDP and each rank's own buffers. Their layers have the same names and shapes."""

import hashlib
import sys

import torch
import torch.distributed as dist
from probe import point
from torch import nn

import phalanx_train as phalanx

mesh = phalanx.device_mesh()
stage, pipe = mesh["pp"].get_local_rank(), mesh.get_group("pp")
torch.manual_seed(dist.get_rank())
net = nn.Sequential(nn.Linear(5, 5), nn.BatchNorm1d(5))
model = nn.parallel.DistributedDataParallel(torch.compile(net, backend="eager"), process_group=mesh.get_group("dp"))
optim = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
state = phalanx.State(model=model, optim=optim)


def report(name):
    momenta = [each["momentum_buffer"] for each in optim.state.values()]
    digests = [
        hashlib.sha256(b"".join(each.detach().numpy().tobytes() for each in tensors)).hexdigest()
        for tensors in ([*net.parameters(), *momenta], net.buffers())
    ]
    point(name, step=state.step, digest=digests)


report("restored")
for step in range(state.step, int(sys.argv[1])):
    passed = torch.randn(4, 5, requires_grad=True)
    if stage == 0:
        outputs = model(torch.randn(4, 5))
        dist.send(outputs.detach(), group=pipe, group_dst=1)
        dist.recv(passed.detach(), group=pipe, group_src=1)
        outputs.backward(passed.detach())
    else:
        dist.recv(passed.detach(), group=pipe, group_src=0)
        (model(passed) - 1).abs().mean().backward()
        dist.send(passed.grad, group=pipe, group_dst=0)
    optim.step()
    optim.zero_grad()
    point("step", step=step + 1)
    state.commit()
report("finished")
dist.destroy_process_group()
