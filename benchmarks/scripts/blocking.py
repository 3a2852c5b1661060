"""Times `commit()` and plain copies of the same 256 MiB, in turns."""

import time
from collections.abc import Callable

import torch
from probe import point

import phalanx_train as phalanx

TENSORS, BYTES = 500, 256 << 20
tensors = [torch.nn.Parameter(torch.randn(BYTES // 4 // TENSORS)) for _ in range(TENSORS)]
whole = torch.cat(tensors).detach()
target = torch.zeros_like(whole)
pairs = [(into, tensor.detach()) for into, tensor in zip(target.chunk(TENSORS), tensors, strict=True)]
state = phalanx.State(model=torch.nn.ParameterList(tensors))


def timed(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


while True:
    point("idle", step=state.step)
    one = timed(lambda: target.copy_(whole))
    each = timed(lambda: [into.copy_(tensor) for into, tensor in pairs])
    point("timed", one=one, each=each, commit=timed(state.commit))
