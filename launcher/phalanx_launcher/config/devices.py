"""Which GPU and which CPUs each local rank gets."""

import os

import torch

from phalanx_train.compat.torchrun import Config, cpus_near
from phalanx_train.errors import UnfitError


def visible_devices(config: Config) -> tuple[str, ...]:
    """By local rank, under `--virtual-local-rank`."""
    if not config.virtual_local_rank:
        return ()
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return tuple(map(str, range(config.nproc_per_node)))
    if len(devices := visible.split(",")) < config.nproc_per_node:
        raise UnfitError(f"--virtual-local-rank: CUDA_VISIBLE_DEVICES={visible} has too few GPUs for the workers")
    return tuple(device.strip() for device in devices)


def bound_cpus(config: Config) -> tuple[list[int], ...]:
    """By local rank, under `--numa-binding`."""
    if not (numa := config.numa_options):
        return ()
    try:
        if (gpus := torch.cuda.device_count()) < config.nproc_per_node:
            raise RuntimeError(f"it binds each worker near its GPU, and there are {gpus} for {config.nproc_per_node}")
        return tuple(cpus_near(index, numa) for index in range(config.nproc_per_node))
    except (RuntimeError, OSError, ValueError) as error:
        if numa.should_fall_back_if_binding_fails:
            return ()
        raise UnfitError(f"--numa-binding cannot work here: {error}") from None
