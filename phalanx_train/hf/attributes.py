"""Finds the attributes and variables that a script's objects lead to, and tells which of them have changed."""

import contextlib
import functools
import itertools
import types
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash

from phalanx_train.compat.dtensors import is_dtensor
from phalanx_train.errors import StateError
from phalanx_train.hf.owners import Owner, is_data, is_holder
from phalanx_train.shards.tree import flatten, unflatten
from phalanx_train.worker import resets
from phalanx_train.worker.contents.copies import sample
from phalanx_train.worker.contents.holdings import SCALARS, items_of
from phalanx_train.worker.contents.tensors import version
from phalanx_train.worker.contents.tracked import merged
from phalanx_train.worker.exemptions import is_untracked, untracked
from phalanx_train.worker.script_code import is_scripts_code

_DEPTH, MAX_MEMBERS = 8, 1024  # of the search for owners
_MAX_ACTIVATION = 1 << 16  # a larger tensor with a gradient is an output that is kept for inspection
COLLECTIONS = (dict, list, tuple, set, deque)

Key = tuple[str, str]  # an owner's path, and a name
Encoded = tuple[dict[str, torch.Tensor], bytes, list[str]]  # tensors, the rest, and the tensors on an accelerator

ABSENT = object()

_taken: "weakref.WeakSet[Any]" = weakref.WeakSet()  # given to `untracked` only so that State does not refuse them
resets.register(_taken.clear)


class First(NamedTuple):
    """A value as it was when its owner was found."""

    value: Any = ABSENT
    mark: object = None


class Attributes:
    """The attributes and variables that can be reached from some objects, and their first values."""

    # With no `__dict__`, State does not take all that has been found for objects that it saves.
    __slots__ = ("_device", "_first", "_owners", "_seen")

    _room: int  # the most items of a collection that are compared

    def __init__(self, others: Iterable[object], device: torch.device) -> None:
        """`others` are saved elsewhere, or are no state."""
        self._device = device
        self._owners: dict[str, Owner] = {}
        self._first: dict[Key, First] = {}
        self._seen = {id(each): each for each in others}

    @property
    def found(self) -> list[object]:
        """The objects that it has looked into or was told to leave."""
        return list(self._seen.values())

    def replaced(self) -> list[Key]:
        """The functions and transforms that the script has replaced with others, which cannot be saved."""
        firsts = ((key, value, self._first.get(key, First()).value) for key, value in self._tracked())
        return [key for key, value, first in firsts if callable(first) and callable(value) and value is not first]

    def check_replaced(self, saved: Iterable[Key]) -> None:
        """At a resume's first step: refuse a script that has not replaced those again."""
        if lost := (self._first.keys() & set(saved)) - set(self.replaced()):
            raise StateError(
                f"{'.'.join(min(lost))} had been replaced at the checkpoint, by an object that cannot be saved. Set it "
                "in on_epoch_begin at every epoch, from Trainer's state. The checkpoint is kept"
            )

    def _takes(self, path: str, value: object) -> bool:
        """Whether an object that has been found is an owner."""
        raise NotImplementedError

    def _search(self, path: str, value: Any, depth: int = 0, is_owner: bool = False) -> None:
        if type(value) in SCALARS or depth > _DEPTH or _may_be_lost(value) or id(value) in self._seen:
            return
        inner: Iterable[tuple[Any, Any]] = ()
        if isinstance(value, dict | list | tuple):
            inner = items_of(value) if len(value) <= min(self._room, MAX_MEMBERS) else ()
        elif isinstance(value, types.MethodType):
            inner = ("self", value.__self__), ("function", value.__func__)
        elif isinstance(value, functools.partial):
            inner = ("function", value.func), ("args", value.args), ("keywords", value.keywords)
        elif is_scripts_code(value) if isinstance(value, types.FunctionType) else is_owner or self._takes(path, value):
            self._seen[id(value)], owner = value, Owner.of(value)
            self._owners[path] = owner
            self._first |= {(path, name): First(each, self._mark(each)) for name, each in owner.items()}
            inner = [*owner.items(), *((f"{each.__qualname__}()", each) for each in owner.code)]
            if isinstance(value, types.FunctionType):  # a library's tool that it names is no part of the data
                inner = [(name, each) for name, each in inner if not _is_tool(each)]
            inner = [*inner, *(value.named_children() if isinstance(value, torch.nn.Module) else ())]
        elif type(value).__module__.startswith("datasets."):  # the function that `with_transform` was given
            inner = getattr(value, "__dict__", {}).get("_format_kwargs", {}).items()
        for number, (key, each) in enumerate(inner):
            self._search(f"{path}.{key if type(key) in SCALARS else number}", each, depth + 1)

    def _tracked(self) -> Iterator[tuple[Key, Any]]:
        for path, owner in self._owners.items():
            yield from (((path, name), value) for name, value in owner.items() if not is_untracked(value))

    def _mark(self, value: object) -> object:
        return _mark(value, self._room, 0)

    def _differs(self, key: Key, value: object) -> bool:
        return self._mark(value) != self._first.get(key, First()).mark

    def _companions(self, unsaved: Iterable[Key]) -> set[Key]:
        """What is assigned along with these. If it came back without them, the script would not make them again."""
        return {(path, each) for path, name in unsaved for each in self._owners[path].assigned_with(name)}

    def _decode(self, saved: Encoded) -> Any:
        tensors, tree, on_device = saved

        def copy(path: str) -> torch.Tensor:
            return tensors[path].to(self._device if path in on_device else "cpu", copy=True)

        return unflatten(tree, functools.cache(copy), lambda path, name: None)[""]

    def _put(self, key: Key, value: Any, in_place: bool) -> None:
        """In place, the first object gets the value, since other code may refer to it."""
        first = self._first.get(key, First()).value
        if value is ABSENT:
            self._owners[key[0]].values.pop(key[1], None)
        else:
            with torch.no_grad():
                is_kept = in_place and first is not ABSENT
                self._owners[key[0]].values[key[1]] = merged(first, value) if is_kept else value


def encode(value: object) -> Encoded | None:
    """The value as a checkpoint holds it; None for code, a parameter, an activation, or what cannot be saved."""
    try:
        tensors, tree = flatten({"": value})
    except StateError:
        return None
    for each in tensors.values():
        if (
            is_dtensor(each)
            or isinstance(each, torch.nn.Parameter)
            or (each.grad_fn and each.numel() > _MAX_ACTIVATION)
        ):
            return None
    on_device = [path for path, each in tensors.items() if not each.is_cpu]
    return None if tensors.functions else ({path: each.detach() for path, each in tensors.items()}, tree, on_device)


def _mark(value: Any, room: int, depth: int) -> object:
    """Something to compare that changes when the value does. It reads about `room` items of a collection."""
    if type(value) in SCALARS or isinstance(value, np.generic):
        return repr(value) if isinstance(value, float | np.generic) else (type(value), value)
    if type(value) is torch.Tensor and value.layout is torch.strided and not (value.is_meta or value.is_nested):
        return id(value), version(value), room > 1 and value.numel() and sample([value])
    if type(value) is np.ndarray:
        part = value if value.size <= room else value.flat[:: value.size // room | 1]
        return value.shape, xxhash.xxh3_64_intdigest(part.tobytes())
    if isinstance(value, COLLECTIONS) and depth < _DEPTH and (room > 1 or not value):
        if isinstance(value, list | tuple):
            items: Iterable[Any] = value[:: -(-len(value) // room) or 1]
        else:
            items = itertools.islice(value, room)
            items = itertools.chain(items, itertools.islice(value.values(), room)) if isinstance(value, dict) else items
        return len(value), [_mark(each, max(room // len(value), 1), depth + 1) for each in items]
    return id(value)


def _is_tool(value: object) -> bool:
    return is_data(value) and not is_holder(value) and not isinstance(value, torch.nn.Module | functools.partial)


def take(value: Any) -> Any:
    """Tell State that the object is not left out."""
    with contextlib.suppress(TypeError):  # it has no hash or allows no weak reference, and is left to State's checks
        _taken.add(value)
        untracked(value)
    return value


def _may_be_lost(value: object) -> bool:
    return is_untracked(value) and not any(value is each for each in _taken)
