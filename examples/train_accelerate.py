"""Train a small classifier with a bare Accelerator, on points that it makes itself.

    phalanx-run --nproc-per-node 2 examples/train_accelerate.py

The lines marked `# phalanx` are all that makes it resume; it runs under `accelerate launch` and plain python too.
"""

import argparse
import hashlib
import math

import torch
from accelerate import Accelerator, DataLoaderConfiguration
from accelerate.utils import set_seed
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import phalanx_train as phalanx  # phalanx


def make_points(count: int) -> TensorDataset:
    points = torch.randn(count, 8, generator=torch.Generator().manual_seed(0))
    return TensorDataset(points, (points[:, 0] * points[:, 1] > 0).long())


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a small classifier.")
    for flag, default in {"epochs": 10, "points": 2048, "batch": 16, "accumulate": 2}.items():
        parser.add_argument(f"--{flag}", type=int, default=default, help=f"default {default}")
    parser.add_argument("--cpu", action="store_true", help="leave the GPUs alone")
    args = parser.parse_args()

    accelerator = Accelerator(
        cpu=args.cpu or not torch.cuda.is_available(),
        gradient_accumulation_steps=args.accumulate,
        # An epoch's order then follows from its number, so the step says where in the data to go on.
        dataloader_config=DataLoaderConfiguration(use_seedable_sampler=True, data_seed=0),
    )
    set_seed(0, device_specific=True)
    model = nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2))
    optim = torch.optim.AdamW(model.parameters(), lr=0.01)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optim, 0.999)
    # With a generator of its own, beginning a pass draws nothing from the one that dropout uses.
    loader = DataLoader(make_points(args.points), args.batch, shuffle=True, generator=torch.Generator())
    model, optim, schedule, loader = accelerator.prepare(model, optim, schedule, loader)
    scaler = {"scaler": accelerator.scaler} if accelerator.scaler else {}  # there is one with fp16

    state = phalanx.State(model=model, optim=optim, schedule=schedule, **scaler)  # phalanx
    steps_per_epoch = math.ceil(len(loader) / args.accumulate)
    for epoch in range(state.step // steps_per_epoch, args.epochs):  # phalanx
        loader.set_epoch(epoch)
        done = state.step % steps_per_epoch * args.accumulate  # phalanx
        for points, labels in accelerator.skip_first_batches(loader, done):  # phalanx
            with accelerator.accumulate(model):
                loss = nn.functional.cross_entropy(model(points), labels)
                accelerator.backward(loss)
                optim.step()
                schedule.step()
                optim.zero_grad()
            if accelerator.sync_gradients:  # gradients are not saved, so commit only when they have been used
                state.commit(snapshot=state.step + 1 == args.epochs * steps_per_epoch)  # phalanx
        accelerator.print(f"epoch {epoch + 1:3}  loss {loss.item():.4f}")

    weights = nn.utils.parameters_to_vector(model.parameters()).detach().cpu().numpy()
    accelerator.print("weights:", hashlib.sha256(weights.tobytes()).hexdigest()[:16])
    accelerator.end_training()


if __name__ == "__main__":
    main()
