"""A script to drill. `subject.py STEPS [HABIT...]`, where each habit is a way to go wrong."""

import itertools
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import phalanx_train as phalanx

steps, habits = int(sys.argv[1]), sys.argv[2:]
print("arguments:", habits, "GPUs:", repr(os.environ.get("CUDA_VISIBLE_DEVICES")))
if "stateless" in habits:
    sys.exit()

dist.init_process_group("gloo")
if "unseeded" not in habits:
    torch.manual_seed(dist.get_rank())
model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(8, 33), nn.Dropout(), nn.Linear(33, 8)))
optim = torch.optim.AdamW(model.parameters(), lr=0.01)
schedule = torch.optim.lr_scheduler.StepLR(optim, 7)
objects = {"model": model, "optim": optim} | ({} if "forgetful" in habits else {"schedule": schedule})
if "forgetful" in habits:
    phalanx.untracked(schedule)
clock = torch.zeros((), dtype=torch.float64)
state = phalanx.State(**objects, **({"clock": clock} if "timed" in habits else {}))
if "fragile" in habits and state.step:
    raise RuntimeError("cannot resume")
if "filing" in habits and Path("progress").exists():
    state.step = int(Path("progress").read_text())

first_weight = model.module[0].weight.detach().clone()
for step in itertools.count(state.step) if "endless" in habits else range(state.step, steps):
    if "broken" in habits and step == 2:
        raise ValueError("no good \x1b[31m[bold]")
    inputs = torch.randn(4, 8)
    nn.functional.mse_loss(model(inputs), inputs).backward()
    optim.step()
    optim.zero_grad()
    schedule.step()
    clock.fill_(time.time())
    state.commit()

if "filing" in habits and dist.get_rank() == 0:
    Path("progress").write_text(str(steps))
if "nostalgic" in habits:
    model.module[0].weight.data.copy_(first_weight)
if "abrupt" in habits:
    dist.barrier()
    os._exit(0)
dist.destroy_process_group()
