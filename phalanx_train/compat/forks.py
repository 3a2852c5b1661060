"""Whether a fork of this process could still use CUDA."""

import contextlib
import os
from pathlib import Path

import torch

_DRIVERS = ("/dev/nvidiactl", "/dev/dxg", "/dev/kfd")  # NVIDIA's, WSL's and AMD's


def has_started_cuda() -> bool:
    """Whether this process has started the CUDA driver, so that a fork of it could not use a GPU.

    Counting the GPUs through the runtime starts the driver too, and torch tells of that only in a fork.
    """
    if (child := os.fork()) == 0:
        is_bad_fork = False
        try:
            # It says so even where there was no driver to start, and then a fork has lost nothing.
            is_bad_fork = torch.cuda._is_in_bad_fork() and _has_gpus()
        finally:
            os._exit(is_bad_fork)
    _, status = os.waitpid(child, 0)
    return bool(os.waitstatus_to_exitcode(status) or holds_cuda())


def holds_cuda() -> bool:
    """`has_started_cuda`, as far as it can be told without a fork."""
    return torch.cuda.is_initialized() or _holds_the_driver()


def _has_gpus() -> bool:
    return any(map(os.path.exists, _DRIVERS)) or torch.cuda.device_count() > 0


def _holds_the_driver() -> bool:
    """Whether the driver's device is open, as when a library has started it without torch. NVML may open it too."""
    for link in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            if os.readlink(link).startswith("/dev/nvidia-uvm"):
                return True
    return False
