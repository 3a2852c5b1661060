"""Lightning's Trainer in a recoverable function. The set-up makes the module, the data module and the callback."""

import os

import lightning as L
import torch
import torchmetrics
from in_place_digest import DEVICE, digest
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.utilities import rank_zero_only, rank_zero_warn
from probe import point
from torch import nn
from torch.utils.data import DataLoader

import phalanx_train as phalanx
from phalanx_train.lightning import PhalanxCallback


class Data(L.LightningDataModule):
    def __init__(self):
        super().__init__()
        self.points = torch.randn(48, 8)

    def train_dataloader(self):
        return DataLoader(self.points, 4, shuffle=True, num_workers=1, persistent_workers=True)

    def val_dataloader(self):
        return DataLoader(self.points[:12], 2)


class Net(L.LightningModule):
    def __init__(self, width):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Linear(8, width), nn.BatchNorm1d(width), nn.Dropout(0.2), nn.Linear(width, 8))
        self.mean, self.history, self.has_begun = torchmetrics.MeanMetric(), [], phalanx.untracked([])

    def training_step(self, batch, _):
        if not self.has_begun:
            self.has_begun.append(point("restored", step=self.global_step))
        loss = (self.net(batch) - batch).square().mean()
        self.mean(loss)
        self.log("mean", self.mean, on_step=False, on_epoch=True)
        return loss

    def on_train_batch_end(self, *_):
        point("step", step=self.global_step)

    def on_train_epoch_end(self):
        self.history.append({name: float(value) for name, value in self.trainer.callback_metrics.items()})

    def validation_step(self, batch, _):
        self.log("error", (self.net(batch) - batch).square().mean(), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.01)


point("set-up")
L.seed_everything(0, workers=True)
rank_zero_warn("a warning needs no rank")
net, data, callback = Net(33), Data(), PhalanxCallback()


@phalanx.recoverable
def train():
    ranks = [rank_zero_only.rank, torchmetrics.utilities.prints.rank_zero_only.rank]
    point("ranks", ranks=ranks, wanted=[int(os.environ["RANK"]), int(os.environ["LOCAL_RANK"])])
    size, devices = int(os.environ["WORLD_SIZE"]), int(os.environ["LOCAL_WORLD_SIZE"])
    trainer = L.Trainer(
        accelerator=DEVICE,
        strategy="ddp",
        devices=devices,
        num_nodes=size // devices,
        max_epochs=3,
        logger=TensorBoardLogger("logs"),
        callbacks=[callback],
    )
    trainer.fit(net, data, ckpt_path=callback.resume_path())
    return digest(net, trainer.optimizers[0], net.history)


point("finished", digest=train())
