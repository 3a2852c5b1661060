"""DDP with dropout and a shuffled stateful loader, saved by `async_save` at every third step. DDP follows the load."""

import hashlib
import sys

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from probe import point
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict
from torch.nn.parallel import DistributedDataParallel
from torchdata.stateful_dataloader import StatefulDataLoader

from phalanx_train import dcp as ram

steps = int(sys.argv[1])
dist.init_process_group("gloo")
saving = dist.new_group()
torch.manual_seed(0)
net = nn.Sequential(
    nn.Linear(8, 33), nn.BatchNorm1d(33), nn.Dropout(0.2), nn.Tanh(), nn.Linear(33, 33), nn.Linear(33, 8)
)
optim = torch.optim.AdamW(net.parameters(), 0.01)
torch.manual_seed(dist.get_rank())
loader = StatefulDataLoader(torch.randn(24, 8), 4, shuffle=True)
own = {"losses": 0.0}  # differs between the ranks, under one name

step = ram.latest_step() or 0
if step:
    state = {"net": net, "optim": get_optimizer_state_dict(net, optim), "loader": loader, "own": own}
    dcp.load(state, storage_reader=ram.Reader())
    set_optimizer_state_dict(net, optim, state["optim"])
point("restored", step=step)
model, future = DistributedDataParallel(net), None

while step < steps:
    for x in loader:
        point("step", step=(step := step + 1))
        loss = (model(x) - x).square().mean()
        optim.zero_grad()
        loss.backward()
        optim.step()
        own["losses"] += loss.item()
        if step % 3 == 0:
            if future:
                future.result()
            state = {"net": net, "optim": get_optimizer_state_dict(net, optim), "loader": loader, "own": own}
            future = dcp.async_save(state, storage_writer=ram.Writer(step), process_group=saving)
        if step == steps:
            break

if future:
    future.result()
tensors = [*net.state_dict().values(), torch.tensor(own["losses"], dtype=torch.float64), torch.get_rng_state()]
point("finished", digest=hashlib.sha256(b"".join(each.numpy().tobytes() for each in tensors)).hexdigest())
dist.barrier()
dist.destroy_process_group()
