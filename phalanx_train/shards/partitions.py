"""Which rank holds which elements of each parameter under DeepSpeed's ZeRO, so that other ranks can find them.

The optimizer steps flat tensors, the *masters*, and its state has their shape. At stages 1 and 2 the parameters of a
group are joined, and each rank's master is an equal part of the whole. At stage 3 each parameter is cut into equal
parts, and a rank's master joins its parts of several.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Annotated, NamedTuple

from msgspec import Meta, Struct

Count = Annotated[int, Meta(ge=0)]


class Placement(Struct, frozen=True, array_like=True):
    """A parameter, and where it lies."""

    shape: tuple[Count, ...]
    dtype: str
    master: Count | None  # None if it is not trained
    offset: Count  # in the joined group at stages 1 and 2, and in the master at stage 3


class Span(NamedTuple):
    """Elements of a flattened parameter that one rank holds."""

    elements: range
    offset: int  # of the first, in the rank's master


class Move(NamedTuple):
    """Elements of a parameter to copy from a saved rank, by their places in the two masters and the two parts."""

    name: str
    source: slice
    target: slice
    source_in_part: slice
    target_in_part: slice


class Partitioning(Struct, frozen=True):
    """How an engine has split its parameters. It is the same on every rank, and has no parameters at stage 0."""

    stage: Annotated[int, Meta(ge=0, le=3)]
    ranks: Annotated[int, Meta(gt=0)]
    sizes: list[Count]  # of each rank's masters
    parameters: dict[str, Placement]

    def span(self, name: str, rank: int) -> Span:
        """What the rank holds of a parameter, without padding. It may be empty."""
        place, (size, start) = self.parameters[name], self._cut(name)
        first, stop = max(rank * size - start, 0), min((rank + 1) * size - start, math.prod(place.shape))
        return Span(range(first, stop), place.offset if self.stage == 3 else start + first - rank * size)

    def moves(self, saved: "Partitioning", rank: int) -> dict[int, list[Move]]:
        """By saved rank: what to copy from it to fill this rank's parts."""
        moves = defaultdict(list)
        for name in self.parameters:
            wanted = self.span(name, rank)
            for holder in saved.holders(name, wanted.elements):
                held = saved.span(name, holder)
                common = range(
                    max(held.elements.start, wanted.elements.start), min(held.elements.stop, wanted.elements.stop)
                )
                in_masters = _within(held, common, held.offset), _within(wanted, common, wanted.offset)
                moves[holder].append(Move(name, *in_masters, _within(held, common, 0), _within(wanted, common, 0)))
        return dict(sorted(moves.items()))

    def holders(self, name: str, elements: range) -> Iterator[int]:
        """The ranks that hold any of these elements of a parameter."""
        if elements:
            size, start = self._cut(name)
            yield from range((start + elements[0]) // size, (start + elements[-1]) // size + 1)

    def _cut(self, name: str) -> tuple[int, int]:
        """The length of a rank's part of the tensor that is cut, and where the parameter begins in that tensor."""
        place = self.parameters[name]
        if self.stage == 3 or place.master is None:
            return -(-math.prod(place.shape) // self.ranks), 0
        return self.sizes[place.master], place.offset


def _within(span: Span, elements: range, offset: int) -> slice:
    start = offset + elements.start - span.elements.start
    return slice(start, start + len(elements))
