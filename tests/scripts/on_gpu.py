"""Trains with dropout on ranks that share one GPU. `on_gpu.py cuda|cpu ddp|fsdp|by_hand STEPS [HABIT...]`."""

import hashlib
import logging
import os
import sys
from datetime import timedelta

import torch
import torch.distributed as dist
from gpus import gpu_for
from one_gpu import join_group
from probe import point
from torch import nn

import phalanx_train as phalanx
from phalanx_train.worker.snapshot import snapshotter
from phalanx_train.worker.snapshot.copier import CudaCopier

device, kind, steps, habits = sys.argv[1], sys.argv[2], int(sys.argv[3]), sys.argv[4:]
if "plain" in habits:
    del os.environ["PHALANX_AGENT"]  # State then only counts, as under torchrun
if "stuck" in habits:
    logging.basicConfig(level=logging.INFO)
os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
torch.use_deterministic_algorithms(True)
join_group(device)
rank, gpu = dist.get_rank(), gpu_for(device)
if device == "cpu" or habits:  # or else all is as a user has it
    snapshotter.copier_for = lambda _, optimizers: CudaCopier(gpu, optimizers)

torch.manual_seed(0)
net = nn.Sequential(nn.Linear(16, 300), nn.Dropout(0.2), nn.Tanh(), nn.Linear(300, 301), nn.Linear(301, 16)).to(device)
if kind == "fsdp":
    from torch.distributed.fsdp import fully_shard

    mesh = dist.device_mesh.DeviceMesh.from_group(dist.group.WORLD, device)
    model = fully_shard(net, mesh=mesh)
elif kind == "ddp":
    model = nn.parallel.DistributedDataParallel(net)
else:
    model, brief = net, dist.new_group(timeout=timedelta(seconds=10))
optim = torch.optim.AdamW(model.parameters(), 0.01)
torch.manual_seed(1 + rank)
SUMMED_AFTER = (4, 8, 10) if "sums" in habits else ()
STUCK_AT = 4 if "stuck" in habits and os.environ["PHALANX_EPOCH"] == "1" else None


def sum_gradients(step):
    """At `STUCK_AT`, rank 0 stays away. NCCL's watchdog aborts the others' sum, which on a CPU is only acted out."""
    flat = torch.cat([each.grad.view(-1) for each in net.parameters()])
    if step != STUCK_AT or (rank and device == "cuda"):
        dist.all_reduce(flat, group=brief)
    elif rank:
        gpu.aborted = True
    for each, part in zip(net.parameters(), flat.split([each.numel() for each in net.parameters()]), strict=True):
        each.grad.copy_(part.view_as(each))


if SUMMED_AFTER:  # the first sum of this size loads a kernel, which waits for all streams
    dist.all_reduce(torch.zeros_like(net[0].bias))
state = phalanx.State(model=model, optim=optim)
point("restored", step=state.step, error_handling=os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"])
for step in range(state.step + 1, steps + 1):
    point("top", step=step)
    if step - 1 in SUMMED_AFTER:
        dist.all_reduce(net[0].bias.data)  # no hook runs, and autograd counts no write
        gpu.release()
    inputs = torch.randn(8, 16, device=device)
    optim.zero_grad()
    (model(inputs) - inputs).square().mean().backward()
    if kind == "by_hand":
        sum_gradients(step)
    optim.step()
    if step in SUMMED_AFTER:
        gpu.hold()
    if step == steps and "overwrites" in habits:
        gpu.hold(1)
    point("step", step=step)
    state.commit()

tensors = [*net.parameters(), *(each for moments in optim.state.values() for each in moments.values())]
kept = [(each.to_local() if hasattr(each, "to_local") else each).detach().clone() for each in tensors]
if "overwrites" in habits:
    for each in net.parameters():
        each.data.zero_()
digest = hashlib.sha256(b"".join(each.cpu().numpy().tobytes() for each in kept)).hexdigest()
point("finished", digest=digest, side_copies=gpu.side.runs)
dist.destroy_process_group()
