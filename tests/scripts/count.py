"""The least script with a State. Each rank's result shows whether any step was lost or taken twice."""

import datetime
import os
import sys

import torch
import torch.distributed as dist
from probe import point

import phalanx_train as phalanx


class Copies(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.Tensor.copy_ and args[1] is second:
            point("mid-snapshot", step=state.step)
        return function(*args, **kwargs or {})


steps = int(sys.argv[1])
hurried = point("start", master_port=os.environ["MASTER_PORT"]) == "hurry"
try:
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=3 if hurried else 120))
finally:
    point("formed", succeeded=dist.is_initialized())
first, second = torch.zeros(50_000), torch.zeros(50_000, 2)[:, 0]  # only a strided tensor is saved with `copy_`
state = phalanx.State(first=first, second=second)
point("restored", step=state.step)
for step in range(state.step + 1, steps + 1):
    dist.barrier()
    first += step
    second += dist.get_rank()
    point("step", step=step)
    with Copies():
        state.commit()
assert (first == sum(range(steps + 1))).all() and (second == steps * dist.get_rank()).all()
point("finished")
dist.destroy_process_group()
