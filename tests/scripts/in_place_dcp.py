"""DDP in a recoverable function, saved at every second step by `dcp.save` and by `dcp.async_save` in turn."""

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from in_place_digest import DEVICE, digest
from probe import point
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict
from torchdata.stateful_dataloader import StatefulDataLoader

import phalanx_train as phalanx
from phalanx_train import dcp as ram

point("set-up")
torch.manual_seed(0)
net = nn.Sequential(nn.Linear(8, 33), nn.BatchNorm1d(33), nn.Dropout(0.2), nn.Linear(33, 33), nn.Linear(33, 8))
optim = torch.optim.AdamW(net.parameters(), 0.01)
data, own = torch.randn(24, 8), {"losses": 0.0}


@phalanx.recoverable
def train():
    dist.init_process_group("nccl" if DEVICE == "cuda" else "gloo")
    saving, future = dist.new_group(backend="gloo"), None
    torch.manual_seed(dist.get_rank())
    model, loader = nn.parallel.DistributedDataParallel(net.to(DEVICE)), StatefulDataLoader(data, 4, shuffle=True)

    def state():
        return {"net": net, "optim": get_optimizer_state_dict(net, optim), "loader": loader, "own": own}

    if step := ram.latest_step() or 0:
        dcp.load(loaded := state(), storage_reader=ram.Reader())
        set_optimizer_state_dict(net, optim, loaded["optim"])
    point("restored", step=step)
    while step < 12:
        for x in loader:
            x = x.to(DEVICE)
            loss = (model(x) - x).square().mean()
            optim.zero_grad()
            loss.backward()
            optim.step()
            own["losses"] += loss.item()
            point("step", step=(step := step + 1))
            if step % 2 == 0 and future:
                future.result()
            if step % 4 == 0:
                dcp.save(state(), storage_writer=ram.Writer(step))
            elif step % 2 == 0:
                future = dcp.async_save(state(), storage_writer=ram.Writer(step), process_group=saving)
    return digest(net, optim, own)


point("finished", digest=train())
dist.barrier()
