"""Tells whether an attribute's value has changed, and turns it into data for a checkpoint and back."""

import contextlib
import enum
import sys
import types
from collections import deque
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import PurePath
from typing import Any, NamedTuple

import msgspec
import numpy as np
import torch
import xxhash
from lightning.pytorch import Callback, LightningDataModule, Trainer
from lightning.pytorch.loggers import Logger
from torch.utils.data import DataLoader, Dataset, Sampler

from phalanx_train.errors import StateError
from phalanx_train.shards.kinds import find_class, name_of
from phalanx_train.shards.tree import flatten
from phalanx_train.worker.contents import rng
from phalanx_train.worker.contents.copies import sample
from phalanx_train.worker.contents.holdings import GENERATORS, SCALARS, is_stateful
from phalanx_train.worker.contents.tensors import fill, version
from phalanx_train.worker.script_code import is_scripts_code

COLLECTIONS = (dict, list, tuple, set, deque)
OF_LIGHTNING = (Trainer, Callback, LightningDataModule, Logger, DataLoader, Dataset, Sampler, torch.optim.Optimizer)
"""What Lightning runs. Such an object is no part of the one that refers to it."""

MAX_ITEMS = 1024  # that are compared of a data set's collection
MAX_DEPTH = 8  # of collections and objects within others

_ENDS = (  # of the search in a library's object
    *(*SCALARS, range, frozenset, PurePath, enum.Enum),
    *(type, types.FunctionType, types.BuiltinFunctionType, types.MethodType),
    *(torch.Tensor, torch.dtype, torch.device, torch.nn.Module, np.ndarray, np.generic, np.dtype),
    *GENERATORS,
    *OF_LIGHTNING,
)


class NotPlainError(Exception):
    """The value is, or holds, something other than data: a file, a figure, a function, a new module."""


class _Reference(NamedTuple):
    """Stands in a checkpoint for an object that the script has made by the time that training begins."""

    path: str


class _Helper(NamedTuple):
    """Stands in a checkpoint for an object of one of the script's own classes."""

    kind: str
    values: dict[str, Any]


def is_helper(value: object, package: str) -> bool:
    """Whether it is an object in which the script, or the `package` of its owner, may keep some of its state."""
    return _is_helper_class(type(value), package) and type(getattr(value, "__dict__", None)) is dict


def is_transparent(value: object) -> bool:
    """Whether it is an object whose attributes show all of its state: none leads to a file, a lock or native code."""
    if isinstance(value, (*_ENDS, *COLLECTIONS, Iterator)) or is_configuration(value):
        return False
    seen, found = set(), [value]
    while found:
        if isinstance(each := found.pop(), _ENDS) or id(each) in seen:
            continue
        seen.add(id(each))
        if len(seen) > MAX_ITEMS * MAX_DEPTH:
            return False
        if isinstance(each, COLLECTIONS):
            found += _some(each)
        elif _has_only_attributes(type(each)) and type(getattr(each, "__dict__", None)) is dict:
            found += vars(each).values()
        else:
            return False
    return True


def is_configuration(value: object) -> bool:
    """Whether it is one of OmegaConf's containers, which a checkpoint takes whole."""
    return type(value).__module__.startswith("omegaconf.")


def generators_in(value: object) -> list[Any]:
    """The random generators that an object holds, but not by way of a module or of what Lightning runs."""
    found = rng.held((*GENERATORS, torch.nn.Module, *OF_LIGHTNING), value)
    return [each for each in found if isinstance(each, GENERATORS) and rng.is_own(each)]


def _is_helper_class(kind: type, package: str) -> bool:
    is_ours = kind is types.SimpleNamespace or is_scripts_code(kind) or kind.__module__.partition(".")[0] == package
    return is_ours and not issubclass(
        kind, (*OF_LIGHTNING, *COLLECTIONS, torch.nn.Module, torch.Tensor, Iterator, type)
    )


def mark(value: object, in_part: bool) -> object:
    """Something to compare that changes when the value does. With `in_part`, it reads only some of a long one."""
    tensors: list[torch.Tensor] = []
    outline = _outline(value, MAX_ITEMS if in_part else sys.maxsize, tensors, 0)
    dense = [each for each in tensors if each.layout is torch.strided and not (each.is_meta or each.is_nested)]
    return outline, sample([each for each in dense if not torch.nn.parameter.is_lazy(each) and each.numel()])


def _outline(value: Any, room: int, tensors: list[torch.Tensor], depth: int) -> object:
    if type(value) in SCALARS or isinstance(value, np.generic):
        return repr(value) if isinstance(value, float | np.generic) else (type(value), value)
    if isinstance(value, torch.Tensor):
        if not isinstance(value, torch.nn.Parameter):  # which is saved with its module
            tensors.append(value)
            return id(value), version(value)
    elif type(value) is np.ndarray:
        part = value if value.size <= room else value.flat[:: value.size // room | 1]
        return value.shape, xxhash.xxh3_64_intdigest(part.tobytes())
    elif is_configuration(value):
        return repr(value)  # which resolves no interpolation
    elif isinstance(value, COLLECTIONS) and depth < MAX_DEPTH:
        if MAX_ITEMS < len(value) <= room:
            with contextlib.suppress(TypeError, OverflowError, RecursionError, UnicodeError):
                return xxhash.xxh3_64_intdigest(msgspec.msgpack.encode(value))  # many times faster, where it works
        items = islice(value.items() if isinstance(value, dict) else value, 0, None, -(-len(value) // room) or 1)
        room = max(room // max(len(value), 1), 2)
        return len(value), [_outline(item, room, tensors, depth + 1) for item in items]
    return id(value)


def encode(value: Any, paths: Mapping[int, str], package: str) -> Any:
    """The value as data, with the objects that have `paths`, by id, referred to. Raises `NotPlainError`."""

    def data(each: Any, depth: int) -> Any:
        if type(each) in SCALARS:
            return each
        if id(each) in paths:
            return _Reference(paths[id(each)])
        if depth > MAX_DEPTH or isinstance(each, torch.nn.Parameter | torch.device):  # a rank's device may change
            raise NotPlainError
        if type(each) in (list, tuple):
            return type(each)(data(item, depth + 1) for item in each)
        if type(each) is dict:
            return {_plain(key): data(item, depth + 1) for key, item in each.items()}
        with contextlib.suppress(NotPlainError):
            return _plain(each)
        if is_helper(each, package) and _can_build(type(each)):
            return _Helper(name_of(type(each)), data(vars(each), depth + 1))
        raise NotPlainError

    return data(value, 0)


def _plain(value: Any) -> Any:
    if type(value) in SCALARS or type(value) is torch.Tensor:
        return value
    try:
        tensors, _ = flatten({"": value})
    except StateError:
        raise NotPlainError from None
    if tensors.functions or any(isinstance(each, torch.nn.Parameter) for each in tensors.values()):
        raise NotPlainError
    return value


def _can_build(kind: Any) -> bool:
    """Whether the class is found by its name, and an object's attributes are all that there is to it."""
    with contextlib.suppress(StateError):
        return find_class(name_of(kind)) is kind and _has_only_attributes(kind)
    return False


def _has_only_attributes(kind: Any) -> bool:
    return kind.__new__ is object.__new__ and not any(vars(base).get("__slots__") for base in kind.__mro__)


def decode(saved: Any, objects: Mapping[str, Any], package: str) -> Any:
    """The inverse of `encode`. It imports nothing, and runs none of a class's code."""
    if type(saved) is _Reference:
        if saved.path not in objects:
            raise StateError(f"the checkpoint does not match the script: it has no {saved.path}")
        return objects[saved.path]
    if type(saved) is _Helper:
        if not (_is_helper_class(kind := find_class(saved.kind), package) and _can_build(kind)):
            raise StateError(f"the checkpoint does not match the script: {saved.kind} is not one of its own classes")
        helper = object.__new__(kind)
        vars(helper).update(decode(saved.values, objects, package))
        return helper
    if type(saved) in (list, tuple):
        return type(saved)(decode(item, objects, package) for item in saved)
    return {key: decode(item, objects, package) for key, item in saved.items()} if type(saved) is dict else saved


def has_state(value: object, paths: Mapping[int, str], package: str) -> bool:
    """Whether a value that cannot be saved holds what training may depend on, as a file or a figure does not."""
    if is_helper(value, package) and not callable(value):
        return True
    if any(is_transparent(each) and not callable(each) and rng.held(np.ndarray, each) for each in _some(value)):
        return True  # such as a fitted estimator
    for each in rng.held((torch.nn.Module, torch.Tensor, *GENERATORS, *OF_LIGHTNING), value):
        if id(each) in paths or isinstance(each, OF_LIGHTNING):
            continue
        if isinstance(each, torch.nn.Module):
            if each.state_dict() or hasattr(each, "metric_state"):
                return True
        elif not isinstance(each, torch.Tensor) or each.grad_fn is None:  # or else each step computes it again
            return True
    return is_stateful(value) and not isinstance(value, (torch.nn.Module, *OF_LIGHTNING))


def _some(value: object) -> list[object]:
    """The value; or, of a collection, its first items."""
    if isinstance(value, COLLECTIONS):
        return list(islice(value.values() if isinstance(value, dict) else value, MAX_DEPTH))
    return [value]


def refilled(live: Any, saved: Any) -> Any:
    """`live` with the contents of `saved`, since other code may refer to it; or else `saved`."""
    if live is saved or not isinstance(live, type(saved)):
        return saved
    if isinstance(live, torch.Tensor) and (live.shape, live.dtype) == (saved.shape, saved.dtype):
        fill(live, saved)
    elif isinstance(live, np.ndarray) and (live.shape, live.dtype) == (saved.shape, saved.dtype):
        if live.flags.writeable:
            live[...] = saved
    elif isinstance(live, list | deque):
        live.clear()
        live.extend(saved)
    elif is_configuration(live) and isinstance(live, Mapping):
        with sys.modules["omegaconf"].flag_override(live, ["readonly", "struct"], False):
            live.merge_with(saved)  # type: ignore[attr-defined]
    elif isinstance(live, dict | set):
        live.clear()
        live.update(saved)
    else:
        return saved
    return live
