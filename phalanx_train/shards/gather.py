"""Fills parts of tensors from the shards that have them, however the checkpoint was split."""

import functools
import math
import mmap
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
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

    @functools.cached_property
    def views(self) -> dict[str, torch.Tensor]:
        """Its pieces by path, as tensors over the mapped memory."""
        return self.layout.views(self._memory)

    @functools.cached_property
    def own(self) -> Any:
        """What Phalanx saved for itself."""
        return self.held(OWN)[OWN]

    def part(self, path: str, piece: ChunkMetadata) -> torch.Tensor:
        """A block of a tensor, which must lie within this shard's piece of it."""
        return piece.relative_to(self.layout.pieces[path]).within(self.views[path])

    def held(self, only: str | None = None) -> dict[str, Any]:
        """The state, with this shard's pieces for its tensors, and None where it has none."""
        return self.state(dict.fromkeys(self.layout.tensors) | self.views, only=only)

    def copied(self, name: str) -> Any:
        """What `held` has under a name, with tensors of their own. A deep copy of a view would copy the whole shard."""
        copies = {path: each.clone() for path, each in self.views.items() if f"{path}/".startswith(f"{name}/")}
        return self.state(dict.fromkeys(self.layout.tensors) | copies, only=name)[name]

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
            common.relative_to(wants[path].piece).within(wants[path].into).copy_(shard.part(path, common))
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

    A team is the ranks that hold a tensor between them, and `ranks` is the size of one that leaves nobody out. One
    piece of each tensor is compared with the first of `others` that holds some of it for another team, or for itself.
    That piece is the home's, or a teammate's if the team stored the tensor once and the home has none of it.
    """
    wholes, others, layout_of = home.layout.tensors, list(others), functools.cache(shards.layout)
    unsure = {path for path in paths if (wholes[path].team or (0, 1))[1] < ranks}
    alone = set(unsure)  # those that no other team is known to have
    for rank in others:
        if not alone:
            break
        if missing := alone - (theirs := layout_of(rank).tensors).keys():
            return min(missing), rank
        alone = {path for path in alone if _is_one_team(wholes[path], theirs[path])}
    unsure -= alone

    for teammate in (None, *others):
        if not unsure:
            break
        layout = home.layout if teammate is None else layout_of(teammate)
        held = {path for path in unsure & layout.pieces.keys() if all(layout.pieces[path].shape)}
        if held := {path for path in held if teammate is None or _is_one_team(wholes[path], layout.tensors[path])}:
            if found := _find_rival(
                held, home if teammate is None else shards.shard(teammate), others, shards, layout_of
            ):
                return found
            unsure -= held
    return None


def _find_rival(
    paths: set[str], ours: Shard, others: list[int], shards: Shards, layout_of: Callable[[int], ShardLayout]
) -> tuple[str, int] | None:
    """`find_mismatch`, for tensors of which `ours` has a piece."""
    wholes, pieces = ours.layout.tensors, ours.layout.pieces
    for rank in others:
        if not paths:
            break
        layout = layout_of(rank)
        if missing := paths - layout.tensors.keys():
            return min(missing), rank
        apart = sorted(path for path in paths if not _is_one_team(wholes[path], layout.tensors[path]))
        if misshapen := [path for path in apart if wholes[path].shape != layout.tensors[path].shape]:
            return misshapen[0], rank
        overlaps = ((path, pieces[path] & layout.pieces[path]) for path in apart if path in layout.pieces)
        if rivals := {path: common for path, common in overlaps if common}:
            other = shards.shard(rank)
            for path, common in rivals.items():
                if path not in other.views or not same(ours.part(path, common), other.part(path, common)):
                    return path, rank
            paths = paths - rivals.keys()
    return None


def _is_one_team(one: TensorMetadata, other: TensorMetadata) -> bool:
    return one.team is not None and one.team == other.team


def same(one: torch.Tensor, other: torch.Tensor) -> bool:
    """Whether two tensors are equal bit for bit, so that NaN equals NaN."""
    alike = (one.shape, one.dtype) == (other.shape, other.dtype)
    return alike and torch.equal(one.reshape(-1).view(torch.uint8), other.reshape(-1).view(torch.uint8))
