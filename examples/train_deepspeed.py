"""Train a small classifier with DeepSpeed's ZeRO, on points that it makes itself.

    phalanx-run --nproc-per-node 2 examples/train_deepspeed.py --stage 3

The lines marked `# phalanx` are all that makes it resume; it runs under torchrun too.
"""

import argparse
import hashlib

import deepspeed
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import phalanx_train as phalanx  # phalanx


def make_points(count: int) -> TensorDataset:
    points = torch.randn(count, 8, generator=torch.Generator().manual_seed(0))
    return TensorDataset(points, (points[:, 0] * points[:, 1] > 0).long())


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a small classifier.")
    for flag, default in {"stage": 2, "epochs": 10, "points": 1024, "batch": 16, "accumulate": 2}.items():
        parser.add_argument(f"--{flag}", type=int, default=default, help=f"default {default}")
    args = parser.parse_args()

    if not torch.cuda.is_available():
        deepspeed.ops.__compatible_ops__ = {}  # or DeepSpeed compiles a collective that only inference uses
    deepspeed.init_distributed()
    torch.manual_seed(dist.get_rank())
    model = nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2))
    config = {
        "train_micro_batch_size_per_gpu": args.batch,
        "gradient_accumulation_steps": args.accumulate,
        "optimizer": {"type": "AdamW", "params": {"lr": 0.01, "torch_adam": True}},
        "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": 0.01, "warmup_num_steps": 20}},
        "bf16": {"enabled": True},
        "zero_optimization": {"stage": args.stage, "reduce_bucket_size": 1 << 20},
    }
    engine, *_ = deepspeed.initialize(model=model, config=config)
    data = make_points(args.points)
    loader = DataLoader(data, args.batch, sampler=DistributedSampler(data))

    last = {"loss": 0.0}  # a job that resumes at an epoch's end has no batch left to give it one
    state = phalanx.State(engine=engine, last=last)  # phalanx
    for epoch in state.epochs(args.epochs):  # phalanx
        for points, labels in state.batches(loader):  # phalanx
            scores = engine(points.to(engine.device, torch.bfloat16))
            loss = nn.functional.cross_entropy(scores.float(), labels.to(engine.device))
            engine.backward(loss)
            engine.step()
            last["loss"] = loss.item()
            state.commit()  # phalanx
        if dist.get_rank() == 0:
            print(f"epoch {epoch + 1:3}  loss {last['loss']:.4f}")

    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        weights = nn.utils.parameters_to_vector(model.parameters()).detach().float().cpu().numpy()
    if dist.get_rank() == 0:
        print("weights:", hashlib.sha256(weights.tobytes()).hexdigest()[:16])
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
