"""How much memory a vault can have."""

from collections.abc import Iterator
from pathlib import Path

import psutil

from phalanx_train.shards.buffer import unfreed
from phalanx_train.util.cgroups import memory_limits

_ROOT = Path("/sys/fs/cgroup")


def room(held: int) -> int:
    """The bytes that the vault could grow to, if it has touched `held` of them, and nothing else grew."""
    return min([unfreed() + psutil.virtual_memory().available + held, *_cgroup_rooms()])


def _cgroup_rooms() -> Iterator[int]:
    """Each limit over this process, less the private memory under it."""
    return (limit.size - limit.private for limit in memory_limits(_ROOT))
