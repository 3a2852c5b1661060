"""Tabular regression with a plateau scheduler, then weight averaging; a torchmetrics score and early stopping."""

import copy
import json

import torch
import torch.distributed as dist
from torch import nn
from torch.optim.swa_utils import SWALR, AveragedModel, update_bn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset, random_split
from torchmetrics import MeanAbsoluteError

import phalanx_train as phalanx


class EarlyStopping:
    def __init__(self, patience):
        self.patience = patience
        self.counter = 0
        self.best_score = None
        self.best_weights = None
        self.early_stop = False

    def __call__(self, val_loss, model):
        if self.best_score is None or val_loss < self.best_score - 0.05:
            self.best_score, self.counter = val_loss, 0
            self.best_weights = copy.deepcopy(model.state_dict())
        else:
            self.counter += 1
            self.early_stop = self.counter >= self.patience


dist.init_process_group("gloo")
torch.manual_seed(0)
x = torch.randn(160, 6)
train_set, val_set = random_split(TensorDataset(x, x[:, :1] - x[:, 1:2] + torch.randn(160, 1)), [128, 32])
loader = DataLoader(train_set, batch_size=8, sampler=DistributedSampler(train_set))
val_loader = DataLoader(val_set, batch_size=8, sampler=DistributedSampler(val_set, shuffle=False))
net = nn.Sequential(nn.Linear(6, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.1), nn.Linear(16, 1))
model = nn.parallel.DistributedDataParallel(net)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.03)
swa_model = AveragedModel(net)
scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, factor=0.5)
swa_start = 3
swa_scheduler = SWALR(optimizer, swa_lr=0.01, anneal_epochs=2)
stopper = EarlyStopping(patience=4)
train_mae, val_mae = MeanAbsoluteError(), MeanAbsoluteError()
progress = {"history": []}

state = phalanx.State(
    model=model,
    optimizer=optimizer,
    swa_model=swa_model,
    scheduler=scheduler,
    swa_scheduler=swa_scheduler,
    stopper=vars(stopper),
    train_mae=train_mae,
    progress=progress,
)
for epoch in state.epochs(12):
    model.train()
    for inputs, target in state.batches(loader):
        optimizer.zero_grad()
        output = model(inputs)
        nn.functional.mse_loss(output, target).backward()
        optimizer.step()
        train_mae.update(output.detach(), target)
        state.commit()
    model.eval()
    with torch.no_grad():
        for inputs, target in val_loader:
            val_mae.update(model(inputs), target)
    val_loss = val_mae.compute().item()
    progress["history"].append({"train": train_mae.compute().item(), "val": val_loss})
    train_mae.reset()
    val_mae.reset()
    if epoch >= swa_start:
        swa_model.update_parameters(net)
        swa_scheduler.step()
    else:
        scheduler.step(val_loss)
    stopper(val_loss, net)
    if stopper.early_stop:
        print("Early stopping")
        break

update_bn(loader, swa_model)
net.load_state_dict(stopper.best_weights)
if dist.get_rank() == 0:
    torch.save({"swa": swa_model.state_dict(), "best": net.state_dict()}, "swa.pt")
    with open("history.json", "w") as file:
        json.dump(progress["history"], file)
dist.destroy_process_group()
