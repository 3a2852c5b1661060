"""The one module that looks inside a DTensor. Importing that class is slow, so it is known by its methods."""

from typing import Any

import torch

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


def empty_beside(model: Any, shape: tuple[int, ...], dtype: torch.dtype, shards: Shards) -> torch.Tensor | None:
    """An empty DTensor on the mesh of `model`; None if that mesh does not have one dimension for each of `shards`."""
    from torch.distributed import tensor

    if len(shards) != model.device_mesh.ndim:
        return None
    placements = [tensor.Replicate() if dim is None else tensor.Shard(dim) for dim in shards]
    return tensor.empty(shape, dtype=dtype, device_mesh=model.device_mesh, placements=placements)
