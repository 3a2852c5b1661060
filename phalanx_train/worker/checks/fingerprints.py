"""Digests of the objects that a variable leads to, in other libraries too, to tell whether they have changed.

It keeps no object, and reads attributes without running their owners' code.
"""

import array
import contextlib
import functools
import inspect
import io
import itertools
import json
import marshal
import re
import sys
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash

from phalanx_train.worker.contents import random_state
from phalanx_train.worker.contents.holdings import GENERATORS, SCALARS
from phalanx_train.worker.exemptions import is_untracked
from phalanx_train.worker.script_code import is_scripts_code

MAX_ITEMS = 1000  # of a container are put back by a recovery in place. The rest is taken for data
_MAX_VALUES = 1 << 22  # of one tensor or array. Of a larger one, so many are sampled
# Their objects stand for what is meant to go on: output, a meter, a thread or a connection.
GOES_ON = re.compile(
    r"(logging|loguru|structlog|tqdm|rich|wandb|mlflow|comet_ml|neptune|clearml|aim|tensorboardX?|matplotlib|psutil"
    r"|threading|concurrent|multiprocessing|subprocess|socket|tempfile|pathlib|os|weakref|_weakrefset|phalanx_train"
    r"|torch\.(_\w+|profiler|utils\.tensorboard))(\.|$)"
)
CODE = (type, types.FunctionType, types.BuiltinFunctionType, types.ModuleType)


class Node(NamedTuple):
    """An object, and the way to it from a variable."""

    path: str
    value: Any
    is_far: bool  # it is, or is in, an item after a container's first `MAX_ITEMS`
    is_private: bool  # it is a library's own business, and most often a cache


def walk(
    root: Node, seen: dict[int, object], limit: int, skips: Callable[[Node], bool]
) -> Iterator[tuple[Node, object]]:
    """Up to `limit` objects that the root leads to and that are not in `seen`, each with its digest. It adds them."""
    queue, count = deque([root]), 0
    while queue and count < limit:
        node, count = queue.popleft(), count + 1
        if skips(node):
            continue
        if type(node.value) not in SCALARS:
            if id(node.value) in seen or is_untracked(node.value):
                continue
            seen[id(node.value)] = node.value
        with contextlib.suppress(Exception):  # what cannot be read is not compared
            digest, held = _look(node)
            yield node, digest
            queue += itertools.islice(held, max(limit - count - len(queue), 0))


def _look(node: Node) -> tuple[object, Iterable[Node]]:
    """A digest of one object without the objects that it holds, and those."""
    value, kind = node.value, type(node.value)
    if kind in SCALARS:
        return _checksum(value), ()
    if issubclass(kind, torch.Tensor):
        sample = value.detach().flatten()[:: value.numel() // _MAX_VALUES + 1].to("cpu", copy=True)
        return (value.shape, xxhash.xxh3_64_intdigest(sample.contiguous().view(torch.uint8).numpy().data)), ()
    if issubclass(kind, np.ndarray | np.generic) and not (issubclass(kind, np.memmap) and value.mode == "r"):
        values = value.flat[:: value.size // _MAX_VALUES + 1]
        if value.dtype.hasobject:
            return _look(node._replace(value=values.tolist()))
        return (value.shape, xxhash.xxh3_64_intdigest(values.tobytes())), ()
    if issubclass(kind, GENERATORS):
        with np.printoptions(threshold=sys.maxsize):
            state = random_state.of(value)
            return _checksum(repr(state.tolist() if isinstance(state, torch.Tensor) else state)), ()
    if issubclass(kind, set | frozenset):
        return hash(frozenset(value)), ()
    if issubclass(kind, bytearray | array.array):
        return xxhash.xxh3_64_intdigest(value), ()
    if issubclass(kind, dict | list | tuple | deque):
        return _look_into(node)
    if kind.__module__ == "pandas" and hasattr(kind, "iloc"):
        rows = sys.modules["pandas"].util.hash_pandas_object(value.iloc[:_MAX_VALUES])
        return (value.shape, xxhash.xxh3_64_intdigest(rows.to_numpy().tobytes())), ()
    return _look_at(node)


def _look_into(node: Node) -> tuple[object, Iterable[Node]]:
    """A container, read by its base class, since a subclass may compute its items."""
    base: Any = next(each for each in (dict, list, tuple, deque) if issubclass(type(node.value), each))
    values = list(dict.values(node.value) if base is dict else base.__iter__(node.value))
    keys = _plain(list(dict.keys(node.value))) if base is dict else None

    def held() -> Iterator[Node]:
        for index, each in enumerate(values):
            if type(each) not in SCALARS:
                key = index if keys is None or keys[index] is ... else keys[index]
                yield Node(f"{node.path}[{key!r}]", each, node.is_far or index >= MAX_ITEMS, node.is_private)

    return _checksum((keys, _plain(values))), () if set(map(type, values)) <= SCALARS else held()


def _look_at(node: Node) -> tuple[object, Iterable[Node]]:
    """Any other object, by its attributes and by what its native code would pickle."""
    value, kind = node.value, type(node.value)
    is_own = issubclass(kind, torch.nn.Module) or is_scripts_code(value if issubclass(kind, CODE[:2]) else kind)
    if _goes_on(kind) or (issubclass(kind, CODE) and not is_own):  # type: ignore[arg-type]
        return None, ()
    attributes = attributes_of(value)
    if kind is types.FunctionType:
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # it has no value yet
                attributes[name] = cell.cell_contents
        attributes["defaults"] = value.__defaults__, value.__kwdefaults__
    elif kind is functools.partial:
        attributes |= {"func": value.func, "args": value.args, "keywords": value.keywords}
    elif kind is types.MethodType:
        attributes = {"self": value.__self__}
    attributes = {name: each for name, each in attributes.items() if not name.startswith("__")}
    # What a class computes once, on first use, is no change.
    public = sorted(name for name in attributes if not is_private_name(name) and not hasattr(kind, name))
    held, native = [], []
    for name, each in attributes.items():
        is_cached = type(inspect.getattr_static(kind, name, None)) is functools.cached_property
        is_private = not is_own and (node.is_private or is_private_name(name) or is_cached)
        if type(each).__module__ == "tokenizers" and type(each).__name__ == "Tokenizer" and name == "_tokenizer":
            # transformers sets these two anew for each text that it is given.
            native.append(json.loads(each.to_str()) | {"padding": None, "truncation": None})
        else:
            held.append(Node(f"{node.path}.{name}", each, node.is_far, is_private))
    getter = inspect.getattr_static(kind, "__getstate__", None)
    if type(getter) is types.MethodDescriptorType and getter.__objclass__ is not object:
        if type(state := getter(value)) in SCALARS:
            native.append(state)
        else:
            held.append(node._replace(path=f"{node.path}.__getstate__()", value=state))
    return _checksum((public, native)), held


@functools.cache
def _goes_on(kind: type) -> bool:
    is_lasting = any(GOES_ON.match(str(base.__module__)) for base in kind.__mro__)
    return issubclass(kind, io.IOBase) or (is_lasting and not issubclass(kind, torch.nn.Module))


def attributes_of(value: object) -> dict[str, Any]:
    """What is in an object's dict and slots."""
    attributes: dict[str, Any] = {}
    with contextlib.suppress(AttributeError):
        attributes |= object.__getattribute__(value, "__dict__")
    for slot in slots_of(type(value)):  # type: ignore[arg-type]
        with contextlib.suppress(AttributeError):
            attributes[slot.__name__] = slot.__get__(value)
    return attributes


@functools.cache
def slots_of(kind: type) -> list[types.MemberDescriptorType]:
    """The slots that a class and its bases declare."""
    declared = (base for base in kind.__mro__ if "__slots__" in vars(base))
    return [each for base in declared for each in vars(base).values() if type(each) is types.MemberDescriptorType]


def is_private_name(name: str) -> bool:
    """Whether a library's attribute of this name is its own business."""
    return name.startswith("_") or "cache" in name.lower()


def _plain(items: list[Any]) -> list[Any]:
    return items if set(map(type, items)) <= SCALARS else [each if type(each) in SCALARS else ... for each in items]


def _checksum(plain: Any) -> int:
    return xxhash.xxh3_64_intdigest(marshal.dumps(plain, 2))  # later versions depend on reference counts
