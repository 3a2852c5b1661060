"""Two transformer layers under `torch.compile`, with inductor."""

import torch
from torch import nn


def network():
    layers = (nn.TransformerEncoderLayer(128, 4, 512, batch_first=True) for _ in range(2))
    return torch.compile(nn.Sequential(*layers, nn.Linear(128, 16)))


def loss_of(model, device="cpu"):
    return model(torch.randn(8, 32, 128)).square().mean()
