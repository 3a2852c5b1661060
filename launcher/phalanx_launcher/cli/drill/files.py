"""Finds the files that a run wrote, takes a digest of each of their entries, and compares them with another run's.

It only ever reads them. No code in a file is run, and a large one is mapped.
"""

import contextlib
import fnmatch
import json
import os
import re
import stat
import warnings
import zipfile
from argparse import Namespace
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import IO, Any, NamedTuple

import xxhash

from phalanx_launcher.cli.drill.compare import mismatches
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

_MAX_JSON_BYTES = 16 << 20
_MAX_SHOWN = 40  # characters of a value that stands for itself
_CHUNK_BYTES = 1 << 20
_OLD_TORCH = b"\x80\x02\x8a\nl\xfc\x9cF\xf9 j\xa8P\x19"
# Names of values that are read off the clock or the machine, or that are the run's own.
_MEASURED = re.compile(
    r"(?<![a-z])((run|wall)?time|times|timestamp|date|datetime|sec(ond)?s?|ms|minutes|hours|elapsed|duration|eta"
    r"|throughput|speed|mem|memory|pid|host(name)?|run_id|[a-z]+ed_at)(?![a-z])",
    re.IGNORECASE,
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
        if (entries := None if is_record else digests_of(path)) is not None:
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
            differing, varying = mismatches(ours.entries, theirs.entries), set(mismatches(ours.entries, again.entries))
            if keys := [key for key in differing if key not in varying]:
                blamed = reported if varying else result  # equal in both clean runs, so the script wrote it
                blamed.differences.append(_describe(file.path, keys, ours.entries, theirs.entries))
            else:
                (reported.varying if differing else reported.compared).append(file.path)
    return result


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


def digests_of(path: str) -> Digests | None:
    """A digest of each entry of a file, whose format is told from its contents. None if it is unknown or damaged."""
    try:
        with open(path, "rb") as file:
            head = file.read(len(_OLD_TORCH))
            file.seek(0)
            if head.startswith(b"PK\x03\x04"):
                return _archive(path)
            if head == _OLD_TORCH:
                return _saved(path, mapped=False)
            if head.startswith(b"\x93NUMPY"):
                return {"array": _hash(file)}
            size, length = os.fstat(file.fileno()).st_size, int.from_bytes(head[:8], "little")
            if head[8:9] == b"{" and length <= min(size, _MAX_JSON_BYTES):
                return _safetensors(file, length)
            if size <= _MAX_JSON_BYTES:
                value = json.load(file)
                if isinstance(value, dict | list) or not _MEASURED.search(os.path.basename(path)):
                    return dict(_entries("", value))
    except Exception:  # each reader has errors of its own for what it cannot take
        return None
    return None


def _archive(path: str) -> Digests | None:
    with zipfile.ZipFile(path) as archive:

        def member(name: str) -> int:
            with archive.open(name) as file:
                return _hash(file)

        names = archive.namelist()
        if all(name.endswith(".npy") for name in names):
            return {name.removesuffix(".npy"): member(name) for name in names if not _MEASURED.search(name)}
        if not any(name.endswith("/data.pkl") for name in names):
            return None
        try:
            return _saved(path, mapped=True)
        except Exception:  # it holds objects of other classes, as a whole module is; their tensors can still be read
            sums = sorted(member(name) for name in names if re.search(r"/data/\d+$", name))
            return {"tensors": xxhash.xxh3_64_intdigest(repr(sums).encode())} if sums else None


def _saved(path: str, mapped: bool) -> Digests:
    """The digests of a file from `torch.save`."""
    import numpy as np
    import torch

    plain: list[Any] = [Namespace, np.ndarray, np.dtype, np.float64(0).__reduce__()[0], np.empty(0).__reduce__()[0]]
    plain += [type(np.dtype(code)) for code in "?bBhHiIlLefd"]
    with torch.serialization.safe_globals(plain), warnings.catch_warnings(action="ignore"):
        return dict(_entries("", torch.load(path, "cpu", weights_only=True, mmap=mapped)))


def _safetensors(file: IO[bytes], length: int) -> Digests:
    header = json.loads(file.read(8 + length)[8:])
    digests = dict(_entries("metadata", header.pop("__metadata__", None)))
    for name, about in header.items():
        begin, end = about["data_offsets"]
        file.seek(8 + length + begin)
        digests[name] = _hash(file, end - begin, f"{about['dtype']}{about['shape']}")
    return digests


def _entries(path: str, value: Any) -> Iterator[tuple[str, int | str]]:
    value = vars(value) if isinstance(value, Namespace) else value
    if isinstance(value, set) or (isinstance(value, list) and all(isinstance(item, str) for item in value)):
        value = sorted(value, key=repr)  # a list of names is often made from a set, whose order depends on the process
    if isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            if not _MEASURED.search(str(key)) or _holds_tensors(item):
                yield from _entries(f"{path}/{key}" if path else str(key), item)
    elif _holds_tensors(value):
        from phalanx_train.worker.drill.digests import checksum

        yield path or "value", checksum(path, value)
    else:
        text = repr(value)
        yield path or "value", text if len(text) <= _MAX_SHOWN else xxhash.xxh3_64_intdigest(text.encode())


def _holds_tensors(value: Any) -> bool:
    """Whether a value is or contains a tensor or an array. numpy's scalars, which have no length, do not count."""
    if isinstance(value, Mapping | list | tuple):
        return any(map(_holds_tensors, value.values() if isinstance(value, Mapping) else value))
    return hasattr(value, "dtype") and hasattr(value, "__len__")


def _hash(file: IO[bytes], length: int = 1 << 62, about: str = "") -> int:
    total = xxhash.xxh3_64(about.encode())
    while chunk := file.read(min(length, _CHUNK_BYTES)):
        total.update(chunk)
        length -= len(chunk)
    return total.intdigest()
