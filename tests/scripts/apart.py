"""Weights that differ between pairs of ranks, and buffers under a wrapper that renames them."""

import sys

import torch
import torch.distributed as dist
from probe import point
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import fully_shard

import phalanx_train as phalanx

mesh = phalanx.device_mesh()
torch.manual_seed(mesh["dp"].get_local_rank())
if sys.argv[1] == "pairs":
    pair = dist.device_mesh.DeviceMesh.from_group(dist.new_subgroups(2)[0], "cpu")
    torch.manual_seed(dist.get_rank() // 2)
    modules = {
        "sharded": fully_shard(nn.Linear(4, 4), mesh=pair),
        "replicated": nn.parallel.DistributedDataParallel(nn.Linear(4, 4), process_group=pair.get_group()),
    }
else:
    modules = {"norm": nn.Sequential(checkpoint_wrapper(nn.BatchNorm1d(4)))}
    modules["norm"](torch.randn(3, 4))
state = phalanx.State(**modules)
point("finished", digest=torch.rand(1).item())
state.commit(snapshot=True)
dist.destroy_process_group()
