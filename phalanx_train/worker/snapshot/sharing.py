"""Stores once what a data-parallel group keeps identical: each rank saves a share, and gets the rest back."""

import ctypes
import time
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Protocol

import torch
import torch.distributed as dist
import xxhash

from phalanx_train.compat.ddp import Wrapper
from phalanx_train.compat.dtensors import is_dtensor
from phalanx_train.errors import StateError
from phalanx_train.shards.layout import ChunkMetadata, TensorMetadata, split_rows, view_as
from phalanx_train.worker.contents.tensors import is_flat_in_ram
from phalanx_train.worker.contents.weights import address
from phalanx_train.worker.progress import fence
from phalanx_train.worker.snapshot import checksums

_BATCH_BYTES = 16 << 20
_SMALL_BYTES = 1 << 20  # from here up, staging a tensor costs more than a collective of its own
_IN_FLIGHT = 8
_DIGEST_RANGE = 1 << 44  # so that the sum of half a million fits the store's 63 bits
_LATE = "late"


class Replicas(Protocol):
    """Ranks that keep some tensors identical: a DDP wrapper's, or the replicas of a DTensor."""

    @property
    def group(self) -> dist.ProcessGroup:
        """Their process group."""

    @property
    def store(self) -> dist.Store:
        """That group's store."""

    @property
    def device(self) -> torch.device:
        """The device on which that group's collectives run."""


def candidates(
    wrapper: Wrapper, optimizers: Iterable[torch.optim.Optimizer], tensors: Mapping[str, torch.Tensor]
) -> list[list[str]]:
    """The paths of the tensors that should be identical across the group, in lists that are each compared as one."""
    kinds = wrapper.identical(optimizers)
    kind_of = {address(tensor): index for index, kind in enumerate(kinds) for tensor in kind}
    paths: list[list[str]] = [[] for _ in kinds]
    for path, tensor in tensors.items():
        if tensor.dim() and not is_dtensor(tensor) and (at := address(tensor)) and at in kind_of:
            paths[kind_of[at]].append(path)
    return paths


class ReplicaComparison:
    """Finds out, at a snapshot, which digests are the same on every rank of a group.

    It goes through the group's store, since a collective would hang, or abort, if a rank had finished or were idle.
    """

    def __init__(self, replicas: Replicas, name: str) -> None:
        self._store, self._size, self._name = replicas.store, replicas.group.size(), name
        self._keys: list[str] = []  # of earlier comparisons
        self._missed: str | None = None  # the last comparison's count key, if a rank was not in time for it

    def run(self, step: int, digests: list[int], timeout: float, again: bool = False) -> list[bool] | None:
        """For each digest, whether every rank has the same.

        None, on every rank alike, if one of them did not come in time. They may then try `again`, once.
        """
        store, prefix = self._store, f"phalanx/{self._name}/{step}{'+' if again else ''}"
        count, verdict, sums = f"{prefix}/count", f"{prefix}/verdict", [f"{prefix}/{i}" for i in range(len(digests))]
        digests = [digest % _DIGEST_RANGE for digest in digests]
        for key, digest in zip(sums, digests, strict=True):
            store.add(key, digest)
        if store.add(count, 1) == self._size:
            same = (store.add(key, 0) == self._size * digest for key, digest in zip(sums, digests, strict=True))
            answer = store.compare_set(verdict, "", "".join(str(int(each)) for each in same)).decode()
            for key in self._keys:
                store.delete_key(key)
            self._keys.clear()
        else:
            if self._missed and not again and store.add(self._missed, 0) < self._size:  # it has still not come
                timeout = 0
            began = time.monotonic()
            while not store.check([verdict]) and (waited := time.monotonic() - began) < timeout:
                time.sleep(min(waited / 10 + 5e-4, 0.05))  # the store's own wait logs a warning when it times out
                fence.check()
            answer = store.compare_set(verdict, "", _LATE).decode()
        if answer != _LATE:
            self._keys.clear()  # the last to come has deleted them
        self._keys += [count, verdict, *sums]
        self._missed = count if answer == _LATE else None
        return None if answer == _LATE else [each == "1" for each in answer]


def digest(tensors: Mapping[str, torch.Tensor]) -> int:
    """A digest of the tensors' names, shapes, dtypes and bits. A GPU's tensors are read on the GPU."""
    whole = xxhash.xxh3_64(repr([(path, each.shape, each.dtype) for path, each in tensors.items()]).encode())
    for tensor in tensors.values():
        if is_flat_in_ram(tensor):  # the views below would take a fifth of the time, for tensors of ordinary size
            whole.update((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr()))
        elif tensor.is_cpu:
            flat = tensor.detach().resolve_conj().resolve_neg().reshape(-1).contiguous()
            whole.update(flat.view(torch.uint8).numpy().data)
    if sums := checksums.of(each for each in tensors.values() if not each.is_cpu):
        whole.update(torch.cat([each.to(sums[0].device) for each in sums]).cpu().numpy().data)
    return whole.intdigest()


def shares(wrapper: Wrapper, group: int, tensors: Mapping[str, TensorMetadata]) -> list[dict[str, ChunkMetadata]]:
    """Each rank's pieces of the tensors that are stored once for `group`."""
    return split_rows({path: whole for path, whole in tensors.items() if whole.group == group}, wrapper.group.size())


def assemble(
    replicas: Replicas,
    dealt: list[dict[str, ChunkMetadata]],
    mine: Mapping[str, torch.Tensor],
    targets: Mapping[str, torch.Tensor],
) -> None:
    """Fill `targets` from every rank's share, of which this rank has `mine`. A collective."""
    if not all(_agreed(replicas, [xxhash.xxh3_64_intdigest(repr(dealt).encode())])):
        raise StateError("the ranks of a DDP group saved different sets of tensors, so the checkpoint is unusable")
    in_flight: deque[dist.Work] = deque()
    for rank, share in enumerate(dealt):
        for batch in _batches({path: piece.within(targets[path]) for path, piece in share.items()}):
            first = next(iter(batch.values()))
            in_place = len(batch) == 1 and first.is_contiguous() and first.device == replicas.device
            size = sum(place.nbytes for place in batch.values())
            staging = (
                first.view(-1).view(torch.uint8)
                if in_place
                else torch.empty(size, dtype=torch.uint8, device=replicas.device)
            )
            staged, start = {}, 0
            for path, place in batch.items():
                staged[path] = view_as(staging[start:], place.dtype, tuple(place.shape))
                start += place.nbytes
                if rank == replicas.group.rank():
                    staged[path].copy_(mine[path])
            if in_place:
                in_flight.append(dist.broadcast(staging, group=replicas.group, group_src=rank, async_op=True))
                if len(in_flight) > _IN_FLIGHT:
                    in_flight.popleft().wait()
            else:
                dist.broadcast(staging, group=replicas.group, group_src=rank)
                for path, place in batch.items():
                    place.copy_(staged[path])
    for work in in_flight:
        work.wait()


def _batches(places: Mapping[str, torch.Tensor]) -> Iterator[dict[str, torch.Tensor]]:
    """Group small tensors, to be broadcast together, in batches so small that the state is never copied whole."""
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


def _agreed(replicas: Replicas, values: list[int]) -> list[bool]:
    """For each value, whether every rank has the same: whether the greatest is also the least."""
    mine = torch.tensor([value >> 1 for value in values], device=replicas.device)
    extremes = torch.stack([mine, -mine])
    dist.all_reduce(extremes, dist.ReduceOp.MAX, replicas.group)
    return (extremes[0] == -extremes[1]).tolist()
