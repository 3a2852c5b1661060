"""DDP with Adam, on two ranks with shards of MIB each. Says by how much State raises the peak of private memory."""

import re
import sys
import threading
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from probe import point
from torch import nn

import phalanx_train as phalanx


def peak_during(work: Callable[[], object]) -> int:
    samples, done = [], threading.Event()

    def sample() -> None:
        while not done.wait(0.002):
            samples.append(int(re.findall(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[0]) << 10)

    sampler = threading.Thread(target=sample)
    sampler.start()
    work()
    done.set()
    sampler.join()
    return max(samples, default=0)


def train() -> None:
    model(torch.ones(512)).sum().backward()
    optim.step()
    optim.zero_grad()


point("starting")
dist.init_process_group("gloo")
layers = (nn.Linear(512, 512, bias=False) for _ in range(int(sys.argv[1]) * 2 // 3))  # of a MiB each
model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers))
optim = torch.optim.AdamW(model.parameters(), fused=True)
states: list[phalanx.State] = []
restoring = peak_during(lambda: states.append(phalanx.State(model=model, optim=optim)))
training = peak_during(train)
point("saved", growth=max(restoring, peak_during(states[0].commit)) - training)
