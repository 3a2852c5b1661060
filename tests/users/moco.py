"""MoCo: a momentum encoder, a queue of keys, shuffled batch norm and two random crops. It recovers in place."""

import math
import random

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler

import phalanx_train as phalanx


class TwoCrops(Dataset):
    def __init__(self):
        self.images = torch.randn(80, 12)

    def __len__(self):
        return len(self.images)

    def crop(self, image):
        left = random.randint(0, 4)
        return image[left : left + 8] + 0.1 * torch.randn(8)

    def __getitem__(self, i):
        return [self.crop(self.images[i]), self.crop(self.images[i])]


@torch.no_grad()
def concat_all_gather(tensor):
    gathered = [torch.ones_like(tensor) for _ in range(dist.get_world_size())]
    dist.all_gather(gathered, tensor)
    return torch.cat(gathered)


def encoder():
    return nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 4))


class MoCo(nn.Module):
    def __init__(self, K=48, m=0.9):
        super().__init__()
        self.K, self.m = K, m
        self.encoder_q, self.encoder_k = encoder(), encoder()
        for q, k in zip(self.encoder_q.parameters(), self.encoder_k.parameters(), strict=True):
            k.data.copy_(q.data)
            k.requires_grad = False
        self.register_buffer("queue", torch.randn(4, K))
        self.queue = F.normalize(self.queue, dim=0)
        self.register_buffer("queue_ptr", torch.zeros(1, dtype=torch.long))

    def forward(self, im_q, im_k):
        q = F.normalize(self.encoder_q(im_q), dim=1)
        with torch.no_grad():
            for param_q, param_k in zip(self.encoder_q.parameters(), self.encoder_k.parameters(), strict=True):
                param_k.data = param_k.data * self.m + param_q.data * (1.0 - self.m)
            everyone = concat_all_gather(im_k)
            shuffle = torch.randperm(len(everyone))
            dist.broadcast(shuffle, src=0)
            k = F.normalize(self.encoder_k(everyone[shuffle.view(-1, len(im_k))[dist.get_rank()]]), dim=1)
            keys = concat_all_gather(k)[shuffle.argsort()]
            k = keys.view(-1, len(im_k), 4)[dist.get_rank()]
        logits = torch.cat([(q * k).sum(1, keepdim=True), q @ self.queue.clone().detach()], 1) / 0.2
        ptr = int(self.queue_ptr)
        self.queue[:, ptr : ptr + len(keys)] = keys.T
        self.queue_ptr[0] = (ptr + len(keys)) % self.K
        return logits, torch.zeros(len(logits), dtype=torch.long)


class AverageMeter:
    def __init__(self):
        self.val = self.avg = self.sum = self.count = 0

    def update(self, val, n=1):
        self.val = val
        self.sum += val * n
        self.count += n
        self.avg = self.sum / self.count


def adjust_learning_rate(optimizer, epoch, epochs):
    for param_group in optimizer.param_groups:
        param_group["lr"] = 0.03 * 0.5 * (1.0 + math.cos(math.pi * epoch / epochs))


def train(train_loader, model, optimizer, epoch, state):
    losses = AverageMeter()
    model.train()
    for i, images in enumerate(state.batches(train_loader)):
        loss = F.cross_entropy(*model(im_q=images[0], im_k=images[1]))
        losses.update(loss.item(), images[0].size(0))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        state.commit()
        if i % 2 == 0:
            print(f"Epoch: [{epoch}][{i}/{len(train_loader)}] Loss {losses.val:.4e} ({losses.avg:.4e})")


@phalanx.recoverable
def main_worker(net, dataset, epochs):
    dist.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(net)
    optimizer = torch.optim.SGD(model.parameters(), 0.03, momentum=0.9, weight_decay=1e-4)
    loader = DataLoader(
        dataset, 4, sampler=DistributedSampler(dataset), num_workers=1, persistent_workers=True, drop_last=True
    )
    state = phalanx.State(model=model, optimizer=optimizer)
    for epoch in state.epochs(epochs):
        adjust_learning_rate(optimizer, epoch, epochs)
        train(loader, model, optimizer, epoch, state)
        if dist.get_rank() == 0:
            checkpoint = {"epoch": epoch + 1, "state_dict": model.state_dict(), "optimizer": optimizer.state_dict()}
            torch.save(checkpoint, f"checkpoint_{epoch:04d}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    random.seed(0)
    torch.manual_seed(0)
    main_worker(MoCo(), TwoCrops(), epochs=4)
