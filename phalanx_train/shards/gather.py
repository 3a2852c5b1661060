"""Fills parts of tensors from the shards that have them, however the checkpoint was split."""

import math
import mmap
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import torch

from phalanx_train.errors import StateError
from phalanx_train.shards.layout import OWN, ChunkMetadata, ShardLayout, TensorMetadata
from phalanx_train.shards.tree import unflatten


class SavedTensor(NamedTuple):
    """Stands for a tensor in a shard's outline."""

    path: str
    whole: TensorMetadata


class Shard:
    """A shard that is mapped for reading."""

    def __init__(self, fd: int) -> None:
        self._memory = memoryview(mmap.mmap(fd, 0, access=mmap.ACCESS_COPY))  # writes do not reach the vault's copy
        self.layout = ShardLayout.read(self._memory)

    @cached_property
    def views(self) -> dict[str, torch.Tensor]:
        """Its pieces by path, as tensors over the mapped memory."""
        return self.layout.views(self._memory)

    @cached_property
    def own(self) -> Any:
        """What Phalanx saved for itself."""
        return self.held(OWN)[OWN]

    def held(self, only: str | None = None) -> dict[str, Any]:
        """The state, with this shard's pieces for its tensors, and None where it has none."""
        return self.state(dict.fromkeys(self.layout.tensors) | self.views, only=only)

    def state(
        self,
        tensors: Mapping[str, object],
        function: Callable[[str, str], object] | None = None,
        only: str | None = None,
    ) -> dict[str, Any]:
        """The state, with `tensors[path]` in each tensor's place. The other arguments are `unflatten`'s."""
        try:
            return unflatten(self._tree(), tensors.__getitem__, function, only)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise StateError(f"the shard is not a Phalanx shard ({error!r})") from None

    def outline(self) -> dict[str, Any]:
        """The state, with a `SavedTensor` in each tensor's place."""
        return self.state({path: SavedTensor(path, whole) for path, whole in self.layout.tensors.items()})

    def _tree(self) -> memoryview:
        return self.layout.tree(self._memory)


class Shards(Protocol):
    """The shards of one checkpoint."""

    def shard(self, rank: int) -> Shard:
        """One rank's shard, checked against its checksum."""

    def layout(self, rank: int) -> ShardLayout:
        """One rank's layout. It is cheaper to get than the shard, but is not checked."""


class ChunkRequest(NamedTuple):
    """A piece of a tensor that is wanted, and where to copy it."""

    piece: ChunkMetadata
    into: torch.Tensor  # of the piece's shape


@torch.no_grad()
def gather(wants: Mapping[str, ChunkRequest], home: Shard, others: Collection[int], shards: Shards) -> None:
    """Fill each request: from `home`, and the rest from the first of `others` that has it, one shard at a time."""
    filled: dict[str, set[ChunkMetadata]] = {path: set() for path, want in wants.items() if want.into.numel()}

    def offers(layout: ShardLayout) -> Iterator[tuple[str, ChunkMetadata]]:
        for path in filled.keys() & layout.pieces.keys():
            common = wants[path].piece & layout.pieces[path]
            if common and common not in filled[path] and layout.tensors[path] == home.layout.tensors[path]:
                yield path, common

    def take(shard: Shard) -> None:
        for path, common in offers(shard.layout):
            if common == wants[path].piece == shard.layout.pieces[path]:
                wants[path].into.copy_(shard.views[path])
                del filled[path]
                continue
            part = common.relative_to(shard.layout.pieces[path]).within(shard.views[path])
            common.relative_to(wants[path].piece).within(wants[path].into).copy_(part)
            filled[path].add(common)
            if sum(math.prod(piece.shape) for piece in filled[path]) == wants[path].into.numel():
                del filled[path]

    take(home)
    passed = []
    for rank in others:
        if not filled:
            return
        if any(offers(shards.layout(rank))):
            take(shards.shard(rank))
        else:
            passed.append(rank)
    for rank in passed:  # if a header was corrupt, reading its shard shows that
        if filled:
            take(shards.shard(rank))
    if filled:
        raise StateError(f"the checkpoint's shards do not cover {min(filled)}")


def find_mismatch(
    paths: Iterable[str], home: Shard, others: Iterable[int], shards: Shards, ranks: int
) -> tuple[str, int] | None:
    """The path of a tensor, and a rank that has other values under it than `home` has; None if all agree.

    A team is the ranks that hold a tensor between them, and `ranks` is the size of one that leaves nobody out. Each
    tensor is compared with the first of `others` that holds the same piece for another team, or for itself.
    """
    wholes, pieces = home.layout.tensors, home.layout.pieces
    unsure = {path for path in paths if path in pieces and (wholes[path].team or (0, 1))[1] < ranks}
    for rank in others:
        if not unsure:
            break
        layout = shards.layout(rank)
        if missing := unsure - layout.tensors.keys():
            return min(missing), rank
        apart = (path for path in unsure if not wholes[path].team or wholes[path].team != layout.tensors[path].team)
        if rivals := sorted(path for path in apart if not wholes[path].team or layout.pieces.get(path) == pieces[path]):
            other = shards.shard(rank)
            for path in rivals:
                if path not in other.views or not same(home.views[path], other.views[path]):
                    return path, rank
            unsure -= set(rivals)
    return None


def same(one: torch.Tensor, other: torch.Tensor) -> bool:
    """Whether two tensors are equal bit for bit, so that NaN equals NaN."""
    alike = (one.shape, one.dtype) == (other.shape, other.dtype)
    return alike and torch.equal(one.reshape(-1).view(torch.uint8), other.reshape(-1).view(torch.uint8))
