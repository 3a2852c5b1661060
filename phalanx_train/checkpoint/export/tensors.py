"""Joins whole tensors from the pieces that the ranks have saved."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import torch

from phalanx_train.errors import StateError
from phalanx_train.shards.gather import ChunkRequest, Shards, gather, same
from phalanx_train.shards.layout import ChunkMetadata, TensorMetadata


class Source(NamedTuple):
    """Where one pipeline stage has saved a tensor."""

    ranks: tuple[int, ...]  # the first has it in its state, and the others may have pieces of it
    path: str
    whole: TensorMetadata
    is_partitioned: bool = False  # by ZeRO 3: each rank's tensor is the next part of the flattened whole, padded


class Tensors:
    """The tensors of an export, by key. None is read before it is asked for."""

    def __init__(self, shards: Shards) -> None:
        self._shards = shards
        self._sources: dict[str, list[Source]] = {}
        self.wholes: dict[str, TensorMetadata] = {}

    def add(self, key: str, source: Source) -> None:
        """Add a tensor. If several stages have one under this key, all must be equal when it is read."""
        self._sources.setdefault(key, []).append(source)
        self.wholes.setdefault(key, source.whole)

    def renamed(self, keys: Mapping[str, str]) -> "Tensors":
        """Some of the tensors, under new keys. `keys` gives the old key for each new one."""
        chosen = Tensors(self._shards)
        for new, old in keys.items():
            for source in self._sources[old]:
                chosen.add(new, source)
        return chosen

    def split(self, limit: int) -> list[list[str]]:
        """The keys, in order, in groups of up to `limit` bytes. A larger tensor is a group by itself."""
        groups: list[list[str]] = [[]]
        size = 0
        for key, whole in self.wholes.items():
            if groups[-1] and size + whole.nbytes > limit:
                groups.append([])
                size = 0
            groups[-1].append(key)
            size += whole.nbytes
        return groups

    def read(self, keys: Iterable[str]) -> dict[str, torch.Tensor]:
        """These tensors, each in memory of its own."""
        tensors = {key: _empty(self.wholes[key]) for key in keys}
        self.fill(tensors)
        return tensors

    def fill(self, targets: Mapping[str, torch.Tensor]) -> None:
        """Copy each key's tensor into its target."""
        self._join((self._sources[key][0], target) for key, target in targets.items())
        for key, target in targets.items():
            for source in self._sources[key][1:]:
                self._join([(source, other := _empty(source.whole))])
                if not same(target, other):
                    raise StateError(f"two pipeline stages have different tensors named {key}; choose one with --ranks")

    def _join(self, pairs: Iterable[tuple[Source, torch.Tensor]]) -> None:
        wants: dict[tuple[int, ...], dict[str, ChunkRequest]] = defaultdict(dict)
        ties = []
        for source, target in pairs:
            if source.is_partitioned:
                self._concatenate(source, target.view(-1))
            elif first := wants[source.ranks].get(source.path):
                ties.append((target, first.into))
            else:
                wants[source.ranks][source.path] = ChunkRequest(ChunkMetadata.of(source.whole), target)
        for ranks, requests in wants.items():
            gather(requests, self._shards.shard(ranks[0]), ranks[1:], self._shards)
        for target, original in ties:
            target.copy_(original)

    def _concatenate(self, source: Source, flat: torch.Tensor) -> None:
        filled, size = 0, math.prod(source.whole.shape)
        for part in self._parts(source):
            if filled < size:
                flat[filled : filled + part.numel()].copy_(part.view(-1)[: size - filled])
                filled += part.numel()
        if filled < size:
            raise StateError(f"the checkpoint's shards do not cover {source.path}")

    def _parts(self, source: Source) -> Iterator[torch.Tensor]:
        for expected, rank in enumerate(source.ranks):
            if rank == expected and source.path in (views := self._shards.shard(rank).views):
                yield views[source.path]
            else:
                return


def _empty(whole: TensorMetadata) -> torch.Tensor:
    return torch.empty(whole.shape, dtype=whole.torch_dtype)
