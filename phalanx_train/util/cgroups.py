"""The memory limits of this process's control groups, in either version of them."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_V1 = "memory.limit_in_bytes", "total_rss", "total_shmem"
_V2 = "memory.max", "anon", "shmem"
_NO_LIMIT = 1 << 62  # version 1 says about twice this for none. Reading the usage takes most of the time


class Limit(NamedTuple):
    """A group's memory limit and usage, in bytes. The page cache is left out, since the kernel can reclaim it."""

    size: int
    private: int
    shared: int  # as the vault's buffers are


def memory_limits(mount: Path, membership: Path = Path("/proc/self/cgroup")) -> Iterator[Limit]:
    """The limit of each control group over this process that has one."""
    with contextlib.suppress(OSError):
        for line in membership.read_text(errors="replace").splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers in ("", "memory"):
                limit_file, *kinds = _V1 if controllers else _V2
                group = Path(path.lstrip("/"))
                for folder in (mount / controllers / each for each in (group, *group.parents)):
                    with contextlib.suppress(OSError, ValueError):  # "max" is no limit
                        if (size := int((folder / limit_file).read_text())) >= _NO_LIMIT:
                            continue
                        usage = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                        yield Limit(size, *(int(usage.get(kind, 0)) for kind in kinds))
