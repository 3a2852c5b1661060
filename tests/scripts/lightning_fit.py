"""A Lightning Trainer with dropout, shuffling, accumulation, a scaler, validation, logged metrics and callbacks.

On three ranks an epoch is seven batches: three whole steps and a short one. Early stopping ends it after three epochs.
"""
# ruff: noqa: E402

import hashlib
import os
import random
import sys
from pathlib import Path

random.seed(0)  # importing Lightning draws a number

import lightning as L
import torch
import torchmetrics
from lightning.pytorch.callbacks import EarlyStopping, EMAWeightAveraging, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.utilities import rank_zero_only
from probe import point
from torch import nn
from torch.utils.data import DataLoader, Dataset

from phalanx_train.lightning import PhalanxCallback

ranks = [rank_zero_only.rank, torchmetrics.utilities.prints.rank_zero_only.rank]
point("imported", ranks=ranks, wanted=[int(os.environ["RANK"]), int(os.environ["LOCAL_RANK"])])
draw = random.random()


class Noisy(Dataset):
    def __init__(self, size):
        self.points = torch.randn(size, 8)

    def __len__(self):
        return len(self.points)

    def __getitem__(self, index):
        return index, self.points[index] + 0.1 * torch.randn(8)


class Net(L.LightningModule):
    def __init__(self, width, device):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(
            nn.Linear(8, width), nn.BatchNorm1d(width), nn.Dropout(0.2), nn.Linear(width, width), nn.Linear(width, 8)
        )
        self.mean = torchmetrics.MeanMetric()
        self.losses, self.history = [], []

    def training_step(self, batch, index):
        point("step", step=self.global_step + 1, index=index, samples=batch[0].tolist())
        loss = (self.net(batch[1]) - batch[1]).square().mean()
        self.losses.append(loss.detach())
        self.mean(loss)
        self.log("loss", loss, on_epoch=True, sync_dist=True, batch_size=2)
        self.log("mean", self.mean, on_step=False, on_epoch=True)
        return loss

    def on_train_epoch_end(self):
        point("epoch end", step=self.global_step)
        self.history.append([torch.stack(self.losses).sum().item(), numbers(self.trainer.callback_metrics)])
        self.losses.clear()

    def validation_step(self, batch, _):
        if self.trainer.state.fn == "fit" and not self.trainer.sanity_checking:
            point("validate", step=self.global_step)
        self.log("error", (self.net(batch[1]) - batch[1]).square().mean(), sync_dist=True, batch_size=2)
        self.log("flat", 1.0, sync_dist=True, batch_size=2)

    def test_step(self, batch, _):
        self.log("tested", (self.net(batch[1]) - batch[1]).square().mean(), sync_dist=True, batch_size=2)

    def configure_optimizers(self):
        optim = torch.optim.AdamW(self.parameters(), 0.01)
        by_step = {"scheduler": torch.optim.lr_scheduler.ExponentialLR(optim, 0.95), "interval": "step"}
        on_plateau = {"scheduler": torch.optim.lr_scheduler.ReduceLROnPlateau(optim, patience=0), "monitor": "flat"}
        return [optim], [by_step, on_plateau]


def digest(tensors):
    return hashlib.sha256(b"".join(tensor.numpy().tobytes() for tensor in tensors)).hexdigest()


def numbers(metrics):
    return {name: float(value) for name, value in metrics.items()}


class BeforeAveraging(L.Callback):
    def on_train_end(self, trainer, module):
        self.weights = digest(module.state_dict().values())


L.seed_everything(0)
net, train, held_out = Net(33, torch.device("cpu")), DataLoader(Noisy(84), 4, shuffle=True), DataLoader(Noisy(12), 2)
callback, best = PhalanxCallback(), ModelCheckpoint(monitor="error", save_top_k=2, save_last=True)
stopping = [] if "endless" in sys.argv else [EarlyStopping("flat", patience=2)]
scaler = torch.amp.GradScaler("cpu", init_scale=3.0, growth_factor=1.5, growth_interval=3)
precision = MixedPrecision("bf16-mixed", "cpu")
precision.scaler = scaler
trainer = L.Trainer(
    accelerator="cpu",
    devices=int(os.environ["WORLD_SIZE"]),
    strategy="ddp",
    max_epochs=4,
    accumulate_grad_batches=2,
    plugins=[precision],
    logger=CSVLogger("logs"),
    callbacks=[callback, best, before_averaging := BeforeAveraging(), EMAWeightAveraging(decay=0.5), *stopping],
    enable_model_summary=False,
    enable_progress_bar=False,
)
trainer.validate(net, held_out, verbose=False)
trainer.fit(net, train, held_out, ckpt_path=callback.resume_path())
outcome = {
    "weights": digest(net.state_dict().values()),
    "moments": digest(tensor for each in trainer.optimizers[0].state.values() for tensor in each.values()),
    "schedule": [trainer.optimizers[0].param_groups[0]["lr"], trainer.global_step, trainer.current_epoch],
    "random": digest([torch.get_rng_state()]),
    "draw": draw,
    "trained": before_averaging.weights,
    "scaler": scaler.state_dict(),
    "metrics": net.history,
    "best": [os.path.relpath(best.best_model_path), best.best_model_score.item()],
    "files": sorted(map(str, Path().rglob("*.ckpt"))),
}
point("finished", **outcome, tested=trainer.test(net, held_out, ckpt_path="best", verbose=False))
