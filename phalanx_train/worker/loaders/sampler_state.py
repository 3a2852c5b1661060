"""Saves the attributes that a pass changes in a sampler or an iterable, such as a shuffled list or a pass count."""

import contextlib
import copy
import enum
import hashlib
import io
import types
from collections import deque
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

import msgspec
import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

from phalanx_train.errors import StateError
from phalanx_train.shards import tree
from phalanx_train.worker.contents.holdings import is_stateful
from phalanx_train.worker.exemptions import is_untracked

# By attribute: the digests of its value as the script made it and as the last pass left it, and the latter value.
AttributeChanges = dict[str, tuple[bytes, bytes, Any]]

_MAX_ARRAY_BYTES = 64 << 20  # a larger one is the data, which would take long to read
_LIBRARIES = ("torch.", "torchdata.", "accelerate.", "datasets.")  # their order depends only on the epoch
_PLAIN = (int, float, str, list, tuple, set, deque, dict, np.ndarray, np.generic)


class SamplerAttributes:
    """Tracks the plain attributes of some objects, from the beginning of a pass to its end.

    Args:
        holders: the objects. Those of torch and the other libraries are ignored.
        left: earlier passes' changes. They are applied to the attributes that are still as the script made them, as
            they are after a resume.
        undoable: copy the attributes, for `undo`.
    """

    def __init__(self, holders: list[Any], left: AttributeChanges, undoable: bool = False) -> None:
        own = list(filter(is_scripts_own, holders))
        self._holders = own + [inner for each in own for inner in _helpers(each)]
        self.origins: dict[str, bytes] = {}
        self._copies: dict[str, tuple[bytes, Any]] = {}
        self._latest: dict[str, bytes] | None = None  # the digests when `changes` was last called
        samplers = (each for each in own if not isinstance(each, IterableDataset | DataLoader | Iterator))
        self._iterators = [
            (each, name, value)
            for each in samplers
            for name, value in vars(each).items()
            if isinstance(value, Iterator) and not (isinstance(value, io.IOBase) or is_stateful(each))
        ]
        for key, holder, name, digest in self._digests():
            origin, latest, value = left.get(key, (digest, digest, None))
            self.origins[key] = origin if digest == latest else digest
            if undoable:
                self._copies[key] = digest, copy.deepcopy(getattr(holder, name))
            if digest == origin != latest:
                tensors, encoded = copy.deepcopy(value)
                # The last argument lets it build paths, named tuples and dataclasses. No such value holds a function.
                vars(holder)[name] = tree.unflatten(encoded, tensors.__getitem__, lambda path, name: None)[key]

    def check(self) -> None:
        """Once the pass has begun: refuse a sampler that continues an iterator from an earlier pass."""
        for holder, name, iterator in self._iterators:
            if vars(holder).get(name) is iterator and not is_untracked(holder):
                raise StateError(
                    f"{type(holder).__name__}.{name} is an iterator that lasts from one pass to the next, and a resume "
                    "would begin it again. Make it in __iter__, from the number that set_epoch(epoch) is given; or, "
                    f"if its place may be lost, call phalanx.untracked on the {type(holder).__name__}"
                )
        self._iterators = []

    def changes(self) -> AttributeChanges:
        """The attributes that now differ from how the script made them, with their values."""
        left: AttributeChanges = {}
        self._latest = {}
        for key, holder, name, digest in self._digests():
            self._latest[key] = digest
            if digest != self.origins.get(key, digest):
                with contextlib.suppress(StateError):  # it is not plain data
                    tensors, encoded = tree.flatten({key: getattr(holder, name)})
                    left[key] = (self.origins[key], digest, (copy.deepcopy(dict(tensors)), encoded))
        return left

    def undo(self) -> None:
        """If `undoable`: undo what the pass has changed, but not what the script has changed since its end."""
        for key, holder, name, digest in self._digests():
            before, value = self._copies.get(key, (digest, None))
            if digest != before and (self._latest is None or self._latest.get(key) == digest):
                vars(holder)[name] = copy.deepcopy(value)

    def _digests(self) -> list[tuple[str, Any, str, bytes]]:
        found = []
        for number, holder in enumerate(self._holders):
            # A class attribute is the first value of the instance's.
            inherited = (item for kind in reversed(type(holder).__mro__) for item in vars(kind).items())
            defaults = {name: value for name, value in inherited if not name.startswith("__")}
            for name, value in (defaults | vars(holder)).items():
                if digest := _digest(value):
                    found.append((f"{number}.{name}", holder, name, digest))
        return found


@contextlib.contextmanager
def unchanged(holders: list[Any]) -> Iterator[None]:
    """A context that undoes its changes to these samplers or streams, for a use that is Phalanx's alone."""
    attributes = SamplerAttributes([each for each in holders if not is_stateful(each)], {}, undoable=True)
    try:
        yield
    finally:
        attributes.undo()


def is_scripts_own(holder: object) -> bool:
    """Whether the object has attributes, and its class is not torch's or another known library's."""
    return hasattr(holder, "__dict__") and not type(holder).__module__.startswith(_LIBRARIES)


def _helpers(holder: object) -> list[Any]:
    """The objects in which the holder may keep some state: those of its own package, other than its data."""
    package = type(holder).__module__.partition(".")[0]
    return [
        each
        for each in vars(holder).values()
        if type(each) is types.SimpleNamespace or type(each).__module__.partition(".")[0] == package
        if hasattr(each, "__dict__") and not (hasattr(each, "__getitem__") or hasattr(each, "__iter__"))
        if not isinstance(each, torch.nn.Module | enum.Enum) and not is_stateful(each)
    ]


def _digest(value: Any) -> bytes | None:
    if type(value) is torch.Tensor and value.is_cpu and not value.is_floating_point():
        value = value.numpy()
    if value is None or isinstance(value, _PLAIN):
        with contextlib.suppress(TypeError, OverflowError, RecursionError, UnicodeError):
            encoded = msgspec.msgpack.encode(sorted(value) if type(value) is set else value, enc_hook=_plain)
            return hashlib.blake2b(encoded, digest_size=8).digest()
    return None


def _plain(value: Any) -> bytes | list[Any]:
    if type(value) is deque:
        return list(value)
    if isinstance(value, PurePath):
        return bytes(value)
    if (type(value) is np.ndarray or isinstance(value, np.generic)) and value.nbytes <= _MAX_ARRAY_BYTES:
        return bytes(value.tobytes())
    raise TypeError(type(value))
