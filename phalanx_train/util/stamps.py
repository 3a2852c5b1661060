"""Tells when a file has been edited."""

from collections.abc import Mapping
from pathlib import Path

Stamp = tuple[int, int] | None


def stamp_of(file: Path) -> Stamp:
    """When the file was written, and its size; None if there is no such file."""
    try:
        status = file.stat()
    except (OSError, ValueError):
        return None
    return status.st_mtime_ns, status.st_size


def first_edited(stamps: Mapping[Path, Stamp]) -> Path | None:
    """The first of the files whose stamp has changed. One that has gone was temporary, or its import will fail."""
    return next((file for file, stamp in stamps.items() if stamp_of(file) not in (stamp, None)), None)
