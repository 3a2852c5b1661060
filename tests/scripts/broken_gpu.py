"""Faults of a GPU, for in_place.py. Without one, torch's answers are replaced by those that it would give."""

import time
from types import SimpleNamespace

import torch
from probe import point

from phalanx_train.compat import cuda


def break_for_good(device):
    """Leave a sticky error, which the next synchronization raises."""
    if device == "cuda":
        torch.zeros(1, device=device)[torch.tensor([5], device=device)]
        return

    def synchronize():
        raise RuntimeError("CUDA error: device-side assert triggered")

    torch.cuda.is_initialized, torch.cuda.synchronize = lambda: True, synchronize


def block_on_old_nccl():
    """Wait for ever, as for a kernel of a group that cannot be aborted."""
    cuda.nccl_backends, cuda.abort_obstacle = lambda: [SimpleNamespace()], lambda: "its NCCL is too old"
    point("blocked")
    time.sleep(9999)


def fail_a_group():
    """Wait for ever, as for a kernel of a group in which the watchdog has found an error."""
    cuda.nccl_backends = lambda: [SimpleNamespace(get_error=lambda: SimpleNamespace(name="COMM_ERROR"))]
    time.sleep(9999)
