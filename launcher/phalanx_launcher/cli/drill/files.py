"""Finds the files that a run wrote, and compares them with another run's. It only ever reads them."""

import contextlib
import fnmatch
import os
import re
import stat
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from phalanx_launcher.cli.drill import formats
from phalanx_launcher.cli.drill.report import FileDifference
from phalanx_train.worker.drill.hook import WRITTEN, Digests

_MAX_ENTRIES = 20_000  # a data set may lie here too
_SCRATCH = re.compile(r"(^|/)(__pycache__|\.cache|\.git|\.nv|\.triton|torchinductor_[^/]*)/|\.(lock|tmp|pid)$")
# Records of the run and not results of it: logs, and Trainer's files that hold times, paths and unseeded generators.
_RECORDS = re.compile(
    r"(^|/)(wandb|mlruns)/|tfevents|\.(log|jsonl|out|err)(\.\d+)?$|\.trace\.json|(?<![a-z])logs?(?![a-z])[^/]*\.json$"
    r"|(^|/)(trainer_state\.json|training_args\.bin|rng_state[^/]*\.pth|random_states_\d+\.pkl)$"
)
_LOG = re.compile(r"(?<![a-z])logs?(?![a-z])|\.[ct]sv$", re.IGNORECASE)  # if it is of no format that can be read
_STAMP = re.compile(
    r"(?<!\d)(20\d\d[-_.]?[01]\d[-_.]?[0-3]\d([-_T /]?[0-2]\d([-_:.]?[0-5]\d){1,2}([-_.]\d{6})?)?"
    r"|[A-Z][a-z]{2}\d\d_\d\d-\d\d-\d\d|[12]\d{9}(\.\d+|\d{3,9})?)(?!\d)"
)


class File(NamedTuple):
    """A file that a run wrote, with a digest of each of its entries."""

    path: str  # from the working directory, if it is under that
    entries: Digests | None  # None if they are not compared
    is_log: bool
    is_certain: bool  # a worker was seen to write it. Otherwise it only changed during the run


WrittenFiles = dict[str, File]  # by path, less any time in it


@dataclass
class FileComparison:
    """The files of two runs, sorted by the outcome of comparing them."""

    differences: list[FileDifference] = field(default_factory=list)
    compared: list[str] = field(default_factory=list)
    unread: list[str] = field(default_factory=list)
    varying: list[str] = field(default_factory=list)  # from one clean run to the next


def scan(run: Path, began: float, arguments: Sequence[str], ignored: Sequence[str]) -> WrittenFiles:
    """The files that were written during the run whose logs are in `run`, and that still exist."""

    def counts(name: str) -> bool:
        return not any(fnmatch.fnmatchcase(name, each) or fnmatch.fnmatchcase(name, f"{each}/*") for each in ignored)

    ours, here = run.parent, os.path.join(os.getcwd(), "")
    told = {os.fsdecode(path) for each in run.glob(f"*{WRITTEN}") for path in each.read_bytes().split(b"\0") if path}
    told |= set(islice(_walk(sorted(filter(os.path.isdir, told)), ours), _MAX_ENTRIES))  # a folder may be renamed
    told = set(map(os.path.realpath, told))
    named = [path for word in arguments if os.path.exists(path := word.rpartition("=")[2])]
    nearby = (path for path in islice(_walk([*named, "."], ours), _MAX_ENTRIES) if _modified(path) >= began)
    found: WrittenFiles = {}
    for path in sorted(told | set(map(os.path.realpath, nearby)), key=_modified):  # the newest of a name wins
        name = path.removeprefix(here)
        if not _modified(path) or _SCRATCH.search(name) or not counts(name) or ours.resolve() in Path(path).parents:
            continue
        is_record = bool(_RECORDS.search(name))
        if (entries := None if is_record else formats.read(path)) is not None:
            entries = {key: value for key, value in entries.items() if counts(f"{name}/{key}")}
        is_log = is_record or (entries is None and bool(_LOG.search("/".join(Path(name).parts[-2:]))))
        found[_STAMP.sub("*", name)] = File(name, entries, is_log, path in told)
    return found


def results(wrote: WrittenFiles) -> list[str]:
    """The files that a later run might resume from."""
    return sorted(file.path for file in wrote.values() if file.is_certain and not file.is_log)


def compare(clean: WrittenFiles, faulted: WrittenFiles, control: WrittenFiles | None = None) -> FileComparison:
    """Compare two runs' files. With `control`, a second clean run, what differs between the clean runs is left out."""
    control = clean if control is None else control
    # Files with these suffixes get a new name at each start, and the run under faults has several starts.
    novel = {Path(name).suffix for name in control.keys() - clean.keys() if control[name].is_certain}
    result = FileComparison()
    for name in sorted(clean.keys() | faulted.keys()):
        ours, theirs, again = clean.get(name), faulted.get(name), control.get(name)
        file = ours or theirs
        assert file
        is_certain = any(each and each.is_certain for each in (ours, theirs))
        reported = result if is_certain else FileComparison()  # a file that may be another program's is not reported
        if any(each and each.is_log for each in (ours, theirs)):
            reported.unread.append(file.path)
        elif bool(ours) != bool(again) or (not ours and Path(name).suffix in novel):
            reported.varying.append(file.path)
        elif not (ours and theirs and again):
            sides = ("written", "nothing") if ours else ("nothing", "written")
            reported.differences.append(FileDifference(file.path, None, *sides, 0))
        elif ours.entries is None or theirs.entries is None or again.entries is None:
            reported.unread.append(file.path)
        else:
            differing, varying = _differing(ours.entries, theirs.entries), set(_differing(ours.entries, again.entries))
            if keys := [key for key in differing if key not in varying]:
                blamed = reported if varying else result  # equal in both clean runs, so the script wrote it
                blamed.differences.append(_describe(file.path, keys, ours.entries, theirs.entries))
            else:
                (reported.varying if differing else reported.compared).append(file.path)
    return result


def _differing(ours: Digests, theirs: Digests) -> list[str]:
    return [key for key in ours | theirs if ours.get(key) != theirs.get(key)]


def _describe(path: str, keys: list[str], ours: Digests, theirs: Digests) -> FileDifference:
    """One differing entry of a file: a plain value if there is one, since that says more than a tensor's digest."""
    for key in keys:
        clean, faulted = ours.get(key, "nothing"), theirs.get(key, "nothing")
        if isinstance(clean, str) and isinstance(faulted, str):
            return FileDifference(path, key, clean, faulted, len(keys))
    return FileDifference(path, keys[0], None, None, len(keys))


def _modified(path: str) -> float:
    """When a file last changed, or 0 if it is not a regular file."""
    try:
        status = os.stat(path)
    except OSError:
        return 0
    return max(status.st_mtime, status.st_ctime) if stat.S_ISREG(status.st_mode) else 0


def _walk(roots: list[str], ours: Path) -> Iterator[str]:
    """The paths under `roots`, breadth first, so that a limit on their number cuts off the deepest."""
    yield from roots
    folders = deque(roots)
    while folders:
        with contextlib.suppress(OSError), os.scandir(folders.popleft()) as entries:
            for entry in entries:
                if not entry.name.startswith((".", "__pycache__")) and entry.name != ours.name:
                    yield entry.path
                    if entry.is_dir(follow_symlinks=False):
                        folders.append(entry.path)
