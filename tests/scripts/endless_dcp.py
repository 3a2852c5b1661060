"""FSDP2, saved by `dcp.save` and `dcp.async_save` in turn, until the test says "end"."""

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from endless_pace import digest, goes_on, training
from probe import point
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

from phalanx_train import dcp as ram

torch.manual_seed(0)
net = nn.Sequential(nn.Linear(8, 31), nn.Dropout(0.2), nn.Linear(31, 8))


@training
def train():
    dist.init_process_group("gloo")
    saving, future = dist.new_group(), None
    torch.manual_seed(dist.get_rank())
    optim = torch.optim.AdamW(fully_shard(net).parameters(), 0.01)

    def state():
        return dict(zip(("model", "optim"), get_state_dict(net, optim), strict=True))

    if step := ram.latest_step() or 0:
        dcp.load(loaded := state(), storage_reader=ram.Reader())
        set_state_dict(net, optim, model_state_dict=loaded["model"], optim_state_dict=loaded["optim"])
    point("restored", step=step)
    while goes_on(step, digest(net, optim)):
        batch = torch.randn(4, 8)
        (net(batch) - batch).square().mean().backward()
        optim.step()
        optim.zero_grad()
        if future:
            future.result()
        if (step := step + 1) % 2:
            dcp.save(state(), storage_writer=ram.Writer(step))
        else:
            future = dcp.async_save(state(), storage_writer=ram.Writer(step), process_group=saving)
    if future:
        future.result()
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    train()
