"""DDPM in a Trainer class: an EMA copy that starts late, an endless loader, accumulation, and samples now and then."""

import copy
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import phalanx_train as phalanx


class EMA:
    def __init__(self, beta):
        self.beta = beta
        self.step = 0

    def step_ema(self, ema_model, model, step_start_ema=6):
        if self.step < step_start_ema:
            ema_model.load_state_dict(model.state_dict())
        else:
            for current, average in zip(model.parameters(), ema_model.parameters(), strict=True):
                average.data = average.data * self.beta + (1 - self.beta) * current.data
        self.step += 1


class Diffusion(nn.Module):
    def __init__(self, timesteps=10):
        super().__init__()
        self.timesteps = timesteps
        self.time = nn.Embedding(timesteps, 4)
        self.net = nn.Sequential(nn.Linear(8, 32), nn.SiLU(), nn.Dropout(0.1), nn.Linear(32, 4))
        self.register_buffer("betas", torch.linspace(1e-4, 0.2, timesteps))
        self.register_buffer("alphas_cumprod", (1 - self.betas).cumprod(0), persistent=False)

    def eps(self, x, t):
        return self.net(torch.cat([x, self.time(t)], 1))

    def forward(self, x):
        t, noise = torch.randint(self.timesteps, (len(x),)), torch.randn_like(x)
        a = self.alphas_cumprod[t, None]
        return F.mse_loss(self.eps(a.sqrt() * x + (1 - a).sqrt() * noise, t), noise)

    @torch.inference_mode()
    def sample(self, n):
        x = torch.randn(n, 4)
        for t in reversed(range(self.timesteps)):
            x = x - self.betas[t] * self.eps(x, torch.full((n,), t)) + self.betas[t].sqrt() * torch.randn_like(x)
        return x


class Trainer:
    def __init__(self, diffusion, dataset, train_num_steps=24, gradient_accumulate_every=2, save_and_sample_every=8):
        self.model = nn.parallel.DistributedDataParallel(diffusion)
        self.ema = EMA(0.9)
        self.ema_model = copy.deepcopy(diffusion).eval().requires_grad_(False)
        self.opt = torch.optim.Adam(diffusion.parameters(), lr=1e-2)
        self.train_num_steps = train_num_steps
        self.gradient_accumulate_every = gradient_accumulate_every
        self.save_and_sample_every = save_and_sample_every
        self.results_folder = Path("results")
        self.results_folder.mkdir(exist_ok=True)
        self.state = phalanx.State(model=self.model, opt=self.opt, ema_model=self.ema_model, ema=vars(self.ema))
        self.dl = self.cycle(DataLoader(dataset, batch_size=4, sampler=DistributedSampler(dataset)))

    def cycle(self, dl):
        while True:
            yield from self.state.batches(dl)

    def train(self):
        while self.state.step < self.train_num_steps:
            total_loss = 0.0
            for _ in range(self.gradient_accumulate_every):
                (data,) = next(self.dl)
                loss = self.model(data) / self.gradient_accumulate_every
                total_loss += loss.item()
                loss.backward()
            nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
            self.opt.step()
            self.opt.zero_grad()
            self.ema.step_ema(self.ema_model, self.model.module)
            self.state.commit()
            if dist.get_rank() == 0 and self.state.step % self.save_and_sample_every == 0:
                milestone = self.state.step // self.save_and_sample_every
                print(f"loss: {total_loss:.4f}")
                torch.save(self.ema_model.sample(4), self.results_folder / f"sample-{milestone}.pt")
                torch.save(self.ema_model.state_dict(), self.results_folder / f"model-{milestone}.pt")


dist.init_process_group("gloo")
torch.manual_seed(0)
points = TensorDataset(torch.randn(80, 4))
torch.manual_seed(1 + dist.get_rank())
Trainer(Diffusion(), points).train()
dist.destroy_process_group()
