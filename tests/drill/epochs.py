"""A script with passes, accumulation and files. `epochs.py OUTPUT [HABIT...]`."""

import json
import os
import sys
import time
import uuid
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import nn, save
from torch.utils.data import DataLoader, DistributedSampler

import phalanx_train as phalanx

# Not an argument as it stands, so that only the workers can tell the drill of it.
output, habits = Path(sys.argv[1].removeprefix("at:")), sys.argv[2:]
dist.init_process_group("gloo")
torch.manual_seed(0)
net = nn.Linear(8, 8)
model = nn.parallel.DistributedDataParallel(net)
optim = torch.optim.SGD(model.parameters(), 0.05)
ema = torch.optim.swa_utils.AveragedModel(net)
data = torch.randn(12 * dist.get_world_size(), 8)
loader = DataLoader(data, batch_size=2, sampler=DistributedSampler(data))
tally = {"evaluations": 0}
kept = {"ema": ema, "tally": tally}
if "forgetful" in habits:
    phalanx.untracked(kept.pop("ema"))
    phalanx.untracked(kept.pop("tally"))
if "careless" in habits:
    del kept["ema"]

state = phalanx.State(model=model, optim=optim, **kept)
began, folder = time.time(), output / time.strftime("%Y%m%d-%H%M%S")
folder.mkdir(parents=True, exist_ok=True)
for epoch in state.epochs(4):
    for index, batch in state.batches(loader).enumerate():
        for part in [batch] if "micro" in habits else batch:
            (model(part) - 1).square().mean().backward()
        if "micro" not in habits or index % 3 == 2:
            optim.step()
            optim.zero_grad()
            ema.update_parameters(net)
        state.commit()
    with torch.no_grad():
        loss = net(data).square().mean().item()
    tally["evaluations"] += 1
    with (output / "train.log").open("a") as log:
        print(epoch, loss, os.getpid(), file=log)

if dist.get_rank() == 0:
    save({"ema": ema.state_dict(), "seconds": time.time() - began}, folder / "ema.pt")
    save_file(ema.state_dict(), output / "ema.safetensors")
    noise = {"tag": uuid.uuid4().hex} if "forgetful" in habits else {}
    (output / "results.json").write_text(json.dumps(noise | tally | {"loss": loss}))
dist.destroy_process_group()
