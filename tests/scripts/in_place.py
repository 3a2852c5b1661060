"""A script with a recoverable function. `in_place.py STEPS KIND [HABIT...]`: how it is parallel, and what else it does.

The function depends on the set-up's objects being as the first call found them: it copies the untrained weights, draws
its data, hooks the model and changes globals.
"""

import copy
import hashlib
import logging
import os
import random
import signal
import subprocess
import sys
import tempfile
import threading
import time

import broken_gpu
import numpy as np
import psutil
import torch
import torch.distributed as dist
from probe import point
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import phalanx_train as phalanx

steps, kind, *habits = sys.argv[1:]
device = os.environ.get("TEST_DEVICE", "cpu")
point("set-up")
if "reads-rank" in habits:
    my_rank = os.environ["RANK"]
if "reads-size" in habits:
    size = os.environ["WORLD_SIZE"]
if "group" in habits:
    dist.init_process_group("gloo")
if "iterator" in habits:
    numbers = iter(range(99))
if "no-fork" in habits:
    threading.Thread(target=time.sleep, args=(9999,), daemon=True).start()
if "scratch" in habits:
    scratch = tempfile.TemporaryDirectory()
if "large" in habits:
    table = torch.zeros(5 << 20)
random.seed(0)
np.random.seed(0)
torch.manual_seed(0)
net = nn.Sequential(
    nn.Linear(16, 40), nn.LayerNorm(40), nn.Tanh(), nn.Dropout(0.2), nn.Linear(40, 32), nn.Linear(32, 4)
)
if kind == "pipeline":  # whose first step runs the model once more, to find its shapes
    net[1] = nn.BatchNorm1d(40)
forward = torch.compile(net, backend="aot_eager") if kind == "compiled" else net
dataset = TensorDataset(torch.randn(96, 16), torch.randn(96, 4))
scale, factors = 1.0, []
point("has set up", policy=os.sched_getscheduler(0))


def parallel():
    """The model, and a function that runs a batch forwards and backwards."""
    if kind in ("ddp", "compiled"):
        model = nn.parallel.DistributedDataParallel(forward.to(device))
        return model, lambda inputs, loss_of: loss_of(model(inputs)).backward()
    mesh = phalanx.device_mesh()
    if kind == "pipeline":
        from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

        index = mesh["pp"].get_local_rank()
        del net[slice(4, None) if index == 0 else slice(4)]
        stage = PipelineStage(net.to(device), index, 2, torch.device(device), group=mesh.get_group("pp"))
        losses = []
        schedule = ScheduleGPipe(stage, 2, lambda outputs, _: losses[0](outputs))

        def run(inputs, loss_of):
            losses[:] = [lambda outputs: loss_of(outputs.repeat(2, 1))]
            schedule.step(inputs) if index == 0 else schedule.step(target=inputs)

        return net, run
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    if kind == "tp":
        parallelize_module(net.to(device), mesh["tp"], {"4": ColwiseParallel(), "5": RowwiseParallel()})
    fully_shard(net[0], mesh=mesh["dp"])
    fully_shard(net, mesh=mesh["dp"])
    return net, lambda inputs, loss_of: loss_of(net(inputs)).backward()


@phalanx.recoverable
def train(steps):
    global scale
    me = psutil.Process()
    point("entered", fds=me.num_fds(), threads=me.num_threads(), memory=me.memory_info().rss)
    if device == "cuda":
        from one_gpu import join_group

        join_group(device)
    elif not dist.is_initialized():
        dist.init_process_group("gloo")
    logging.getLogger("training").addHandler(logging.NullHandler())
    scale *= 0.5 * len(logging.getLogger("training").handlers)
    factors.append(random.random() + np.random.rand() + torch.rand(()).item())
    teacher = copy.deepcopy(net).eval().to(device)
    if kind != "compiled":
        net[2].register_forward_hook(lambda _, __, outputs: outputs * 0.9)
    if "large" in habits:
        table.add_(1)
        scale *= table[0].item()
    if "scratch" in habits:
        scale *= os.path.isdir(scratch.name)
    if "iterator" in habits:
        scale += next(numbers)
    if "thread" in habits:
        threading.Thread(target=time.sleep, args=(9999,), name="uploader", daemon=True).start()
    if "process" in habits:
        subprocess.Popen(["sleep", "9999"])
    if "keeps-group" in habits:
        torch.kept = dist.group.WORLD
    if "old-nccl" in habits and point("grouped") == "block":
        broken_gpu.block_on_old_nccl()
    model, run = parallel()
    if "nccl-error" in habits and point("grouped") == "fail":
        broken_gpu.fail_a_group()
    optim = torch.optim.AdamW(model.parameters(), lr=0.01, foreach=False)
    schedule = torch.optim.lr_scheduler.MultiStepLR(optim, [4, 11], 0.5)
    place = {"num_replicas": 2, "rank": dist.get_rank() // 2} if kind == "tp" else {}
    workers = {"num_workers": 1, "persistent_workers": True} if "workers" in habits else {}
    loader = DataLoader(dataset, 4, sampler=DistributedSampler(dataset, **place), **workers)
    state = phalanx.State(model=model, optim=optim, schedule=schedule)
    point("restored", step=state.step, world=dist.get_world_size())
    for _ in state.epochs(9999):
        for inputs, targets in state.batches(loader):
            inputs = inputs.to(device)
            with torch.no_grad():
                wanted = scale * targets.to(device) + sum(factors) * teacher(inputs)
            optim.zero_grad()
            run(inputs, lambda outputs, wanted=wanted: nn.functional.mse_loss(outputs, wanted))
            point("backward", step=state.step + 1)
            if "cut" in habits and point("sending", step=state.step + 1) == "die in the middle":
                die_in_a_message()
            optim.step()
            schedule.step()
            try:
                if point("step", step=state.step + 1) == "last":
                    steps = state.step + 1
                state.commit()
            except phalanx.StaleEpochError:
                if point("leaving") == "break the GPU":
                    broken_gpu.break_for_good(device)
                raise
            if state.step >= steps:
                return report(model, optim)
    return None


def die_in_a_message():
    """Rank 3 dies once rank 2 has a part of its message. Nobody waits for that message."""
    message, pair = torch.full([1 << 26], float(dist.get_rank() == 3)), dist.new_group([2, 3])
    if dist.get_rank() >= 2:
        message[0] = os.getpid()
        dist.broadcast(message, 3, pair, async_op=True)
    if dist.get_rank() == 2:
        while message[1] == 0:
            pass
        os.kill(int(message[0]), signal.SIGKILL)


def report(model, optim):
    moments = [tensor for each in optim.state.values() for tensor in each.values()]
    tensors = [getattr(each, "to_local", each.detach)() for each in (*model.state_dict().values(), *moments)]
    return hashlib.sha256(b"".join(each.cpu().numpy().tobytes() for each in tensors)).hexdigest()


point("finished", digest=train(int(steps)))
dist.barrier()
dist.destroy_process_group()
