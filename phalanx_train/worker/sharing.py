"""Stores once what a data-parallel group keeps identical: each rank saves a share, and gets the rest back."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping

import torch
import torch.distributed as dist
import xxhash

from phalanx_train.checkpoint.dtensors import is_dtensor
from phalanx_train.checkpoint.shard import Piece, Whole, deal, view_as
from phalanx_train.errors import StateError
from phalanx_train.worker.ddp import Wrapper

_BATCH_BYTES = 16 << 20
_SMALL_BYTES = 1 << 20  # from here up, staging a tensor costs more than a collective of its own
_IN_FLIGHT = 8


def confirm(wrapper: Wrapper, objects: Iterable[object], tensors: Mapping[str, torch.Tensor]) -> list[str]:
    """The paths of the tensors that should be identical across the group, and are. A collective."""
    if wrapper.group.size() == 1:
        return []
    expected = {_identity(tensor) for tensor in wrapper.identical(objects)} - {()}
    paths = [path for path, t in tensors.items() if t.dim() and t.numel() and _identity(t) in expected]
    signature = repr([(path, tensors[path].shape, tensors[path].dtype) for path in paths])
    if not all(_agreed(wrapper, [xxhash.xxh3_64_intdigest(signature.encode())])) or not paths:
        return []
    same = _agreed(wrapper, [_checksum(tensors[path]) for path in paths])
    return [path for path, agreed in zip(paths, same, strict=True) if agreed]


def shares(wrapper: Wrapper, group: int, tensors: Mapping[str, Whole]) -> list[dict[str, Piece]]:
    """Each rank's pieces of the tensors that are stored once for `group`."""
    return deal({path: whole for path, whole in tensors.items() if whole.group == group}, wrapper.group.size())


def assemble(
    wrapper: Wrapper,
    dealt: list[dict[str, Piece]],
    mine: Mapping[str, torch.Tensor],
    targets: Mapping[str, torch.Tensor],
) -> None:
    """Fill `targets` from every rank's share, of which this rank has `mine`. A collective."""
    if not all(_agreed(wrapper, [xxhash.xxh3_64_intdigest(repr(dealt).encode())])):
        raise StateError("the ranks of a DDP group saved different sets of tensors, so the checkpoint is unusable")
    flying: deque[dist.Work] = deque()
    for rank, share in enumerate(dealt):
        for batch in _batches({path: piece.within(targets[path]) for path, piece in share.items()}):
            first = next(iter(batch.values()))
            in_place = len(batch) == 1 and first.is_contiguous() and first.device == wrapper.device
            size = sum(place.nbytes for place in batch.values())
            staging = (
                first.view(-1).view(torch.uint8)
                if in_place
                else torch.empty(size, dtype=torch.uint8, device=wrapper.device)
            )
            staged, start = {}, 0
            for path, place in batch.items():
                staged[path] = view_as(staging[start:], place.dtype, tuple(place.shape))
                start += place.nbytes
                if rank == wrapper.group.rank():
                    staged[path].copy_(mine[path])
            if in_place:
                flying.append(dist.broadcast(staging, group=wrapper.group, group_src=rank, async_op=True))
                if len(flying) > _IN_FLIGHT:
                    flying.popleft().wait()
            else:
                dist.broadcast(staging, group=wrapper.group, group_src=rank)
                for path, place in batch.items():
                    place.copy_(staged[path])
    for work in flying:
        work.wait()


def _batches(places: Mapping[str, torch.Tensor]) -> Iterator[dict[str, torch.Tensor]]:
    """Small tensors travel together, and no second copy of the state is made for that."""
    batch: dict[str, torch.Tensor] = {}
    size = 0
    for path, place in places.items():
        if place.nbytes >= _SMALL_BYTES:
            yield {path: place}
            continue
        if batch and size + place.nbytes > _BATCH_BYTES:
            yield batch
            batch, size = {}, 0
        batch[path], size = place, size + place.nbytes
    if batch:
        yield batch


def _identity(tensor: torch.Tensor) -> tuple[object, ...]:
    return (
        (tensor.data_ptr(), tensor.shape, tensor.dtype)
        if tensor.layout is torch.strided and not is_dtensor(tensor)
        else ()
    )


def _checksum(tensor: torch.Tensor) -> int:
    return xxhash.xxh3_64_intdigest(tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy().data)


def _agreed(wrapper: Wrapper, checksums: list[int]) -> list[bool]:
    """For each checksum, whether every rank has the same: whether the greatest is also the least."""
    mine = torch.tensor([checksum >> 1 for checksum in checksums], device=wrapper.device)
    extremes = torch.stack([mine, -mine])
    dist.all_reduce(extremes, dist.ReduceOp.MAX, wrapper.group)
    return (extremes[0] == -extremes[1]).tolist()
