"""Where cold checkpoints are kept. Every call blocks, and fails with OSError."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

from phalanx_train.errors import UsageError


class StorageBackend(Protocol):
    """Folders with files in them. A file appears whole or not at all, and is durable by then."""

    def folders(self) -> list[str]:
        """The folders at the top. The other calls also take a folder within one, as `a/b`."""

    def sizes(self, folder: str) -> dict[str, int]:
        """The size of each file in a folder, by name; none if the folder does not exist."""

    def read(self, folder: str, file: str, into: memoryview, offset: int = 0) -> None:
        """Fill `into` from a file, beginning at `offset`."""

    def write(self, folder: str, file: str, data: memoryview) -> None:
        """Write a file, over any of that name."""

    def create(self, folder: str, file: str, data: bytes) -> bool:
        """Write a file unless it is there, and say whether this call did. Of rival writers, the first wins."""

    def delete(self, folder: str, file: str) -> None:
        """Delete one file, if it is there."""

    def remove(self, folder: str, first: str) -> None:
        """Delete a folder, beginning with the file `first`."""


def open_backend(location: str) -> StorageBackend:
    """The backend for a path, a `file://` URL or a bucket's URL."""
    scheme, separator, rest = location.partition("://")
    if not separator or scheme == "file":
        if not (path := rest if separator else location):
            raise UsageError("the cold folder's name is empty")
        return Folder(Path(path).expanduser().absolute())
    from phalanx_train.checkpoint.cold.bucket import Bucket

    return Bucket(location)


class Folder:
    """A `StorageBackend` in a file system."""

    def __init__(self, root: Path) -> None:
        self.root = root

    def __str__(self) -> str:
        return str(self.root)

    def nearest(self) -> Path:
        """The root, or else the closest of its parents that exists."""
        return next(path for path in (self.root, *self.root.parents) if os.path.lexists(path))

    def folders(self) -> list[str]:
        """The folders in the root; none if that does not exist."""
        with contextlib.suppress(FileNotFoundError), os.scandir(self.root) as entries:
            return [entry.name for entry in entries if entry.is_dir()]
        return []

    def sizes(self, folder: str) -> dict[str, int]:
        """The size of each file in a folder, by name."""
        sizes = {}
        with contextlib.suppress(FileNotFoundError), os.scandir(self.root / folder) as entries:
            for entry in entries:
                with contextlib.suppress(FileNotFoundError):  # another node's draft
                    sizes[entry.name] = entry.stat().st_size
        return sizes

    def read(self, folder: str, file: str, into: memoryview, offset: int = 0) -> None:
        """Fill `into` from a file, beginning at `offset`."""
        with open(self.root / folder / file, "rb") as source:
            source.seek(offset)
            if source.readinto(into) < len(into):
                raise OSError(f"{self.root / folder / file} has grown shorter")

    def write(self, folder: str, file: str, data: memoryview) -> None:
        """Write a draft, sync it, and rename it."""
        with self._draft(folder, data) as draft:
            draft.replace(draft.with_name(file))

    def create(self, folder: str, file: str, data: bytes) -> bool:
        """Write a draft, and link it to its name, which fails if that is taken. Says whether it worked."""
        with self._draft(folder, data) as draft:
            try:
                os.link(draft, draft.with_name(file))
            except FileExistsError:
                return False
            except OSError:  # a file system without hard links, where of two rivals the later may win
                if draft.with_name(file).exists():
                    return False
                draft.replace(draft.with_name(file))
        return True

    def delete(self, folder: str, file: str) -> None:
        """Delete one file, if it is there."""
        (self.root / folder / file).unlink(missing_ok=True)

    def remove(self, folder: str, first: str) -> None:
        """Delete a folder, beginning with the file `first`. A symbolic link is left alone."""
        if not (self.root / folder).is_symlink():
            (self.root / folder / first).unlink(missing_ok=True)
            shutil.rmtree(self.root / folder, ignore_errors=True)

    @contextlib.contextmanager
    def _draft(self, folder: str, data: bytes | memoryview) -> Iterator[Path]:
        draft = self.root / folder / f".draft-{secrets.token_hex(8)}"
        draft.parent.mkdir(parents=True, exist_ok=True)
        try:
            with open(draft, "xb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            yield draft
        finally:
            draft.unlink(missing_ok=True)
        for changed in (draft.parent, self.root):
            descriptor = os.open(changed, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
