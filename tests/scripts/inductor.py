"""DDP over a model that inductor compiles. The argument, if any, is the script's own folder for the caches."""

import hashlib
import os
import sys

import torch
import torch.distributed as dist
from probe import point
from torch import nn

import phalanx_train as phalanx

if sys.argv[1:]:
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = sys.argv[1]

dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
net = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 4))
model = nn.parallel.DistributedDataParallel(torch.compile(net))
optim = torch.optim.AdamW(model.parameters())
state = phalanx.State(model=model, optim=optim)
while state.step < 8:
    optim.zero_grad()
    model(torch.randn(8, 16)).square().mean().backward()
    optim.step()
    point("step", step=state.step + 1)
    state.commit()

counts = sys.modules["torch._dynamo.utils"].counters["inductor"]
digest = hashlib.sha256(b"".join(tensor.numpy().tobytes() for tensor in net.state_dict().values())).hexdigest()
point("finished", digest=digest, hits=counts["fxgraph_cache_hit"], misses=counts["fxgraph_cache_miss"])
dist.destroy_process_group()
