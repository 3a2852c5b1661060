"""The cluster simulator. It runs the production planner on modelled failures: none of its figures is a measurement."""

from collections.abc import Iterable, Sequence
from typing import Protocol, TypeVar

MAX_NODES = 131_072  # the largest cluster that can be simulated

T = TypeVar("T")


class Track(Protocol):
    def __call__(self, items: Sequence[T], description: str) -> Iterable[T]: ...


def untracked(items: Sequence[T], description: str) -> Iterable[T]:
    return items
