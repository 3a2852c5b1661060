"""Trains two models under HSDP. The replicas of `drifting` come to differ. `hsdp.py STEPS REPLICAS [PATIENCE]`."""

import hashlib
import sys

import torch
import torch.distributed as dist
from probe import point
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import phalanx_train as phalanx
from phalanx_train.shards.gather import Shard
from phalanx_train.worker.snapshot import snapshotter

DRIFTS_AT = 4
steps, replicas = map(int, sys.argv[1:3])
if len(sys.argv) > 3:
    snapshotter._TIMEOUT, write = float(sys.argv[3]), snapshotter.Snapshotter.write

    def write_and_tell(self, captured, **options):
        written = write(self, captured, **options)
        point("written", step=captured.step)
        return written

    snapshotter.Snapshotter.write = write_and_tell
opened, open_shard = [], Shard.__init__
Shard.__init__ = lambda shard, fd: opened.append(open_shard(shard, fd))

dist.init_process_group("gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()
mesh = init_device_mesh("cpu", (replicas, ranks // replicas), mesh_dim_names=("replicate", "shard"))
torch.manual_seed(0)
# One weight is large enough to be broadcast by itself, and the last layer has fewer rows than there are ranks.
model = nn.Sequential(nn.Linear(7, 769), nn.Tanh(), nn.Linear(769, 1023), nn.Dropout(0.1), nn.Linear(1023, 1))
model, drifting = fully_shard(model, mesh=mesh), fully_shard(nn.Linear(7, 6, bias=False), mesh=mesh)
optim = torch.optim.AdamW([*model.parameters(), *drifting.parameters()], foreach=False)
torch.manual_seed(rank)
state = phalanx.State(optim=optim, weights=model, drifting=drifting)


def digest(tensors):
    return hashlib.sha256(b"".join(each.detach().numpy().tobytes() for each in tensors)).hexdigest()


def report(name):
    moments = [each for kept in optim.state.values() for key, each in sorted(kept.items()) if key != "step"]
    common = [*model.parameters(), *moments]
    own = digest(each.to_local() for each in (*common, drifting.weight))
    point(name, step=state.step, digest=own, whole=digest(each.full_tensor() for each in common), opened=len(opened))


report("restored")
for step in range(state.step + 1, steps + 1):
    inputs = torch.randn(4, 7)
    (model(inputs).square().mean() + drifting(inputs).square().mean()).backward()
    optim.step()
    optim.zero_grad()
    if step == DRIFTS_AT and rank == ranks - 1:
        with torch.no_grad():
            drifting.weight.to_local().add_(1)
    point("step", step=step)
    state.commit()
report("finished")
weights = {key: each.full_tensor() for key, each in model.state_dict().items()}
if rank == 0:
    torch.save(weights, "weights.pt")
dist.barrier()
dist.destroy_process_group()
