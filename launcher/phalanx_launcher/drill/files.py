"""Notices the files that a run writes, since a later run may resume from them."""

import contextlib
import os
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

_MAX_ENTRIES = 20_000  # a data set may lie here too


def written_since(moment: float, arguments: Sequence[str], ours: Path) -> list[str]:
    """In the working directory, and wherever the script's arguments point. Only a hint rests on it."""
    named = (word.rpartition("=")[2] for word in arguments)
    roots = [path for path in named if os.path.exists(path)]
    streams = set()
    for stream in (1, 2):
        with contextlib.suppress(OSError):
            streams.add(os.fstat(stream).st_ino)
    found = set()
    for path in islice(_walk([*roots, "."], ours), _MAX_ENTRIES):
        with contextlib.suppress(OSError):
            status = os.stat(path)
            if status.st_mtime >= moment and status.st_ino not in streams and os.path.isfile(path):
                found.add(os.path.normpath(path))
    return sorted(found)


def _walk(roots: list[str], ours: Path) -> Iterator[str]:
    """Breadth first, so that what is near the top is seen whatever lies below."""
    yield from roots
    folders = deque(roots)
    while folders:
        with contextlib.suppress(OSError), os.scandir(folders.popleft()) as entries:
            for entry in entries:
                if not entry.name.startswith((".", "__pycache__")) and entry.name != ours.name:
                    yield entry.path
                    if entry.is_dir(follow_symlinks=False):
                        folders.append(entry.path)
