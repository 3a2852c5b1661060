"""Puts an export's files in place, so that a loader finds the old export, the new one or none, and never a mixture."""

import contextlib
import fcntl
import os
import re
import secrets
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from phalanx_train.errors import UsageError

WORK = ".phalanx-export"  # in the target folder, while an export is under way


class Plan(NamedTuple):
    """An export to a folder, before any of it is written."""

    files: Sequence[str]  # by path in the folder. A loader begins with the last
    main: str  # the one to show to the user
    tensors: int
    write: Callable[[Path], None]  # writes them all into an empty folder
    superseded: Sequence[str] = ()  # patterns for other files of an export of this kind; a loader begins with the first
    foreign: Sequence[str] = ()  # patterns for files that a loader would combine with these, and are not ours to delete


def write_file(target: Path, write: Callable[[Path], None], force: bool) -> None:
    """Have `write` write a draft, and rename that to `target`."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f"{WORK}-", dir=target.parent) as folder:
        write(draft := Path(folder, target.name))
        _sync(draft)
        check_vacant(target, force)
        draft.replace(target)
    _sync(target.parent)


def write_folder(folder: Path, plan: Plan, force: bool) -> None:
    """Write the files, and only then exchange them for those of an earlier export. Other files are left alone."""
    was_there = folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    work, token = folder / WORK, secrets.token_hex(4)
    draft, aside = work / f"draft-{token}", work / f"replaced-{token}"
    with _locked(folder):
        _in_the_way(folder, plan, force)
        if not force and (left := next(work.glob("replaced-*"), None)):
            raise UsageError(
                f"an export to {folder} was killed, and the files that it was replacing are in {left}; "
                "move them back, or give --force, which deletes them after this export"
            )
        try:
            for unfinished in work.glob("draft-*"):
                shutil.rmtree(unfinished)
            draft.mkdir(parents=True)
            plan.write(draft)
            for name in plan.files:
                _sync(draft / name)
            moves = [(folder / name, aside / name) for name in _in_the_way(folder, plan, force)]
            _move_all(moves + [(draft / name, folder / name) for name in plan.files])
            for parent in {(folder / name).parent for name in plan.files} | {folder}:
                _sync(parent)
            shutil.rmtree(work, ignore_errors=True)
        except BaseException:
            shutil.rmtree(draft, ignore_errors=True)
            for empty in (*sorted(aside.rglob("*"), reverse=True), aside, work, *([] if was_there else [folder])):
                with contextlib.suppress(OSError):
                    empty.rmdir()
            raise


def check_vacant(path: Path, force: bool) -> None:
    """Refuse a path at which there is a folder, or without `force` a file."""
    if path.is_dir():
        raise UsageError(f"{path} is a folder, and the export has a file of that name; move it away")
    if os.path.lexists(path) and not force:
        raise UsageError(f"{path} is there already; --force replaces it")


def _in_the_way(folder: Path, plan: Plan, force: bool) -> list[str]:
    """The files to take away, in that order. Raises `UsageError` if that is not allowed."""
    present = sorted(os.listdir(folder))
    if foreign := _matching(present, plan.foreign):
        raise UsageError(
            f"{folder} has {foreign[0]}, and from_pretrained would mix a whole model and an adapter that are in one "
            "folder; export to another"
        )
    namesakes = [name for name in reversed(plan.files) if os.path.lexists(folder / name)]
    names = list(dict.fromkeys(_matching(present, plan.superseded) + namesakes))
    for name in names:
        check_vacant(folder / name, force)
    return names


def _matching(names: Sequence[str], patterns: Sequence[str]) -> list[str]:
    return [name for pattern in patterns for name in names if re.fullmatch(pattern, name)]


def _move_all(moves: Sequence[tuple[Path, Path]]) -> None:
    """Rename the files in order. After an error or a signal, rename them back."""
    begun = []
    try:
        for source, target in moves:
            target.parent.mkdir(parents=True, exist_ok=True)
            begun.append((source, target))  # first, since a signal may come just after the rename
            source.rename(target)
    except BaseException:
        for source, target in reversed(begun):
            if not os.path.lexists(source) and os.path.lexists(target):
                target.rename(source)
        raise


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UsageError(f"another export is writing to {folder}") from None
        except OSError:  # a file system without locks, where the later of two exports deletes the other's draft
            pass
        yield
    finally:
        os.close(descriptor)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
