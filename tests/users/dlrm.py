"""DLRM: sparse bags with SparseAdam and Adagrad, a stream of clicks, and periodic tests. It recovers in place."""

import json

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

import phalanx_train as phalanx


class Clicks(IterableDataset):
    def __init__(self, table, rank, world_size):
        self.table, self.rank, self.world_size = table, rank, world_size
        self.rng = np.random.default_rng(rank)

    def __iter__(self):
        for row in self.rng.permutation(self.table[self.rank :: self.world_size]):
            yield row[:4].astype(np.float32), self.rng.integers(50, size=(2, 3)), np.float32(row[4] > 0)


class DLRM(nn.Module):
    def __init__(self):
        super().__init__()
        self.emb_l = nn.ModuleList(nn.EmbeddingBag(50, 4, mode="sum", sparse=True) for _ in range(2))
        self.bot_l = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 4))
        self.top_l = nn.Sequential(nn.Linear(13, 8), nn.ReLU(), nn.Linear(8, 1))

    def forward(self, dense, sparse):
        x = self.bot_l(dense)
        t = torch.stack([x] + [emb(sparse[:, k]) for k, emb in enumerate(self.emb_l)], 1)
        return self.top_l(torch.cat([x, (t @ t.transpose(1, 2)).flatten(1)], 1)).squeeze(1)


class LRPolicyScheduler(torch.optim.lr_scheduler.LRScheduler):
    def __init__(self, optimizer, num_warmup_steps):
        self.num_warmup_steps = num_warmup_steps
        super().__init__(optimizer)

    def get_lr(self):
        if self._step_count < self.num_warmup_steps:
            self.last_lr = [lr * self._step_count / self.num_warmup_steps for lr in self.base_lrs]
        return self.last_lr


np.random.seed(123)
torch.manual_seed(123)
table = np.random.randn(128, 5)
test_set = torch.randn(64, 4), torch.randint(50, (64, 2, 3)), torch.rand(64) > 0.5
dlrm = DLRM()


@phalanx.recoverable
def run(nepochs, test_freq):
    dist.init_process_group("gloo")
    train_ld = DataLoader(Clicks(table, dist.get_rank(), dist.get_world_size()), batch_size=4)
    model = nn.parallel.DistributedDataParallel(dlrm)
    optimizers = [
        torch.optim.SparseAdam(dlrm.emb_l[0].parameters(), lr=0.05),
        torch.optim.Adagrad([*dlrm.emb_l[1].parameters(), *dlrm.bot_l.parameters(), *dlrm.top_l.parameters()], lr=0.05),
    ]
    lr_scheduler = LRPolicyScheduler(optimizers[1], 5)
    progress = {"best_acc": 0.0}
    state = phalanx.State(model=model, optimizers=optimizers, lr_scheduler=lr_scheduler, progress=progress)
    total_loss, total_samp = 0, 0
    for k in state.epochs(nepochs):
        for j, (dense, sparse, target) in state.batches(train_ld).enumerate():
            loss = nn.functional.binary_cross_entropy_with_logits(model(dense, sparse), target)
            for optimizer in optimizers:
                optimizer.zero_grad()
            loss.backward()
            for optimizer in optimizers:
                optimizer.step()
            lr_scheduler.step()
            state.commit()
            total_loss += loss.item() * len(target)
            total_samp += len(target)
            if (j + 1) % test_freq == 0:
                print(f"Finished training it {j + 1} of epoch {k}, loss {total_loss / total_samp:.6f}")
                total_loss, total_samp = 0, 0
                with torch.no_grad():
                    acc = ((dlrm(*test_set[:2]) > 0) == test_set[2]).float().mean().item()
                if acc > progress["best_acc"]:
                    progress["best_acc"] = acc
                    if dist.get_rank() == 0:
                        torch.save(
                            {"state_dict": dlrm.state_dict(), "opt": [o.state_dict() for o in optimizers]}, "best.pt"
                        )
    if dist.get_rank() == 0:
        torch.save(dlrm.state_dict(), "dlrm.pt")
        with open("results.json", "w") as file:
            json.dump(progress, file)
    dist.destroy_process_group()


run(nepochs=3, test_freq=3)
