"""This process's process groups: listing them, their stores and timeouts, and aborting them. All are private."""

import contextlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch.distributed import ProcessGroup, Store, distributed_c10d

from phalanx_train.compat.versions import release

_LEAST_TORCH = 2, 8  # for an abort
_LEAST_NCCL = 2, 26, 2


def existing() -> list[Any]:
    """The process groups that there are now."""
    return list(distributed_c10d._world.pg_map)


def count() -> int:
    """The number of process groups. It builds no list, since the fence asks at each collective."""
    return len(distributed_c10d._world.pg_map)


def store_of(group: ProcessGroup) -> Store:
    """The store of a process group."""
    if hasattr(group, "get_group_store"):
        return group.get_group_store()
    return distributed_c10d._get_process_group_store(group)  # as in torch 2.6


def shortest_timeout() -> float:
    """The shortest timeout of any group, in seconds; 0 if no backend tells."""
    found = []
    for group in existing():
        for device in getattr(group, "_device_types", ()):
            with contextlib.suppress(AttributeError, RuntimeError, TypeError):  # another party's backend
                found.append(group._get_backend(device).options._timeout.total_seconds())
    return min((seconds for seconds in found if seconds > 0), default=0.0)


def abort_obstacle(torch_version: str, nccl_version: tuple[int, ...]) -> str:
    """Why an abort cannot be relied on, or "" if it can. Before torch 2.8 and NCCL 2.26.2 it may hang."""
    if release(torch_version) < _LEAST_TORCH or nccl_version[:3] < _LEAST_NCCL:
        nccl = ".".join(map(str, nccl_version))
        return f"an abort needs torch 2.8 and NCCL 2.26.2, and these are {torch_version} and {nccl}"
    if not hasattr(distributed_c10d, "_abort_process_group"):
        return "this torch lacks torch.distributed.distributed_c10d._abort_process_group"
    return ""


def abort_all() -> None:
    """End the collectives of every group, and forget the groups. It may block, so the caller needs a deadline.

    TORCH_NCCL_ASYNC_ERROR_HANDLING must have been 0 when they were made.
    """
    # torch aborts one after another, but an abort frees memory, which waits for the other groups' kernels.
    with ThreadPoolExecutor(count() or 1, "phalanx-abort") as pool:
        list(pool.map(lambda group: group.abort(), existing()))
    distributed_c10d._abort_process_group(distributed_c10d.GroupMember.WORLD)  # to torch 2.6, None is that group alone


def cpu_backends(groups: Iterable[Any]) -> list[Any]:
    """The groups' backends for the CPU. While one is held, its group is freed without waiting for its threads."""
    cpu = torch.device("cpu")
    return [group._get_backend(cpu) for group in groups if cpu in group._device_types]


def destroy_all() -> None:
    """Destroy every group, so that the next is named as a new process would name it, even after a failed attempt."""
    if distributed_c10d.is_initialized():
        distributed_c10d.destroy_process_group()
    distributed_c10d._world.group_count = 0
