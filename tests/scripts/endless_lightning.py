"""Lightning's Trainer, with dropout, shuffling and validation, until the test says "end"."""

import os

import lightning as L
import torch
from endless_pace import digest, goes_on, training
from probe import point
from torch import nn
from torch.utils.data import DataLoader

import phalanx_train as phalanx
from phalanx_train.lightning import PhalanxCallback


class Net(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(8, 33), nn.BatchNorm1d(33), nn.Dropout(0.2), nn.Linear(33, 8))
        self.has_begun = phalanx.untracked([])

    def training_step(self, batch, _):
        if not self.has_begun:
            self.has_begun.append(point("restored", step=self.global_step))
        return (self.net(batch) - batch).square().mean()

    def on_train_batch_end(self, *_):
        self.trainer.should_stop = not goes_on(self.global_step, digest(self, self.trainer.optimizers[0]))

    def validation_step(self, batch, _):
        self.log("error", (self.net(batch) - batch).square().mean(), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.01)


L.seed_everything(0)
net, data = Net(), torch.randn(84, 8)


@training
def train():
    size, devices = int(os.environ["WORLD_SIZE"]), int(os.environ["LOCAL_WORLD_SIZE"])
    callback = PhalanxCallback()
    trainer = L.Trainer(
        accelerator="cpu",
        strategy="ddp",
        devices=devices,
        num_nodes=size // devices,
        max_epochs=10**5,
        callbacks=[callback],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(net, DataLoader(data, 4, shuffle=True), DataLoader(data[:6], 2), ckpt_path=callback.resume_path())
    torch.distributed.barrier()


if __name__ == "__main__":
    train()
