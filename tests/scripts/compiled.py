"""Collectives in and between compiled graphs. It prints the files that dynamo took up, and the calls fenced."""

import os

import torch
import torch.distributed as dist
from torch._dynamo.convert_frame import ConvertFrame

from phalanx_train.ipc.control import ControlPage
from phalanx_train.worker.progress import fence


def step(tensor):
    dist.all_reduce(tensor := tensor.sin())
    dist.barrier()  # this breaks the graph
    return tensor.cos()


def note(self, frame, *rest, **more):
    files.add(os.path.basename(frame.f_code.co_filename))
    return convert(self, frame, *rest, **more)


dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
fence.arm(page := ControlPage.create(), 1, 0)
files, convert, ConvertFrame.__call__ = set(), ConvertFrame.__call__, note
torch.compile(step, backend="aot_eager")(torch.ones(3))
print(*sorted(files), page.counters(0).mark[1])
