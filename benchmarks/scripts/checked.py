"""Times all that Phalanx does in a step with no snapshot: `commit()`, and its hooks on the optimizer's step."""

import sys
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from mlp_model import loss_of, network
from probe import point
from torch.optim import optimizer

import phalanx_train as phalanx

ours: list[float] = []
whole: list[float] = []


def timed(work: Callable[..., Any]) -> Callable[..., None]:
    def run(*arguments: Any) -> None:
        began = time.perf_counter()
        work(*arguments)
        ours[-1] += time.perf_counter() - began

    return run


dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(network())
optim = torch.optim.AdamW(model.parameters())
sched = torch.optim.lr_scheduler.ExponentialLR(optim, 0.999)
state = phalanx.State(model=model, optim=optim, sched=sched)
hooks = optimizer._global_optimizer_post_hooks
hooks.update({key: timed(hook) for key, hook in hooks.items()})
commit = timed(state.commit)
for _ in state.epochs(1):
    for _ in state.batches(range(int(sys.argv[1]))):
        ours.append(0.0)
        began = time.perf_counter()
        optim.zero_grad()
        loss_of(model).backward()
        optim.step()
        sched.step()
        commit()
        whole.append(time.perf_counter() - began)
point("finished", ours=ours, whole=whole)
