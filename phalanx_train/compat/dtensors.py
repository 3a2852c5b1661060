"""The one module that looks inside a DTensor. Importing that class is slow, so it is known by its methods."""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from phalanx_train.compat import groups

Shards = tuple[int | None, ...]  # for each dimension of a mesh: which of the tensor's it splits, if any


def is_dtensor(value: object) -> bool:
    """Whether the value is a DTensor."""
    return isinstance(value, torch.Tensor) and hasattr(value, "to_local")


def local(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's part of a DTensor; any other tensor itself."""
    whole: Any = tensor
    if not hasattr(whole, "to_local"):
        return tensor
    part: torch.Tensor | None = getattr(whole, "_local_tensor", None)
    return whole.detach().to_local() if part is None else part


def shards_of(tensor: Any) -> Shards:
    """Which of a DTensor's dimensions each dimension of its mesh splits. A Partial one raises `ValueError`."""
    if any(placement.is_partial() for placement in tensor.placements):
        raise ValueError("a DTensor with a Partial placement, which has yet to be reduced")
    return tuple(getattr(placement, "dim", None) for placement in tensor.placements)


def team_of(tensor: Any) -> tuple[int, int]:
    """Identifies a DTensor's mesh in a checkpoint: the lowest rank, and the number of ranks."""
    ranks = tensor.device_mesh.mesh
    return int(ranks.min()), ranks.numel()


def offset_of(tensor: Any) -> tuple[int, ...]:
    """Where this rank's part begins in the whole tensor, as torch.distributed.checkpoint plans it."""
    if not local(tensor).numel():
        return (0,) * len(tensor.shape)
    (chunk,) = tensor.__create_chunk_list__()
    return tuple(chunk.offsets)


class ReplicaGroup(NamedTuple):
    """The ranks that hold the same block of a DTensor: those along a Replicate dimension of its mesh."""

    group: dist.ProcessGroup
    device: torch.device  # on which the group's collectives run. FSDP may have offloaded the tensors themselves
    name: str  # the same on each of its ranks

    @property
    def store(self) -> dist.Store:
        """The store of its process group."""
        return groups.store_of(self.group)


class ReplicaGroups:
    """Finds the replicas of DTensors, and asks each mesh only once."""

    def __init__(self) -> None:
        self._found: dict[object, ReplicaGroup | None] = {}

    def of(self, tensor: Any) -> ReplicaGroup | None:
        """The tensor's replicas. None unless it is a DTensor that exactly one dimension of its mesh replicates.

        With two such dimensions, several groups would hold one block, and might split it in different places.
        """
        if not is_dtensor(tensor):
            return None
        if (key := (tensor.device_mesh, tensor.placements)) not in self._found:
            self._found[key] = _replica_group(*key)
        return self._found[key]


def _replica_group(mesh: Any, placements: Any) -> ReplicaGroup | None:
    dims = [dim for dim, placement in enumerate(placements) if placement.is_replicate() and mesh.size(dim) > 1]
    if len(dims) != 1 or mesh.get_coordinate() is None:
        return None
    try:
        group = mesh.get_group(dims[0])
        ranks = dist.get_process_group_ranks(group)
    except (RuntimeError, LookupError, ValueError):  # a mesh need not have process groups, or they have been destroyed
        return None
    device = torch.empty(0, device=mesh.device_type).device
    return ReplicaGroup(group, device, f"replicas-{device.type}-{min(ranks)}-{max(ranks)}-{len(ranks)}")


def empty_beside(model: Any, shape: tuple[int, ...], dtype: torch.dtype, shards: Shards) -> torch.Tensor | None:
    """An empty DTensor on the mesh of `model`; None if that mesh does not have one dimension for each of `shards`."""
    from torch.distributed import tensor

    if len(shards) != model.device_mesh.ndim:
        return None
    placements = [tensor.Replicate() if dim is None else tensor.Shard(dim) for dim in shards]
    return tensor.empty(shape, dtype=dtype, device_mesh=model.device_mesh, placements=placements)
