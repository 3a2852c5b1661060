"""Where a node's shards are copied."""

from collections.abc import Sequence
from typing import TypeVar

T = TypeVar("T")


def replica_holders(ring: Sequence[T], owner: int, copies: int) -> list[T]:
    """The nodes that hold the other `copies - 1` copies of what `ring[owner]` writes: those that follow it."""
    return [ring[(owner + distance) % len(ring)] for distance in range(1, min(copies, len(ring)))]
