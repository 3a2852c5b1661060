"""Epoch loops over loaders that are not under `state.batches`. `own_loaders.py RECIPE`: three epochs of four steps."""

import hashlib
import itertools
import sys
import warnings

import torch
import torch.distributed as dist
from probe import point
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler

import phalanx_train as phalanx

warnings.simplefilter("ignore", UserWarning)
recipe = sys.argv[1]
dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())


class Noisy(Dataset):
    def __len__(self):
        return 8 * dist.get_world_size()

    def __getitem__(self, index):
        return torch.randn(8) + index / 24


model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(8, 16), nn.Dropout(), nn.Linear(16, 8)))
optim = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
schedule = torch.optim.lr_scheduler.StepLR(optim, 1, 0.5)
saved = {"model": model, "optim": optim, "schedule": schedule}


def train(batch):
    nn.functional.mse_loss(model(batch), batch).backward()
    optim.step()
    optim.zero_grad()
    point("step", step=state.step + 1)


if recipe.startswith("accelerate"):
    from accelerate import Accelerator, DataLoaderConfiguration

    config = DataLoaderConfiguration(use_stateful_dataloader=recipe == "accelerate-stateful")
    accelerator = Accelerator(cpu=True, dataloader_config=config)
    loader = accelerator.prepare(DataLoader(Noisy(), 2, shuffle=True))
elif recipe == "stateful":
    from torchdata.stateful_dataloader import StatefulDataLoader

    loader = StatefulDataLoader(Noisy(), 6, shuffle=True)
else:
    loader = DataLoader(Noisy(), 2, sampler=DistributedSampler(Noisy()), num_workers=1)

if recipe == "islice":
    state = phalanx.State(**saved)
    for epoch in range(state.step // len(loader), 3):
        loader.sampler.set_epoch(epoch)
        for batch in itertools.islice(loader, state.step % len(loader), None):
            train(batch)
            state.commit()
        schedule.step()
elif recipe == "accelerate":
    state = phalanx.State(**saved)
    for epoch in range(state.step // len(loader), 3):
        loader.set_epoch(epoch)
        for batch in accelerator.skip_first_batches(loader, state.step % len(loader)):
            train(batch)
            state.commit()
        schedule.step()
elif recipe == "stateful":
    state = phalanx.State(**saved, loader=loader)
    for _ in range(state.step // len(loader), 3):
        for batch in loader:
            train(batch)
            state.commit()
        schedule.step()
elif recipe == "accelerate-stateful":
    state = phalanx.State(**saved, loader=loader)
    while state.step < 12:
        for batch in loader:
            train(batch)
            state.commit()
        schedule.step()

point(
    "finished",
    digest=hashlib.sha256(b"".join(each.numpy().tobytes() for each in model.state_dict().values())).hexdigest(),
)
dist.destroy_process_group()
