"""Finds what one call of a `recoverable` function leaves for the next, by a fingerprint of each call's beginning.

The walk goes where a recovery's does not: into other libraries' objects and globals, and through long containers. It
keeps no object, and reads attributes without running their owners' code.
"""

import array
import contextlib
import functools
import inspect
import io
import json
import linecache
import marshal
import os
import re
import sys
import types
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash

from phalanx_train.worker.checks.source import is_scripts_code, is_scripts_module, stack
from phalanx_train.worker.contents import random_state
from phalanx_train.worker.contents.holdings import GENERATORS, SCALARS
from phalanx_train.worker.drill.hook import Leak, Place, tell_leaks
from phalanx_train.worker.exemptions import is_untracked

_ITEMS_PUT_BACK = 1000  # of a container, by a recovery
_MAX_OBJECTS = 200_000  # that are looked at for one variable
_MAX_VALUES = 1 << 22  # of one tensor or array. Of a larger one, so many are sampled
_MAX_LEAKS, _MAX_NAME = 20, 200
# Their objects stand for what is meant to go on: output, a meter, a thread or a connection.
_GOES_ON = re.compile(
    r"(logging|loguru|structlog|tqdm|rich|wandb|mlflow|comet_ml|neptune|clearml|aim|tensorboardX?|matplotlib|psutil"
    r"|threading|concurrent|multiprocessing|subprocess|socket|tempfile|pathlib|os|weakref|_weakrefset|phalanx_train"
    r"|torch\.(_\w+|profiler|utils\.tensorboard))(\.|$)"
)
_CODE = (type, types.FunctionType, types.BuiltinFunctionType, types.ModuleType)


class _Node(NamedTuple):
    path: str
    value: Any
    place: Place
    is_private: bool  # it is a library's own business, and most often a cache


class _Mark(NamedTuple):
    digest: object
    variable: str
    place: Place
    is_private: bool


class Fingerprint:
    """A digest of each object that the script's variables lead to, by its path."""

    def __init__(self, call: "functools.partial[Any]") -> None:
        self.marks: dict[str, _Mark] = {}
        self.names: dict[str, str] = {}  # the script's globals, and each one's name within its module
        self._files: list[str] = []
        seen: dict[int, object] = {}
        for root in self._roots(call):
            queue, count = deque([root]), 0
            while queue and count < _MAX_OBJECTS:
                node, count = queue.popleft(), count + 1
                if type(node.value) not in SCALARS:
                    if id(node.value) in seen or is_untracked(node.value):
                        continue
                    seen[id(node.value)] = node.value
                with contextlib.suppress(Exception):  # what cannot be read is not compared
                    digest, held = _look(node)
                    self.marks[node.path] = _Mark(digest, root.path, node.place, node.is_private)
                    queue += (each for _, each in zip(range(_MAX_OBJECTS - count - len(queue)), held, strict=False))

    def leaks_since(self, first: "Fingerprint") -> list[Leak]:
        """What differs from an earlier fingerprint: one leak for each variable, the likely ones first."""
        found: dict[str, Leak] = {}
        for path, mark in self.marks.items():
            if path in first.marks and first.marks[path].digest != mark.digest:
                known = found.get(mark.variable)
                if not known or not (known.is_likely or mark.is_private):
                    found[mark.variable] = Leak(path[:_MAX_NAME], mark.place, not mark.is_private)
        source = "".join(line for file in self._files for line in linecache.getlines(file))
        for path, name in self.names.items():
            if path not in first.names and re.search(rf"\b{re.escape(name)}\b", source):  # or else torch.compile's
                # A function that only assigns a global does no harm. One that asks whether it is there may.
                is_asked_for = re.search(rf"""NameError|["']{re.escape(name)}["']""", source)
                found[path] = Leak(path[:_MAX_NAME], Place.NAME, bool(is_asked_for))
        return sorted(found.values(), key=lambda leak: not leak.is_likely)[:_MAX_LEAKS]

    def _roots(self, call: "functools.partial[Any]") -> Iterator[_Node]:
        own = {name: module for name, module in list(sys.modules.items()) if _is_scripts(name, module, call)}
        variables: dict[str, object] = {}
        for name, module in sorted(own.items(), key=lambda item: item[0] != "__main__"):
            self._files.append(vars(module).get("__file__") or "")
            for key, value in list(vars(module).items()):
                if not key.startswith("__"):
                    path = key if name == "__main__" else f"{name}.{key}"
                    self.names[path], variables[path] = key, value
        inner: list[tuple[str, object]] = []
        for frame in stack(sys._getframe()):
            if frame.f_globals.get("__name__") in own and frame.f_locals is not frame.f_globals:
                inner += frame.f_locals.items()
        with contextlib.suppress(TypeError, ValueError):
            inner += inspect.signature(call.func).bind(*call.args, **call.keywords).arguments.items()
        for name, value in [*inner, (getattr(call.func, "__name__", "the function"), call.func)]:
            variables[name if variables.get(name, value) is value else f"{name} (local)"] = value
        yield from (_Node(name, value, Place.OBJECT, False) for name, value in variables.items())
        for name in sorted({_library_of(value) for value in variables.values()} - own.keys() - {""}):
            for key, value in list(_attributes(sys.modules.get(name)).items()):
                if not (key.startswith("__") or issubclass(type(value), _CODE)):
                    yield _Node(f"{name}.{key}", value, Place.GLOBAL, _is_private(key))


_first: list[Fingerprint] = []


def note_entry(call: "functools.partial[Any]") -> None:
    """Tell the drill how this call of the function begins otherwise than the process's first did."""
    fingerprint = Fingerprint(call)
    if not _first:
        _first.append(fingerprint)
    elif leaks := fingerprint.leaks_since(_first[0]):
        tell_leaks(leaks)


def _is_scripts(name: str, module: object, call: "functools.partial[Any]") -> bool:
    file = _attributes(module).get("__file__") if issubclass(type(module), types.ModuleType) else None
    if name == "__mp_main__" or not (isinstance(file, str) and os.path.isabs(file)):
        return name == "__main__"
    return name == getattr(call.func, "__module__", None) or is_scripts_module(name, file)


def _library_of(value: Any) -> str:
    """The module that a value is, or comes from; "" for Python's and torch's, whose globals change with each group."""
    kind = type(value)
    if issubclass(kind, types.ModuleType):
        name = str(_attributes(value).get("__name__"))
    else:
        name = str((value if issubclass(kind, _CODE) else kind).__module__)
    return "" if name.partition(".")[0] in (*sys.stdlib_module_names, "torch") or _GOES_ON.match(name) else name


def _look(node: _Node) -> tuple[object, Iterable[_Node]]:
    """A digest of one object without the objects that it holds, and those."""
    value, kind = node.value, type(node.value)
    if kind in SCALARS:
        return _checksum(value), ()
    if issubclass(kind, torch.Tensor):
        sample = value.detach().flatten()[:: value.numel() // _MAX_VALUES + 1].to("cpu", copy=True)
        return (value.shape, xxhash.xxh3_64_intdigest(sample.contiguous().view(torch.uint8).numpy().data)), ()
    if issubclass(kind, np.ndarray | np.generic) and not issubclass(kind, np.memmap):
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


def _look_into(node: _Node) -> tuple[object, Iterable[_Node]]:
    """A container, read by its base class, since a subclass may compute its items."""
    base: Any = next(each for each in (dict, list, tuple, deque) if issubclass(type(node.value), each))
    values = list(dict.values(node.value) if base is dict else base.__iter__(node.value))
    keys = _plain(list(dict.keys(node.value))) if base is dict else None

    def held() -> Iterator[_Node]:
        for index, each in enumerate(values):
            if type(each) not in SCALARS:
                key = index if keys is None or keys[index] is ... else keys[index]
                place = Place.ITEM if index >= _ITEMS_PUT_BACK and node.place is Place.OBJECT else node.place
                yield _Node(f"{node.path}[{key!r}]", each, place, node.is_private)

    return _checksum((keys, _plain(values))), () if set(map(type, values)) <= SCALARS else held()


def _look_at(node: _Node) -> tuple[object, Iterable[_Node]]:
    """Any other object, by its attributes and by what its native code would pickle."""
    value, kind = node.value, type(node.value)
    is_own = issubclass(kind, torch.nn.Module) or is_scripts_code(value if issubclass(kind, _CODE[:2]) else kind)
    if _goes_on(kind) or (issubclass(kind, _CODE) and not is_own):  # type: ignore[arg-type]
        return None, ()
    attributes = _attributes(value)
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
    public = sorted(name for name in attributes if not _is_private(name) and not hasattr(kind, name))
    held, native = [], []
    for name, each in attributes.items():
        is_private = not is_own and (node.is_private or _is_private(name))
        if type(each).__module__ == "tokenizers" and type(each).__name__ == "Tokenizer" and name == "_tokenizer":
            # transformers sets these two anew for each text that it is given.
            native.append(json.loads(each.to_str()) | {"padding": None, "truncation": None})
        else:
            held.append(_Node(f"{node.path}.{name}", each, node.place, is_private))
    getter = inspect.getattr_static(kind, "__getstate__", None)
    if type(getter) is types.MethodDescriptorType and getter.__objclass__ is not object:
        if type(state := getter(value)) in SCALARS:
            native.append(state)
        else:
            held.append(node._replace(path=f"{node.path}.__getstate__()", value=state))
    return _checksum((public, native)), held


@functools.cache
def _goes_on(kind: type) -> bool:
    is_lasting = any(_GOES_ON.match(str(base.__module__)) for base in kind.__mro__)
    return issubclass(kind, io.IOBase) or (is_lasting and not issubclass(kind, torch.nn.Module))


def _attributes(value: object) -> dict[str, Any]:
    attributes: dict[str, Any] = {}
    with contextlib.suppress(AttributeError):
        attributes |= object.__getattribute__(value, "__dict__")
    for base in type(value).__mro__:
        for name, slot in vars(base).items() if "__slots__" in vars(base) else ():
            if type(slot) is types.MemberDescriptorType:
                with contextlib.suppress(AttributeError):
                    attributes[name] = slot.__get__(value)
    return attributes


def _is_private(name: str) -> bool:
    return name.startswith("_") or "cache" in name.lower()


def _plain(items: list[Any]) -> list[Any]:
    return items if set(map(type, items)) <= SCALARS else [each if type(each) in SCALARS else ... for each in items]


def _checksum(plain: Any) -> int:
    return xxhash.xxh3_64_intdigest(marshal.dumps(plain, 2))  # later versions depend on reference counts
