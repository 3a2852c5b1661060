"""A script with a recoverable function, and an ordinary set-up. `decorated.py [HABIT...]`."""

import logging
import sys
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist
from tokenizers import Tokenizer, models
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler
from tqdm import tqdm

import phalanx_train as phalanx

habits = sys.argv[1:]
logging.basicConfig(level=logging.INFO)
log, output = logging.getLogger(__name__), Path("train.log")
notes, bar = output.open("a"), tqdm(mininterval=99)
torch.manual_seed(0)
net, data = nn.Linear(8, 8), torch.randn(48, 8)
tokenizer = Tokenizer(models.WordLevel({"a": 0}, "a"))


@phalanx.recoverable
def train():
    global rank
    dist.init_process_group("gloo")
    rank, scale = dist.get_rank(), 1
    if "pads" in habits:
        scale += tokenizer.padding is None and "asks-first" in habits
        tokenizer.enable_padding()
    if "thread" in habits and rank == 1:
        threading.Thread(target=time.sleep, args=(9999,), name="up\x1bloader", daemon=True).start()
    model = nn.parallel.DistributedDataParallel(net)
    optim = torch.optim.SGD(model.parameters(), 0.05)
    loader = DataLoader(data, batch_size=2, sampler=DistributedSampler(data))
    state = phalanx.State(model=model, optim=optim)
    for epoch in state.epochs(4):
        for batch in state.batches(loader):
            for part in batch:
                (model(part) - scale).square().mean().backward()
            optim.step()
            optim.zero_grad()
            bar.update()
            state.commit()
        log.info("epoch %d", epoch)
        print(epoch, file=notes, flush=True)
    if rank == 0:
        torch.save(net.state_dict(), "net.pt")


train()
dist.destroy_process_group()
