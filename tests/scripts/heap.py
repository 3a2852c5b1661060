"""Prints how many of a restored optimizer's tensors lie below a step's gradients, and the MiB that the room took."""

import psutil
import torch

from phalanx_train.worker.restore.load import room_for_a_step

layers = [torch.nn.Linear(512, 512, bias=False) for _ in range(16)]
optimizer = torch.optim.SGD([*(each.weight for each in layers), *torch.nn.LazyLinear(1).parameters()])
before = psutil.Process().memory_info().rss
with room_for_a_step([optimizer]):
    taken = psutil.Process().memory_info().rss - before
    state = [torch.empty_like(each.weight) for each in layers]
torch.nn.Sequential(*layers)(torch.ones(1, 512)).sum().backward()
highest = max(each.weight.grad.data_ptr() for each in layers)
print(sum(each.data_ptr() < highest for each in state), taken >> 20)
