"""Training scripts that a test writes out, from a common beginning."""

import textwrap

from tests.harness.job import SCRIPTS

SET_UP = """\
import contextlib, copy, hashlib, itertools, math, os, sys, time
import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, DistributedSampler
import phalanx_train as phalanx

torch.manual_seed(0)
data = torch.randn(48, 8)
net = model = nn.Sequential(nn.Linear(8, 33), nn.Dropout(0.2), nn.Tanh(), nn.Linear(33, 33), nn.Linear(33, 8))
optim = torch.optim.AdamW(net.parameters(), 0.01)


def backward(x=None):
    x = torch.randn(4, 8) if x is None else x
    loss = (model(x) - x).square().mean()
    loss.backward()
    return loss.detach()


def train(x=None):
    optim.zero_grad()
    loss = backward(x)
    optim.step()
    return loss

"""

_JOIN = """\
sys.path.append({scripts!r})
from probe import point
if os.environ.get("TEST_PLAIN"):
    del os.environ["PHALANX_AGENT"]  # State then only counts, as under torchrun
dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(rank)
results = []
"""

_END = """
tensors = [*net.state_dict().values(), *map(torch.as_tensor, results)]
point("finished", digest=hashlib.sha256(b"".join(each.numpy().tobytes() for each in tensors)).hexdigest())
dist.barrier()
dist.destroy_process_group()
"""


def script(body):
    return SET_UP + textwrap.dedent(body)


def configure(job, body, ranks, **flags):
    """The body has `rank` and `point`; the weights of `net` and the list `results` make the rank's digest."""
    path = job.folder / "train.py"
    path.write_text(SET_UP + _JOIN.format(scripts=str(SCRIPTS)) + textwrap.dedent(body) + _END)
    job.configure(path, nproc_per_node=ranks, **flags)
