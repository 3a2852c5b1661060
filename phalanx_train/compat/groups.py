"""This process's process groups and their timeouts, which torch has no public way to read."""

import contextlib
from typing import Any

from torch.distributed import distributed_c10d


def existing() -> list[Any]:
    """The process groups that there are now."""
    return list(distributed_c10d._world.pg_map)


def count() -> int:
    """The number of process groups. It builds no list, since the fence asks at each collective."""
    return len(distributed_c10d._world.pg_map)


def shortest_timeout() -> float:
    """The shortest timeout of any group, in seconds; 0 if no backend tells."""
    found = []
    for group in existing():
        for device in getattr(group, "_device_types", ()):
            with contextlib.suppress(AttributeError, RuntimeError, TypeError):  # another party's backend
                found.append(group._get_backend(device).options._timeout.total_seconds())
    return min((seconds for seconds in found if seconds > 0), default=0.0)
