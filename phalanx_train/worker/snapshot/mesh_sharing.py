"""Stores once what the replicas of a DTensor keep identical, as under HSDP.

The ranks along a mesh's Replicate dimension hold the same block of the tensor, and each saves some of its rows. Those
are ordinary pieces, so a reader needs to know nothing of this.
"""

import time
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch
import torch.distributed as dist
import xxhash

from phalanx_train.compat.dtensors import ReplicaGroup, ReplicaGroups, local
from phalanx_train.shards.gather import ChunkRequest, Shard
from phalanx_train.shards.layout import ChunkMetadata, TensorMetadata, split_rows
from phalanx_train.worker.contents.tensors import is_plain
from phalanx_train.worker.snapshot import sharing

_MAX_DIGESTS = 8  # for a group: each costs a request to the store, and a flat state dict has a name for each tensor
_RESTORE_TIMEOUT = 600.0  # seconds to wait for a replica, whose shard may be on its way from another node


class Comparison(NamedTuple):
    """What the replicas have found at one snapshot."""

    shared: dict[str, ReplicaGroup]  # the tensors to store once, by path
    drops: bool  # the snapshot must not be taken, since `shared` is not confirmed
    seconds: float  # that the digests took


class MeshSharing:
    """Finds out, at each snapshot, which DTensors are the same on all of their replicas."""

    def __init__(self) -> None:
        self._groups = ReplicaGroups()
        self._comparisons: dict[ReplicaGroup, sharing.ReplicaComparison] = {}
        self._was_late = False

    def candidates(self, tensors: Mapping[str, torch.Tensor]) -> dict[str, ReplicaGroup]:
        """The tensors that should be the same on several ranks, by path, each with the group of those ranks."""
        return _replicated(self._groups, tensors)

    def compare(
        self,
        step: int,
        tensors: Mapping[str, torch.Tensor],
        candidates: Mapping[str, ReplicaGroup],
        timeout: float,
        may_drop: bool,
    ) -> Comparison:
        """Compare the candidates with the other replicas', through the store. Call it at most once for a step.

        A snapshot for which a replica is late cannot be left for the next step, as under DDP, since the mesh's other
        groups have taken it. It is dropped if it `may_drop`, because each replica's own copy would take many times the
        memory. If a replica is late again, each stores all it has.
        """
        shared: dict[str, ReplicaGroup] = {}
        late, seconds = False, 0.0
        for replicas, paths in _by_group(candidates):
            started = time.perf_counter()
            kinds = _kinds(paths)
            digests = [sharing.digest({path: local(tensors[path]) for path in kind}) for kind in kinds]
            seconds += time.perf_counter() - started
            if replicas not in self._comparisons:
                self._comparisons[replicas] = sharing.ReplicaComparison(replicas, replicas.name)
            same = self._comparisons[replicas].run(step, digests, timeout)
            late |= same is None
            for kind, agreed in zip(kinds, same or (), strict=False):
                shared |= dict.fromkeys(kind if agreed else (), replicas)
        drops, self._was_late = late and may_drop and not self._was_late, late
        return Comparison(dict(candidates) if drops else shared, drops, seconds)


def own_pieces(
    shared: Mapping[str, ReplicaGroup], wholes: Mapping[str, TensorMetadata], blocks: Mapping[str, ChunkMetadata]
) -> dict[str, ChunkMetadata]:
    """The pieces that this rank saves of the `blocks` that it holds: all of each, or its share of a `shared` one."""
    pieces = {path: block for path, block in blocks.items() if path not in shared}
    for replicas, paths in _by_group(shared):
        share = _deal(replicas, paths, wholes, blocks)[replicas.group.rank()]
        pieces |= {path: part.inside(blocks[path]) for path, part in share.items()}
    return pieces


@torch.no_grad()
def exchange(home: Shard, tensors: Mapping[str, torch.Tensor], wants: Mapping[str, ChunkRequest]) -> set[str]:
    """Fill the requests for DTensors that their replicas saved between them, and return the paths of those.

    Each broadcasts its share, so that none has to fetch the others' shards. Every replica calls this. It fills nothing
    if the mesh has changed since the checkpoint.
    """
    wholes, pieces = home.layout.tensors, home.layout.pieces
    blocks = {path: want.piece for path, want in wants.items()}
    alike = {path: tensors[path] for path, want in wants.items() if want.into.dtype == wholes[path].torch_dtype}
    filled: set[str] = set()
    for replicas, paths in _by_group(_replicated(ReplicaGroups(), alike)):
        paths.sort()
        lacks = [pieces.get(path) != blocks[path] for path in paths]
        if not _all_come(replicas, [(path, wholes[path], blocks[path]) for path in paths], any(lacks)):
            continue
        split = [path for path, is_split in zip(paths, _on_any_rank(replicas, lacks), strict=True) if is_split]
        dealt = _deal(replicas, split, wholes, blocks)
        expected = {path: part.inside(blocks[path]) for path, part in dealt[replicas.group.rank()].items()}
        if not any(_on_any_rank(replicas, [expected != {path: pieces[path] for path in split if path in pieces}])):
            sharing.assemble(replicas, dealt, home.views, {path: wants[path].into for path in split})
            filled.update(split)
    return filled


def _replicated(groups: ReplicaGroups, tensors: Mapping[str, torch.Tensor]) -> dict[str, ReplicaGroup]:
    return {
        path: replicas
        for path, tensor in tensors.items()
        if (replicas := groups.of(tensor)) and is_plain(part := local(tensor))
        if part.dim() and part.numel() and not part.is_meta
    }


def _by_group(tensors: Mapping[str, ReplicaGroup]) -> list[tuple[ReplicaGroup, list[str]]]:
    """Each group with its paths. The order is the same on every rank, so no two groups wait for each other."""
    paths = defaultdict(list)
    for path, replicas in tensors.items():
        paths[replicas].append(path)
    return sorted(paths.items(), key=lambda item: item[0].name)


def _kinds(paths: Iterable[str]) -> list[list[str]]:
    """The paths in lists that are each compared as one: a list for each object, so that one may differ alone."""
    indices: dict[str, int] = {}
    kinds = defaultdict(list)
    for path in paths:
        kinds[indices.setdefault(path.partition("/")[0], len(indices)) % _MAX_DIGESTS].append(path)
    return list(kinds.values())


def _deal(
    replicas: ReplicaGroup, paths: list[str], wholes: Mapping[str, TensorMetadata], blocks: Mapping[str, ChunkMetadata]
) -> list[dict[str, ChunkMetadata]]:
    """Each replica's share of the blocks, with offsets counted from each block's own."""
    held = {path: TensorMetadata(wholes[path].dtype, blocks[path].shape) for path in paths}
    return split_rows(held, replicas.group.size())


def _all_come(replicas: ReplicaGroup, wanted: object, lacks_some: bool) -> bool:
    """Whether every replica wants the same and lacks some of it, so that all will join the collectives.

    It asks through the store, where a rank that has all it wants need not wait.
    """
    loads = replicas.store.add(f"phalanx/{replicas.name}/loads/{replicas.group.rank()}", 1)
    digest = xxhash.xxh3_64_intdigest(repr((wanted, lacks_some)).encode())
    comparison = sharing.ReplicaComparison(replicas, f"{replicas.name}/load")
    return comparison.run(loads, [digest], _RESTORE_TIMEOUT if lacks_some else 0) == [True] and lacks_some


def _on_any_rank(replicas: ReplicaGroup, flags: list[bool]) -> list[bool]:
    """For each flag, whether any replica has it set. A collective."""
    found = torch.tensor(flags, dtype=torch.int32, device=replicas.device)
    dist.all_reduce(found, dist.ReduceOp.MAX, replicas.group)
    return found.bool().tolist()
