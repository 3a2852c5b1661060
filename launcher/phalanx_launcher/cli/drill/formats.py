"""A digest of each entry of a file that a script has saved. No code in a file is run, and a large one is mapped."""

import json
import os
import re
import warnings
import zipfile
from argparse import Namespace
from collections.abc import Iterator, Mapping
from typing import IO, Any

import xxhash

from phalanx_train.worker.drill.hook import Digests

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


def read(path: str) -> Digests | None:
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
