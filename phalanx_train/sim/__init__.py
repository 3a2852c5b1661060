"""The cluster simulator. It runs the production planner on modelled failures: none of its figures is a measurement."""

from collections.abc import Iterable, Sequence
from typing import Protocol, TypeVar

T = TypeVar("T")


class Track(Protocol):
    """Wraps a simulation's long loop so that its caller can show progress, as `rich.progress.track` does."""

    def __call__(self, items: Sequence[T], description: str) -> Iterable[T]:
        """Yield the items, while showing progress under `description`."""


def untracked(items: Sequence[T], description: str) -> Iterable[T]:
    """A `Track` that shows nothing."""
    return items
