"""Which GPU and which CPUs each local rank gets. This is the one module that uses torch's private NUMA names."""

import os

import torch
from torch.distributed.launcher.api import LaunchConfig
from torch.numa import binding

from phalanx_train.errors import UnfitError


def visible_devices(config: LaunchConfig) -> tuple[str, ...]:
    """By local rank, under `--virtual-local-rank`."""
    if not config.virtual_local_rank:
        return ()
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return tuple(map(str, range(config.nproc_per_node)))
    if len(devices := visible.split(",")) < config.nproc_per_node:
        raise UnfitError(f"--virtual-local-rank: CUDA_VISIBLE_DEVICES={visible} has too few GPUs for the workers")
    return tuple(device.strip() for device in devices)


def bound_cpus(config: LaunchConfig) -> tuple[list[int], ...]:
    """By local rank, under `--numa-binding`."""
    if not (numa := config.numa_options):
        return ()
    try:
        if (gpus := torch.cuda.device_count()) < config.nproc_per_node:
            raise RuntimeError(f"it binds each worker near its GPU, and there are {gpus} for {config.nproc_per_node}")
        choose = binding._get_validated_logical_cpus_to_bind_to
        return tuple(sorted(choose(gpu_index=index, numa_options=numa)) for index in range(config.nproc_per_node))
    except (RuntimeError, OSError, ValueError) as error:
        if numa.should_fall_back_if_binding_fails:
            return ()
        raise UnfitError(f"--numa-binding cannot work here: {error}") from None
