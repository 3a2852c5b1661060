"""Image classification as in torchvision's references: mixup, an EMA, warm-up, meters and a checkpoint per epoch."""

import argparse
import datetime
import os
import random
import time
from collections import defaultdict, deque

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler, default_collate

import phalanx_train as phalanx


class Images(Dataset):
    def __init__(self, size, train):
        g = torch.Generator().manual_seed(size)
        self.images, self.labels = torch.randn(size, 3, 8, 8, generator=g), torch.randint(4, (size,), generator=g)
        self.train = train

    def __len__(self):
        return len(self.images)

    def __getitem__(self, i):
        image = self.images[i]
        if self.train:
            image = image.flip(-1) if torch.rand(1) < 0.5 else image
            image = image.roll(random.randint(-1, 1), 1)
        return image, self.labels[i]


class SmoothedValue:
    def __init__(self, window_size=20):
        self.deque = deque(maxlen=window_size)
        self.total = 0.0
        self.count = 0

    def update(self, value, n=1):
        self.deque.append(value)
        self.count += n
        self.total += value * n

    @property
    def global_avg(self):
        return self.total / self.count


class MetricLogger:
    def __init__(self):
        self.meters = defaultdict(SmoothedValue)

    def update(self, **kwargs):
        for k, v in kwargs.items():
            self.meters[k].update(v)

    def __str__(self):
        return "  ".join(f"{name}: {meter.global_avg:.4f}" for name, meter in self.meters.items())

    def log_every(self, iterable, print_freq, header):
        start_time = time.time()
        for i, obj in enumerate(iterable):
            yield obj
            if i % print_freq == 0:
                print(header, f"[{i}/{len(iterable)}]", str(self))
        print(f"{header} Total time: {datetime.timedelta(seconds=int(time.time() - start_time))}")


class ExponentialMovingAverage(torch.optim.swa_utils.AveragedModel):
    def __init__(self, model, decay):
        def ema_avg(avg_model_param, model_param, num_averaged):
            return decay * avg_model_param + (1 - decay) * model_param

        super().__init__(model, "cpu", ema_avg, use_buffers=True)


def mixup(batch):
    images, labels = default_collate(batch)
    target = F.one_hot(labels, 4).float()
    lam = float(torch._sample_dirichlet(torch.tensor([0.2, 0.2]))[0])
    return lam * images + (1 - lam) * images.roll(1, 0), lam * target + (1 - lam) * target.roll(1, 0)


def train_one_epoch(model, criterion, optimizer, data_loader, epoch, args, model_ema, scaler, state):
    model.train()
    metric_logger = MetricLogger()
    for i, (image, target) in metric_logger.log_every(state.batches(data_loader).enumerate(), 2, f"Epoch: [{epoch}]"):
        with torch.autocast("cpu", dtype=torch.bfloat16):
            loss = criterion(model(image), target)
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        if i % args.model_ema_steps == 0:
            model_ema.update_parameters(model)
            if epoch < args.lr_warmup_epochs:
                model_ema.n_averaged.fill_(0)
        metric_logger.update(loss=loss.item(), lr=optimizer.param_groups[0]["lr"])
        state.commit()


def evaluate(model, data_loader):
    model.eval()
    metric_logger = MetricLogger()
    with torch.inference_mode():
        for image, target in metric_logger.log_every(data_loader, 100, "Test:"):
            metric_logger.update(acc1=(model(image).argmax(1) == target).float().mean().item())
    return metric_logger.meters["acc1"].global_avg


def main(args):
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    random.seed(dist.get_rank())
    os.makedirs(args.output_dir, exist_ok=True)
    train, test = Images(160, True), Images(32, False)
    train_sampler = DistributedSampler(train)
    data_loader = DataLoader(train, 8, sampler=train_sampler, num_workers=1, collate_fn=mixup)
    data_loader_test = DataLoader(test, 8, sampler=DistributedSampler(test, shuffle=False))
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Dropout(0.2),
        nn.Linear(8, 4),
    )
    criterion = nn.CrossEntropyLoss(label_smoothing=0.1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=1e-4)
    scaler = torch.amp.GradScaler("cpu", growth_interval=4)
    warmup = torch.optim.lr_scheduler.LinearLR(optimizer, 0.01, total_iters=args.lr_warmup_epochs)
    cosine = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.epochs - args.lr_warmup_epochs)
    lr_scheduler = torch.optim.lr_scheduler.SequentialLR(optimizer, [warmup, cosine], [args.lr_warmup_epochs])
    model = nn.parallel.DistributedDataParallel(model)
    model_without_ddp = model.module
    model_ema = ExponentialMovingAverage(model_without_ddp, 0.9)

    state = phalanx.State(
        model=model, optimizer=optimizer, lr_scheduler=lr_scheduler, model_ema=model_ema, scaler=scaler
    )
    for epoch in state.epochs(args.epochs):
        train_one_epoch(model, criterion, optimizer, data_loader, epoch, args, model_ema, scaler, state)
        lr_scheduler.step()
        print(evaluate(model, data_loader_test), evaluate(model_ema, data_loader_test))
        checkpoint = {
            "model": model_without_ddp.state_dict(),
            "model_ema": model_ema.state_dict(),
            "epoch": epoch,
            "args": args,
        }
        if dist.get_rank() == 0:
            torch.save(checkpoint, os.path.join(args.output_dir, f"model_{epoch}.pth"))
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--lr-warmup-epochs", type=int, default=1)
    parser.add_argument("--model-ema-steps", type=int, default=2)
    parser.add_argument("--output-dir", default="out")
    main(parser.parse_args())
