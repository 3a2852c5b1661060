"""Finds what the objects of a State are made of: the module in a wrapper, the optimizers in a list."""

import contextlib
import dis
import random
import types
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from phalanx_train.shards.kinds import is_code
from phalanx_train.shards.tree import MAX_DEPTH

GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
SCALARS = {type(None), bool, int, float, str, bytes}

_DEPTH = 4  # of attributes and containers
_MAX_ITEMS = 100_000  # a longer collection is data


def is_stateful(value: object) -> bool:
    """Whether it is an object with `state_dict` and `load_state_dict`."""
    kind = type(value)
    if isinstance(value, type) or (isinstance(value, Mapping | Sequence) and not hasattr(kind, "state_dict")):
        return False  # a configuration may answer for any attribute
    return callable(getattr(value, "state_dict", None)) and callable(getattr(value, "load_state_dict", None))


def items_of(container: Any) -> Iterable[tuple[Any, Any]]:
    """The keys and items of a dict, a list or a tuple; nothing for any other value."""
    if isinstance(container, dict):
        return container.items()
    return enumerate(container) if isinstance(container, list | tuple) else ()


def members(container: Any, keys: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """The tensors, generators, functions and objects with a state dict in nested containers, with their keys."""
    for key, item in items_of(container) if len(keys) <= MAX_DEPTH else ():
        if type(item) in SCALARS:
            continue
        if isinstance(item, (torch.Tensor, *GENERATORS)) or is_stateful(item) or is_code(item):
            yield (*keys, key), item
        else:
            yield from members(item, (*keys, key))


def is_value(item: object) -> bool:
    """Whether it is saved as it is: it neither is nor holds a generator or an object with a state dict."""
    return type(item) in SCALARS or all(isinstance(each, torch.Tensor) or is_code(each) for _, each in members([item]))


def places(container: Any, keys: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Each value in nested containers that is no scalar, with its keys."""
    for key, item in items_of(container) if len(keys) <= MAX_DEPTH and not is_stateful(container) else ():
        if type(item) not in SCALARS:
            if is_value(item):
                yield (*keys, key), item
            yield from places(item, (*keys, key))


def at(state: Any, keys: Iterable[Any]) -> Any:
    """The value that the keys lead to in nested containers; None if there is none."""
    for key in keys:
        if isinstance(state, dict):
            state = state.get(key)
        else:
            state = state[key] if isinstance(state, list | tuple) and key in range(len(state)) else None
    return state


def label(keys: Iterable[object]) -> str:
    """The keys as a path, such as `models/0`."""
    return "/".join(map(str, keys))


def holdings(objects: Mapping[str, Any]) -> dict[str, Any]:
    """All that the objects are or hold, by path, the nearest first. A module's submodules are left to the caller."""
    found: dict[str, Any] = {}
    seen: set[int] = set()
    queue = deque((name, each, 0) for name, each in objects.items())
    queue += ((label(keys), each, 0) for keys, each in members(objects))
    while queue:
        path, each, depth = queue.popleft()
        if id(each) not in seen and not is_code(each) and not isinstance(each, types.ModuleType):
            seen.add(id(each))
            found[path] = each
            inner = _within(each) if depth < _DEPTH else ()
            queue += ((f"{path}/{key}", item, depth + 1) for key, item in inner if type(item) not in SCALARS)
    return found


def _within(holder: Any) -> Iterable[tuple[Any, Any]]:
    kind = type(holder)
    if isinstance(holder, dict | list | tuple) and not is_stateful(holder):
        return items_of(holder) if len(holder) <= _MAX_ITEMS else ()
    if isinstance(holder, torch.Tensor | DataLoader):
        return ()
    attributes = getattr(holder, "__dict__", {}).items()
    if isinstance(holder, torch.nn.Module):
        if kind.state_dict is torch.nn.Module.state_dict:
            return ()
        torchs_own = vars(torch.nn.Module())
        return [(key, item) for key, item in attributes if key not in torchs_own]
    if isinstance(holder, torch.optim.Optimizer):
        if kind.state_dict.__module__.startswith(("torch.", "accelerate.")):
            return [(key, item) for key, item in attributes if isinstance(item, torch.optim.Optimizer)]
        return [(key, item) for key, item in attributes if key not in ("param_groups", "state")]
    if isinstance(holder, torch.optim.lr_scheduler.LRScheduler) or kind.__name__.endswith("Scheduler"):
        return [(key, item) for key, item in attributes if key != "optimizers" and not hasattr(item, "param_groups")]
    return [*attributes, *items_of(holder), *_named_by(getattr(kind, "state_dict", None))]


def _named_by(method: object) -> list[tuple[str, Any]]:
    """What a `state_dict` reaches as a global or through its closure, as one that is written in a script may."""
    if not isinstance(method, types.FunctionType):
        return []
    loads = (each.argval for each in dis.get_instructions(method) if each.opname == "LOAD_GLOBAL")
    named = {name: method.__globals__.get(name) for name in loads}
    for name, cell in zip(method.__code__.co_freevars, method.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # it has no value yet
            named[name] = cell.cell_contents
    return [(name, each) for name, each in named.items() if isinstance(each, torch.Tensor) or is_stateful(each)]
