"""Train a small classifier with Lightning's Trainer, on points that it makes itself.

    phalanx-run --nproc-per-node 2 examples/train_lightning.py

The lines marked `# phalanx` are all that makes it resume; it runs under torchrun and plain python too.
"""

import argparse
import hashlib
import os

import lightning as L
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from phalanx_train.lightning import PhalanxCallback  # phalanx


class Classifier(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        layers = nn.Linear(8, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2)
        self.net = nn.Sequential(*layers)

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        loss = nn.functional.cross_entropy(self.net(batch[0]), batch[1])
        self.log("loss", loss, on_step=False, on_epoch=True, sync_dist=True)
        return loss

    def validation_step(self, batch: list[torch.Tensor]) -> None:
        self.log("val_loss", nn.functional.cross_entropy(self.net(batch[0]), batch[1]), sync_dist=True)

    def on_train_epoch_end(self) -> None:
        metrics = self.trainer.callback_metrics
        self.print(f"epoch {self.current_epoch + 1:3}  loss {metrics['loss']:.4f}  val_loss {metrics['val_loss']:.4f}")

    def configure_optimizers(self) -> tuple[list, list]:
        optim = torch.optim.AdamW(self.parameters(), lr=0.01)
        return [optim], [torch.optim.lr_scheduler.ExponentialLR(optim, 0.9)]


def make_points(count: int) -> TensorDataset:
    points = torch.randn(count, 8)
    return TensorDataset(points, (points[:, 0] * points[:, 1] > 0).long())


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a small classifier.")
    for flag, default in {"epochs": 10, "points": 1024, "batch": 16, "accumulate": 2}.items():
        parser.add_argument(f"--{flag}", type=int, default=default, help=f"default {default}")
    parser.add_argument("--output", default="output", help="the folder for best.ckpt; default output")
    args = parser.parse_args()

    L.seed_everything(0, verbose=False)
    model = Classifier()
    train = DataLoader(make_points(args.points), args.batch, shuffle=True)
    held_out = DataLoader(make_points(args.points // 4), args.batch)

    callback = PhalanxCallback()  # phalanx
    best = ModelCheckpoint(args.output, "best", monitor="val_loss", enable_version_counter=False)
    devices = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    trainer = L.Trainer(
        strategy="ddp",
        devices=devices,
        num_nodes=int(os.environ.get("WORLD_SIZE", 1)) // devices,
        max_epochs=args.epochs,
        accumulate_grad_batches=args.accumulate,
        callbacks=[callback, best, EarlyStopping("val_loss", patience=3)],  # phalanx
        logger=False,
        enable_progress_bar=False,
    )
    trainer.fit(model, train, held_out, ckpt_path=callback.resume_path())  # phalanx

    weights = nn.utils.parameters_to_vector(model.parameters()).detach().cpu().numpy()
    trainer.print(f"best: {best.best_model_path}, with val_loss {best.best_model_score:.4f}")
    trainer.print("weights:", hashlib.sha256(weights.tobytes()).hexdigest()[:16])


if __name__ == "__main__":
    main()
