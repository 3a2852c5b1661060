"""Where a node's shards are copied."""

from collections.abc import Sequence


def replica_holders(paths: Sequence[tuple[str, ...]], copies: int) -> list[list[int]]:
    """For each node, given its domains: the indices of those that hold the other `copies - 1` copies of its shards.

    Every node holds as many copies as it sends, so that no vault needs more memory than another. Within that,
    as many first copies as can be go to another rack: all, unless one rack has more than half of the nodes.
    """
    count = len(paths)
    ring = sorted(range(count), key=paths.__getitem__)
    first = count // 2 if len(set(paths)) > 1 else 1  # half way round leaves every domain, at every level, if any does
    shifts = [*range(first, count), *range(1, first)][: copies - 1]
    places = {node: place for place, node in enumerate(ring)}
    return [[ring[(places[node] + shift) % count] for shift in shifts] for node in range(count)]
