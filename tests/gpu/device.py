"""The device that these tests run on: `cpu`, unless TEST_DEVICE says `cuda`."""

import os
import sys

import pytest
import torch

DEVICE = os.environ.get("TEST_DEVICE", "cpu")
needs_cuda = pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")
needs_a_device = pytest.mark.skipif("TEST_DEVICE" not in os.environ, reason="other tests cover this on the CPU")


def describe():
    """It ends the process if the device is not there."""
    versions = f"torch {torch.__version__}, Python {sys.version.split()[0]}"
    if DEVICE == "cpu":
        return f"device: the CPU, with Gloo, and threads in place of CUDA's streams ({versions})"
    if DEVICE != "cuda":
        sys.exit(f"error: the device must be cuda or cpu, not {DEVICE!r}")
    if not (torch.cuda.is_available() and torch.distributed.is_nccl_available()):
        sys.exit(f"error: no GPU with NCCL is available ({versions}); give DEVICE=cpu to run on the CPU")
    nccl = ".".join(map(str, torch.cuda.nccl.version()))
    return f"device: {torch.cuda.get_device_name(0)}, with NCCL {nccl} ({versions})"


if __name__ == "__main__":
    print(describe())
