"""Trains a model in each way of sharding, side by side, and reports each one's whole state. Run with --tp 2."""

import faulthandler
import hashlib
import sys

import torch
import torch.distributed as dist
from probe import point
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import phalanx_train as phalanx

faulthandler.enable()  # an abort in native code would otherwise not say where the worker was
mesh = phalanx.device_mesh()
device, rank = mesh.device_type, dist.get_rank()
everyone = dist.device_mesh.DeviceMesh.from_group(dist.group.WORLD, device)
torch.manual_seed(0)


class Net(nn.Sequential):
    """Its sizes divide by no world size, one is less than any, and two of its weights are tied."""

    def __init__(self):
        super().__init__(nn.Linear(7, 26), nn.Tanh(), nn.Linear(26, 7), nn.Linear(7, 7), nn.Linear(7, 7))
        self.append(nn.Dropout(0.1)).append(nn.Linear(7, 1)).to(device)
        self[4].weight = self[3].weight


def split(net):
    return parallelize_module(net, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})


models = {
    "fsdp": fully_shard(Net(), mesh=everyone, mp_policy=MixedPrecisionPolicy(torch.bfloat16, output_dtype=torch.float)),
    "hsdp": fully_shard(Net(), mesh=mesh["dp", "tp"]),
    "fsdp_tp": fully_shard(split(Net()), mesh=mesh["dp"]),
    "ddp": nn.parallel.DistributedDataParallel(Net().bfloat16()),
}
optimizers = {f"{name}_optim": torch.optim.AdamW(model.parameters(), foreach=False) for name, model in models.items()}
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizers["fsdp_optim"], 20)
scaler = torch.amp.GradScaler(device, growth_interval=2)
torch.manual_seed(mesh["dp"].get_local_rank())  # the ranks of a TP group must drop out alike
state = phalanx.State(**models, **optimizers, schedule=schedule, scaler=scaler)


def digest(name):
    moments = [
        each for moments in optimizers[f"{name}_optim"].state_dict()["state"].values() for each in moments.values()
    ]
    wholes = [whole(each) for each in (*models[name].state_dict().values(), *moments)]
    return hashlib.sha256(b"".join(each.float().cpu().numpy().tobytes() for each in wholes)).hexdigest()


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def report(name):
    point(name, step=state.step, digest={each: digest(each) for each in models} | {"scale": scaler.get_scale()})


report("restored")
for step in range(state.step, int(sys.argv[1])):
    for name, model in models.items():
        shared = torch.Generator().manual_seed(100 * step + mesh["dp"].get_local_rank())  # by a TP group
        inputs = torch.randn(4, 7, generator=shared).to(device, torch.bfloat16 if name == "ddp" else torch.float)
        loss, optimizer = model(inputs).square().mean(), optimizers[f"{name}_optim"]
        if name == "hsdp":
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        else:
            loss.backward()
            optimizer.step()
        optimizer.zero_grad()
    schedule.step()
    point("step", step=step + 1)
    state.commit()
report("finished")
weights = {name: {key: whole(each) for key, each in model.state_dict().items()} for name, model in models.items()}
if rank == 0:
    torch.save(weights, "weights.pt")
dist.destroy_process_group()
