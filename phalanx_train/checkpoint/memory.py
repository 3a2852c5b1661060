"""How much memory a vault can have."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import psutil

_ROOT = Path("/sys/fs/cgroup")


def room(held: int) -> int:
    """The bytes that the vault could grow to, if it has touched `held` of them, and nothing else grew."""
    return min([psutil.virtual_memory().available + held, *_cgroup_rooms()])


def _cgroup_rooms() -> Iterator[int]:
    """Each limit over this process, less the private memory under it."""
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers in ("", "memory"):
                limit, used = ("memory.limit_in_bytes", "total_rss") if controllers else ("memory.max", "anon")
                group = Path(path.lstrip("/"))
                for folder in (_ROOT / controllers / each for each in (group, *group.parents)):
                    with contextlib.suppress(OSError, ValueError, KeyError):  # "max" is no limit
                        usage = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                        yield int((folder / limit).read_text()) - int(usage[used])
