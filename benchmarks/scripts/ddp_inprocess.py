"""`ddp.py disk` under NVRx's in-process wrapper. The arguments are the active ranks and the group's timeout.

The other ranks run the set-up, and wait in reserve.
"""

from probe import point

point("start")

# ruff: noqa: E402
import contextlib
import gc
import itertools
import os
import socket
import stat
import sys
from datetime import timedelta

import torch
import torch.distributed as dist
from nvidia_resiliency_ext import inprocess
from workload import load_file, loss_of, network, save_file

active, timeout = int(sys.argv[1]), timedelta(seconds=float(sys.argv[2]))
net = network()
gc.freeze()  # the wrapper collects garbage at each restart
point("built")

# It outlasts the restarts, so that no rank dials before it listens.
store = dist.TCPStore("127.0.0.1", int(os.environ["GROUP_PORT"]), is_master=os.environ["RANK"] == "0")
gloo_sockets = []


def connections():
    found = {}
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            if stat.S_ISSOCK(os.fstat(int(name)).st_mode):
                with socket.socket(fileno=os.dup(int(name))) as each:
                    found[each.getsockname(), each.getpeername()] = int(name)
    return found


class AbortGloo(inprocess.abort.Abort):
    """The wrapper aborts only NCCL. Without this, a rank that waits for a survivor stays until the group's timeout."""

    def __call__(self, state):
        while gloo_sockets:
            with gloo_sockets.pop() as each, contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
        if dist.is_initialized():
            dist.destroy_process_group()
        return state


@inprocess.Wrapper(
    abort=AbortGloo(),
    rank_assignment=inprocess.Compose(
        inprocess.rank_assignment.MaxActiveWorldSize(active), inprocess.rank_assignment.ShiftRanks()
    ),
    monitor_thread_interval=timedelta(seconds=0.1),
    monitor_process_interval=timedelta(seconds=0.05),
    progress_watchdog_interval=timedelta(seconds=0.1),
    heartbeat_interval=timedelta(seconds=0.1),
    heartbeat_timeout=timedelta(seconds=0.5),
    last_call_wait=timedelta(seconds=0.01),
    barrier_timeout=timedelta(seconds=600),
)
def train(call: inprocess.CallWrapper = None):
    point("entered")
    rank, before = int(os.environ["RANK"]), connections()
    prefixed = dist.PrefixStore(str(call.iteration), store)
    dist.init_process_group(
        "gloo", store=prefixed, rank=rank, world_size=int(os.environ["WORLD_SIZE"]), timeout=timeout
    )
    gloo_sockets.extend(socket.socket(fileno=os.dup(fd)) for ends, fd in connections().items() if ends not in before)
    torch.manual_seed(rank)
    model = torch.nn.parallel.DistributedDataParallel(net)
    optim = torch.optim.AdamW(model.parameters())
    point("grouped")

    start = load_file(model, optim)
    point("restored")

    for step in itertools.count(start + 1):
        optim.zero_grad()
        loss_of(model).backward()
        optim.step()
        point("step", step=step, world=dist.get_world_size())
        save_file(model, optim, step)


train()
