"""Train a small model with FSDP2, and checkpoint it with torch.distributed.checkpoint.

    phalanx-run --nproc-per-node 2 examples/train_dcp.py

It runs on CUDA and NCCL where there is a GPU for each worker, and on CPU and Gloo otherwise, which takes a torch newer
than 2.6. The lines marked `# phalanx` are where it would name a folder; it runs under torchrun too, and saves nothing.
"""

import argparse
import hashlib
import os
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DistributedSampler, TensorDataset
from torchdata.stateful_dataloader import StatefulDataLoader

from phalanx_train import dcp as ram  # phalanx


class Trained:
    """The model and its optimizer, with the two methods that DCP calls."""

    def __init__(self, model: nn.Module, optim: torch.optim.Optimizer) -> None:
        self.model, self.optim = model, optim

    def state_dict(self) -> dict[str, Any]:
        model, optim = get_state_dict(self.model, self.optim)
        return {"model": model, "optim": optim}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        set_state_dict(self.model, self.optim, model_state_dict=state["model"], optim_state_dict=state["optim"])


def choose_device() -> torch.device:
    if torch.cuda.device_count() < int(os.environ["LOCAL_WORLD_SIZE"]):
        return torch.device("cpu")
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    return torch.device("cuda", torch.cuda.current_device())


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a small model with FSDP2 and DCP.")
    for flag, default in {"steps": 60, "save-every": 5, "width": 64}.items():
        parser.add_argument(f"--{flag}", type=int, default=default, help=f"default {default}")
    parser.add_argument("--cpu", action="store_true", help="leave the GPUs alone")
    args = parser.parse_args()

    device = torch.device("cpu") if args.cpu else choose_device()
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    rank, mesh = dist.get_rank(), init_device_mesh(device.type, (dist.get_world_size(),))
    torch.manual_seed(0)
    points = torch.randn(512, 8)
    data = TensorDataset(points, points.sin().sum(1, keepdim=True))
    sampler = DistributedSampler(data)
    loader = StatefulDataLoader(data, 16, sampler=sampler)
    model = nn.Sequential(nn.Linear(8, args.width), nn.GELU(), nn.Dropout(0.1), nn.Linear(args.width, 1)).to(device)
    fully_shard(model, mesh=mesh)
    optim = torch.optim.AdamW(model.parameters(), lr=1e-2)
    sched = torch.optim.lr_scheduler.StepLR(optim, 20, 0.5)
    torch.manual_seed(rank)  # for dropout

    progress = {"step": 0, "epoch": 0}
    state = {"trained": Trained(model, optim), "sched": sched, "loader": loader, "progress": progress}
    if ram.latest_step() is not None:  # phalanx
        dcp.load(state, storage_reader=ram.Reader())  # phalanx

    while progress["step"] < args.steps:
        sampler.set_epoch(progress["epoch"])
        for inputs, targets in loader:
            loss = nn.functional.mse_loss(model(inputs.to(device)), targets.to(device))
            optim.zero_grad()
            loss.backward()
            optim.step()
            sched.step()
            step = progress["step"] = progress["step"] + 1
            if step % args.save_every == 0 or step == args.steps:
                if rank == 0:
                    print(f"step {step:4}  loss {loss.item():.4f}")
                dcp.save(state, storage_writer=ram.Writer(step))  # phalanx
            if step == args.steps:
                break
        else:
            progress["epoch"] += 1

    weights = torch.cat([each.full_tensor().detach().flatten().cpu() for each in model.parameters()])
    if rank == 0:
        print("weights:", hashlib.sha256(weights.numpy().tobytes()).hexdigest()[:16])
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
