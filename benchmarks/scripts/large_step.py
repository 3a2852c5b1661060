"""AdamW on a state of a given size, with matrix products to fill each step.

`large_step.py DEVICE MIB STEPS SECONDS PRODUCTS [FROM]`. With 0 products, it finds how many take SECONDS.
From step FROM on, it times `commit()` and `async_save` in turns, each until the training stream is free again.
"""

import sys
import time
import warnings

import torch
import torch.distributed.checkpoint as dcp
from probe import point

import phalanx_train as phalanx

TENSORS = 64
warnings.simplefilter("ignore")
device, mib, steps, seconds, products = sys.argv[1], *map(int, sys.argv[2:4]), float(sys.argv[4]), int(sys.argv[5])
on_gpu = device == "cuda"
size = (mib << 20) // (3 * 4 * TENSORS)  # a weight and two moments, of four bytes each
model = torch.nn.ParameterList(torch.randn(size, device=device) for _ in range(TENSORS))
optim = torch.optim.AdamW(model.parameters(), fused=True)
factor = torch.randn(4096, 4096, device=device).bfloat16() if on_gpu else torch.randn(128, 128)
# It is kept, so that its pinned memory is reused.
writer = dcp.FileSystemWriter("dcp", sync_files=False, cache_staged_state_dict=on_gpu)


def timed(work, *arguments):
    began = time.perf_counter()
    result = work(*arguments)
    if on_gpu:
        torch.cuda.current_stream().synchronize()
    return time.perf_counter() - began, result


def train(count):
    optim.zero_grad()
    for _ in range(count):
        torch.mm(factor, factor)
    sum(each.square().mean() for each in model).backward()
    optim.step()


def save():
    return dcp.async_save({"model": model.state_dict(), "optim": optim.state_dict()}, storage_writer=writer)


timed(train, 100)
if not products:
    products = 100
    for _ in range(4):
        products = max(round(products * seconds / timed(train, products)[0]), 1)

state = phalanx.State(model=model, optim=optim)
while state.step < steps:
    point("top", step=state.step, products=products)
    timed(train, products)
    if sys.argv[6:] and state.step >= int(sys.argv[6]):
        theirs, saving = timed(save)
        saving.result()
        point("timed", theirs=theirs, ours=timed(state.commit)[0])
    else:
        state.commit()
