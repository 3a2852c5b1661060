"""Remembers the Python objects that a script's variables lead to, and puts them back in place."""

import argparse
import contextlib
import dataclasses
import functools
import gc
import io
import itertools
import operator
import threading
import types
from collections import OrderedDict, UserDict, UserList, deque
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils import data

from phalanx_train.compat import libraries
from phalanx_train.compat.modules import version_of
from phalanx_train.worker.checks.fingerprints import CODE, MAX_ITEMS, Node, slots_of, walk
from phalanx_train.worker.contents import random_state
from phalanx_train.worker.contents.holdings import GENERATORS, SCALARS
from phalanx_train.worker.exemptions import is_untracked
from phalanx_train.worker.recovery.tensors import CannotPutBackError, Tensors

MAX_OBJECTS = 1_000_000
_MAX_WATCHED = 10_000  # of the objects that one of another library's leads to
_WATCHED_ITEMS, _MARK_WIDTH, _MARK_DEPTH = 128, 16, 3  # the sample of that data in which a change is noticed

_TRAINED = (torch.nn.Module, torch.optim.Optimizer)
_FOLLOWED = (
    *(*_TRAINED, torch.Tensor, data.Dataset, data.Sampler, data.DataLoader),
    *(argparse.Namespace, types.SimpleNamespace, UserDict, UserList),
)
_FOLLOWED_PACKAGES = {"transformers", "peft", "lightning", "pytorch_lightning", "lightning_fabric", "omegaconf"}


class Objects:
    """A shallow copy of each container, of the attributes of each object that is followed, and of each tensor.

    Objects of other libraries are only watched, since putting back their attributes could break them.

    Attributes:
        obstacle: names an object that cannot be put back; "" if there is none.
    """

    def __init__(self, is_scripts: Callable[[str], bool], room: int) -> None:
        """`is_scripts` tells the script's modules by their names. `room` is the bytes that copies may take."""
        self.obstacle = ""
        self._is_scripts = functools.cache(is_scripts)
        self._is_followed: Callable[[type], bool] = functools.cache(self._should_follow)
        self._tensors = Tensors(room, self._watch)
        self._watched: list[tuple[str, Callable[[], object], object]] = []
        self._undo: list[Callable[[], object]] = []
        self._seen: dict[int, object] = {}
        self._others: list[tuple[str, object]] = []

    @property
    def shares_memory(self) -> bool:
        """Whether a tensor or a value is in memory that a fork would share."""
        return self._tensors.shares_memory or any(libraries.is_shared_value(each) for _, each in self._others)

    @property
    def reached(self) -> Iterable[object]:
        """All that the variables lead to."""
        return self._seen.values()

    def keep(self, modules: Iterable[types.ModuleType], roots: Iterable[tuple[str, object]]) -> None:
        """Remember these modules' globals, the named `roots`, and all that they lead to."""
        queue = deque((name, each, False) for name, each in roots)
        for module in modules:
            # Names that are added later stay, since torch.compile keeps its compiled code under them.
            kept = {name: each for name, each in vars(module).items() if not name.startswith("__")}
            self._undo.append(functools.partial(_update, vars(module), kept))
            self._seen[id(vars(module))] = module
            queue += ((name, each, False) for name, each in kept.items())
        while queue:
            name, each, is_trained = queue.popleft()
            if type(each) not in SCALARS and id(each) not in self._seen:
                self._seen[id(each)] = each
                is_trained = is_trained or issubclass(type(each), _TRAINED)
                queue += ((name, item, is_trained) for item in self._keep(name, each, is_trained))
                if len(self._seen) > MAX_OBJECTS:
                    raise CannotPutBackError(f"its set-up made more than {MAX_OBJECTS:,} objects, as in `{name}`")
        self._tensors.copy()
        for name, each in self._others:
            self._watch(name, functools.partial(self._digest, each))

    def put_back(self) -> None:
        """Make each object as it was. Raises `CannotPutBackError` if data that has no copy has changed."""
        for undo in self._undo:
            undo()
        for name, look, before in self._watched:
            if look() != before:
                raise CannotPutBackError(f"the function changed data in `{name}` that has no copy")
        self._tensors.put_back()

    def _watch(self, name: str, look: Callable[[], object]) -> None:
        """Note data in the variable `name` that has no copy, and has changed if what `look` returns has."""
        self._watched.append((name, look, look()))

    def _keep(self, name: str, each: Any, is_trained: bool) -> Iterator[object]:
        """Remember one object, and yield what it holds. `name` is the variable that leads to it."""
        kind = type(each)
        if issubclass(kind, torch.Tensor):
            yield from self._tensors.keep(name, each, is_trained)
        elif issubclass(kind, np.ndarray):
            self._tensors.keep_array(name, each)
        elif issubclass(kind, GENERATORS):
            with contextlib.suppress(NotImplementedError):  # the system's generator has no state
                self._undo.append(functools.partial(random_state.put, each, random_state.of(each)))
        elif issubclass(kind, dict | list | set | deque | bytearray | tuple):
            yield from self._worth_following(name, self._keep_items(each))
        elif issubclass(kind, io.IOBase):
            with contextlib.suppress(OSError, ValueError):
                if not each.writable():
                    self._undo.append(functools.partial(each.seek, each.tell()))
        elif hasattr(kind, "__next__") and not self._is_scripts(kind.__module__):
            if not (is_untracked(each) or (kind is types.GeneratorType and each.gi_frame is None)):
                self.obstacle = f"its set-up made an iterator, in `{name}`, and that cannot be rewound"
        else:
            yield from self._keep_code(each)
            if not (self._is_followed(kind) or issubclass(kind, _FUNCTIONS) or is_untracked(each)):
                self._others.append((name, each))
        if self._is_followed(kind):
            yield from self._keep_attributes(each)

    def _digest(self, other: object) -> object:
        """A value that changes with the public state of another library's object."""

        def skips(node: Node) -> bool:
            return node.is_private or (node.value is not other and id(node.value) in self._seen)

        if (summary := libraries.summary_of(other)) is not None:
            return summary
        return [digest for _, digest in walk(Node("", other, False, False), {}, _MAX_WATCHED, skips)]

    def _keep_items(self, container: Any) -> Collection[object]:
        """Remember a container's items, by its base class, since a subclass may compute them."""
        base: Any = next(each for each in type(container).__mro__ if each in _CONTAINERS)
        if base is tuple:
            return tuple(tuple.__iter__(container))
        items = list(base.__iter__(container))
        values = list(base.values(container)) if issubclass(base, dict) else None
        self._undo.append(functools.partial(_refill, base, container, items, values))
        return items if values is None else values

    def _worth_following(self, name: str, items: Collection[object]) -> Iterable[object]:
        """The items that are to be put back. A sample of the others is watched."""
        kinds = set(map(type, items))
        if kinds <= SCALARS:
            return ()
        if len(items) <= MAX_ITEMS or any(issubclass(kind, (*_TRAINED, torch.nn.Parameter)) for kind in kinds):
            return items
        sample = list(itertools.islice(items, MAX_ITEMS, None, (len(items) - MAX_ITEMS) // _WATCHED_ITEMS + 1))
        self._watch(name, lambda: list(map(_mark, sample)))
        return itertools.islice(items, MAX_ITEMS)

    def _keep_attributes(self, each: object) -> Iterator[object]:
        kind = type(each)
        self._undo.append(functools.partial(_set_class, each, kind))
        with contextlib.suppress(AttributeError):
            yield (attributes := object.__getattribute__(each, "__dict__"))
            self._undo.append(functools.partial(_set_dict, each, attributes))
        for slot in slots_of(kind):  # type: ignore[arg-type]
            with contextlib.suppress(AttributeError):
                yield (value := slot.__get__(each))
                self._undo.append(functools.partial(slot.__set__, each, value))
        yield kind

    def _keep_code(self, each: Any) -> Iterator[object]:
        """Remember what a function or a class of the script's holds."""
        kind = type(each)
        if kind is functools.partial:
            yield from (each.func, each.args, each.keywords)
        elif kind is types.MethodType:
            yield from (each.__self__, each.__func__)
        elif kind in (staticmethod, classmethod):
            yield each.__func__
        elif kind is types.CellType:
            with contextlib.suppress(ValueError):  # it has no value yet
                yield (value := each.cell_contents)
                self._undo.append(functools.partial(setattr, each, "cell_contents", value))
        elif kind is types.FunctionType:
            if self._is_scripts(each.__globals__.get("__name__", "")):
                yield from (*(each.__closure__ or ()), each.__defaults__, each.__kwdefaults__, vars(each))
            else:
                yield vars(each).get("__wrapped__")
        elif kind is _CACHED and self._is_scripts(str(each.__module__)):
            size = each.cache_info().currsize
            self._undo.append(lambda: each.cache_info().currsize == size or each.cache_clear())
            if size:  # or else an empty index could not be told from a result
                yield from (held for held in gc.get_referents(each) if not _is_lru_index(held))
        elif issubclass(kind, type) and self._is_scripts(str(each.__module__)):
            kept = {name: value for name, value in vars(each).items() if not name.startswith("__")}
            self._undo.append(functools.partial(_update_class, each, kept))
            yield from (*vars(each).values(), *each.__bases__)

    def _should_follow(self, kind: type) -> bool:
        if issubclass(kind, type | types.ModuleType | threading.Thread | io.IOBase):
            return False
        modules = [str(base.__module__) for base in kind.__mro__]
        return (
            issubclass(kind, _FOLLOWED)
            or (issubclass(kind, dict | list) and kind not in _CONTAINERS)
            or dataclasses.is_dataclass(kind)
            or any("load_state_dict" in vars(base) for base in kind.__mro__)
            or any(self._is_scripts(each) or each.partition(".")[0] in _FOLLOWED_PACKAGES for each in modules)
        )


_CONTAINERS = (OrderedDict, dict, list, set, deque, bytearray, tuple)
_CACHED = type(functools.cache(print))
_FUNCTIONS = (*CODE, _CACHED, functools.partial, types.MethodType, types.CellType, staticmethod, classmethod, property)


def _mark(each: Any, depth: int = _MARK_DEPTH) -> object:
    """A value that changes with an item of data, as far as its first few parts tell."""
    kind = type(each)
    if kind in SCALARS:
        return each
    if issubclass(kind, torch.Tensor):
        return id(each), each.is_inference() or version_of(each)
    if issubclass(kind, np.ndarray):
        return id(each), each.flat[:: max(each.size // _MARK_WIDTH**2, 1)].tobytes()
    parts = dict.values(each) if issubclass(kind, dict) else each
    if not issubclass(kind, dict | list | tuple):
        try:
            parts = object.__getattribute__(each, "__dict__").values()
        except AttributeError:
            return id(each)
    return len(parts), [_mark(part, depth - 1) for part in itertools.islice(parts, _MARK_WIDTH if depth else 0)]


def _is_lru_index(held: object) -> bool:
    """Whether it is the dict of a bounded cache, which must stay in step with that cache's list."""
    return type(held) is dict and type(next(iter(held.values()), None)).__name__ == "_lru_list_elem"


def _refill(base: Any, container: Any, items: list[Any], values: list[Any] | None) -> None:
    """Give a container its items again, if they have changed: a write would cost compiled code its fast guards."""
    is_same = base.__len__(container) == len(items) and all(map(operator.is_, base.__iter__(container), items))
    if is_same and (values is None or all(map(operator.is_, base.values(container), values))):
        return
    base.clear(container)
    if values is None:
        (base.update if base is set else base.extend)(container, items)
    for key, value in zip(items, values or (), strict=False):
        base.__setitem__(container, key, value)


def _update(variables: dict[str, Any], kept: dict[str, Any]) -> None:
    variables.update({name: each for name, each in kept.items() if variables.get(name, kept) is not each})


def _update_class(kind: type, kept: dict[str, Any]) -> None:
    for name in [name for name in vars(kind) if name not in kept and not name.startswith("__")]:
        type.__delattr__(kind, name)
    for name, each in kept.items():
        if vars(kind).get(name, kept) is not each:
            type.__setattr__(kind, name, each)


def _set_class(each: object, kind: type) -> None:
    if type(each) is not kind:  # FSDP, parametrizations and lazy modules change it
        object.__setattr__(each, "__class__", kind)


def _set_dict(each: object, attributes: dict[str, Any]) -> None:
    if object.__getattribute__(each, "__dict__") is not attributes:
        object.__setattr__(each, "__dict__", attributes)
