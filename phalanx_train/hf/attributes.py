"""Saves what a script changes in its callbacks, its Trainer subclass and its data, which no state dict holds."""

import contextlib
import functools
import itertools
import math
import types
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from torch.utils.data import DataLoader, Dataset, IterableDataset
from transformers import Trainer, TrainerCallback, TrainerState

from phalanx_train.compat.deepspeed import is_partitioned, partition_of
from phalanx_train.compat.dtensors import is_dtensor
from phalanx_train.errors import StateError
from phalanx_train.hf.owners import Owner, has_attributes, is_data, is_holder
from phalanx_train.shards.kinds import find_class, is_record, name_of
from phalanx_train.shards.tree import flatten, unflatten
from phalanx_train.worker import resets
from phalanx_train.worker.checks.source import is_scripts_code
from phalanx_train.worker.contents.copies import Sample, differs, sample
from phalanx_train.worker.contents.holdings import GENERATORS, SCALARS, is_stateful, items_of
from phalanx_train.worker.contents.tensors import version
from phalanx_train.worker.contents.tracked import load_into, merged, state_of
from phalanx_train.worker.contents.weights import address, tensors_in
from phalanx_train.worker.exemptions import is_untracked, untracked
from phalanx_train.worker.loaders import rng

_DEPTH, _MAX_MEMBERS = 8, 1024  # of the search for owners
_ROOM_IN_DATA = 64  # items of a collection that are compared, as it is done for each batch
_MAX_ACTIVATION = 1 << 16  # a larger tensor with a gradient is an output that is kept for inspection
_COLLECTIONS = (dict, list, tuple, set, deque)
_OF_TRAINER = (Trainer, TrainerState, TrainerCallback)
_LEFT_TO_STATE = (torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler)  # which refuses one that is left out

_Key = tuple[str, str]  # an owner's path, and a name
_Encoded = tuple[dict[str, torch.Tensor], bytes, list[str]]  # tensors, the rest, and the tensors on an accelerator

_ABSENT = object()

_taken: "weakref.WeakSet[Any]" = weakref.WeakSet()  # given to `untracked` only so that State does not refuse them
resets.register(_taken.clear)


class _First(NamedTuple):
    """A value as it was when its owner was found."""

    value: Any = _ABSENT
    mark: object = None


class _Attributes:
    """The attributes and variables that can be reached from some objects, and their first values."""

    # With no `__dict__`, State does not take all that has been found for objects that it saves.
    __slots__ = ("_device", "_first", "_owners", "_seen")

    _room: int  # the most items of a collection that are compared

    def __init__(self, others: Iterable[object], device: torch.device) -> None:
        """`others` are saved elsewhere, or are no state."""
        self._device = device
        self._owners: dict[str, Owner] = {}
        self._first: dict[_Key, _First] = {}
        self._seen = {id(each): each for each in others}

    @property
    def found(self) -> list[object]:
        """The objects that it has looked into or was told to leave."""
        return list(self._seen.values())

    def replaced(self) -> list[_Key]:
        """The functions and transforms that the script has replaced with others, which cannot be saved."""
        firsts = ((key, value, self._first.get(key, _First()).value) for key, value in self._tracked())
        return [key for key, value, first in firsts if callable(first) and callable(value) and value is not first]

    def check_replaced(self, saved: Iterable[_Key]) -> None:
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
            inner = items_of(value) if len(value) <= min(self._room, _MAX_MEMBERS) else ()
        elif isinstance(value, types.MethodType):
            inner = ("self", value.__self__), ("function", value.__func__)
        elif isinstance(value, functools.partial):
            inner = ("function", value.func), ("args", value.args), ("keywords", value.keywords)
        elif is_scripts_code(value) if isinstance(value, types.FunctionType) else is_owner or self._takes(path, value):
            self._seen[id(value)], owner = value, Owner.of(value)
            self._owners[path] = owner
            self._first |= {(path, name): _First(each, self._mark(each)) for name, each in owner.items()}
            inner = [*owner.items(), *((f"{each.__qualname__}()", each) for each in owner.code)]
            if isinstance(value, types.FunctionType):  # a library's tool that it names is no part of the data
                inner = [(name, each) for name, each in inner if not _is_tool(each)]
            inner = [*inner, *(value.named_children() if isinstance(value, torch.nn.Module) else ())]
        elif type(value).__module__.startswith("datasets."):  # the function that `with_transform` was given
            inner = getattr(value, "__dict__", {}).get("_format_kwargs", {}).items()
        for number, (key, each) in enumerate(inner):
            self._search(f"{path}.{key if type(key) in SCALARS else number}", each, depth + 1)

    def _tracked(self) -> Iterator[tuple[_Key, Any]]:
        for path, owner in self._owners.items():
            yield from (((path, name), value) for name, value in owner.items() if not is_untracked(value))

    def _mark(self, value: object) -> object:
        return _mark(value, self._room, 0)

    def _differs(self, key: _Key, value: object) -> bool:
        return self._mark(value) != self._first.get(key, _First()).mark

    def _companions(self, unsaved: Iterable[_Key]) -> set[_Key]:
        """What is assigned along with these. If it came back without them, the script would not make them again."""
        return {(path, each) for path, name in unsaved for each in self._owners[path].assigned_with(name)}

    def _decode(self, saved: _Encoded) -> Any:
        tensors, tree, on_device = saved

        def copy(path: str) -> torch.Tensor:
            return tensors[path].to(self._device if path in on_device else "cpu", copy=True)

        return unflatten(tree, functools.cache(copy), lambda path, name: None)[""]

    def _put(self, key: _Key, value: Any, in_place: bool) -> None:
        """In place, the first object gets the value, since other code may refer to it."""
        first = self._first.get(key, _First()).value
        if value is _ABSENT:
            self._owners[key[0]].values.pop(key[1], None)
        else:
            with torch.no_grad():
                is_kept = in_place and first is not _ABSENT
                self._owners[key[0]].values[key[1]] = merged(first, value) if is_kept else value


class ScriptAttributes(_Attributes):
    """Those of the callbacks and the Trainer. It is made before `on_train_begin`, and told when that is over."""

    __slots__ = ("_begun", "_changed", "_has_begun", "_modules", "_objects", "_weights")

    _room = 1 << 14

    def __init__(
        self, owners: Mapping[str, object], functions: Mapping[str, object], others: list[Any], device: torch.device
    ) -> None:
        """It looks into the `owners` whichever package they are from, and the `functions` if they are the script's."""
        super().__init__(others, device)
        self._weights = set(map(address, tensors_in(others))) - {None}
        self._objects: dict[str, Any] = {}  # that are saved whole
        self._modules: dict[str, tuple[torch.nn.Module, Sample]] = {}  # that join those once they change
        self._changed: set[_Key] = set()
        self._begun: dict[_Key, _Encoded] = {}  # what `on_train_begin` has set, other than tensors
        self._has_begun = False
        self._seen |= {id(each): each for each in owners.values()}  # so that none is found through another
        for path, each in owners.items():
            del self._seen[id(each)]
            self._search(path, each, is_owner=True)
        for path, each in functions.items():
            self._search(path, each)

    def begin(self) -> None:
        """Take in what `on_train_begin` has made. A resume makes that again, but from the restored state."""
        if self._has_begun:
            return
        self._has_begun, before = True, dict(self._first)
        for key, value in list(self._tracked()):
            self._search(".".join(key), value)
        for key, value in self._tracked():
            self._first[key] = first = _First(value, self._mark(value))
            if first.mark == before.get(key, _First()).mark or isinstance(value, str | PurePath | None):
                continue  # a name may be of this process's own folder
            if (encoded := self._encode(value)) and encoded[0]:
                self._changed.add(key)
            elif encoded:
                self._begun[key] = encoded
            elif isinstance(value, _COLLECTIONS):
                tensors = (each for each in self._new_in(value) if isinstance(each, torch.Tensor))
                self._objects |= {f"{'.'.join(key)}#{number}": each for number, each in enumerate(tensors)}

    def capture(self) -> dict[str, Any]:
        """All that has changed. It shares its tensors with the script, and refuses what it cannot save."""
        values, unsaved = {}, []
        for key, value in self._tracked():
            first = self._first.get(key, _First())
            if key not in self._changed and not self._differs(key, value):
                continue
            kind = name_of(type(value)) if self._can_build(value) else None
            if encoded := self._encode(vars(value) if kind else value):
                values[key] = encoded, value is first.value, kind
                self._changed.add(key)
            elif self._differs(key, value):
                self._check(key, value)
                unsaved.append(key)
        hooking = {(path, name) for path, owner in self._owners.items() for name in owner.assigned_with_hooks()}
        for key in (self._companions(unsaved) | hooking) & values.keys():
            if type(self._owners[key[0]].values[key[1]]) is bool:
                del values[key]
        for path, (module, before) in self._modules.items():
            if path not in self._objects and differs(_sample(module), before):
                self._objects[path] = module
        objects = {path: self._encode_whole(path, each) for path, each in self._objects.items()}
        return {"values": values, "objects": objects, "begun": self._begun}

    def reinstate(self, saved: Mapping[str, Any], is_alike: bool, goes_past_stop: bool) -> None:
        """Put back what `capture` returned, and undo what a repeated `on_epoch_begin` has changed besides.

        Args:
            is_alike: the run has the same length and world size, from which `on_train_begin` may work out its numbers.
            goes_past_stop: a callback had stopped training, and would do so again if it got its flag or count back.
        """
        self.begin()
        for key, value in list(self._tracked()):
            first = self._first.get(key, _First()).value
            if key not in saved["values"] and type(value) in SCALARS and type(first) in SCALARS:
                self._put(key, first, False)
        for key, encoded in saved["begun"].items() if is_alike else ():
            if key[0] in self._owners:  # or else the script has been edited, and has no use for it
                self._put(key, self._decode(encoded), True)
                value = self._owners[key[0]].values[key[1]]
                self._first[key], self._begun[key] = _First(value, self._mark(value)), encoded
        for key, (encoded, in_place, kind) in saved["values"].items():
            value = self._decode(encoded) if key[0] in self._owners else _ABSENT
            if value is _ABSENT or (goes_past_stop and self._owners[key[0]].is_stopper and type(value) in SCALARS):
                continue
            self._put(key, _built(kind, value) if kind else value, in_place)
            self._changed.add(key)
        for path, encoded in saved["objects"].items():
            if (each := self._modules[path][0] if path in self._modules else self._objects.get(path)) is not None:
                load_into(each, self._decode(encoded))
                self._objects[path] = each

    def _takes(self, path: str, value: object) -> bool:
        if isinstance(value, (Dataset, DataLoader, *_LEFT_TO_STATE)):
            self._seen[id(value)] = value
            return False
        if isinstance(value, torch.nn.Module):
            self._seen[id(value)] = value
            if not any(value is inner for each, _ in self._modules.values() for inner in each.modules()):
                self._modules[path] = value, _sample(value)
                if self._has_begun and not _is_sharded(value):
                    self._objects[path] = value
                _take(value)
            return is_scripts_code(type(value))
        if is_holder(value):
            if is_stateful(value):
                _take(value)
            return True
        if isinstance(value, GENERATORS):
            if rng.is_own(value):
                self._seen[id(value)] = self._objects[path] = value
        elif is_stateful(value) and self._encode(state_of(value)):
            self._seen[id(value)] = self._objects[path] = _take(value)
        return False

    def _can_build(self, value: object) -> bool:
        """Whether it is a new object of the script's, whose attributes are all that there is to it."""
        kind: Any = type(value)
        if id(value) in self._seen or not is_holder(value) or is_record(value) or isinstance(value, torch.nn.Module):
            return False
        with contextlib.suppress(StateError):
            return find_class(name_of(kind)) is kind and kind.__new__ is object.__new__
        return False

    def _encode(self, value: object) -> _Encoded | None:
        """None unless it is data of its own: no function, no file, no weight of the model, no object that is known."""
        if id(value) in self._seen or isinstance(value, torch.device) or not (encoded := _encode(value)):
            return None
        return None if any(address(each) in self._weights for each in encoded[0].values()) else encoded

    def _encode_whole(self, path: str, value: Any) -> _Encoded:
        state = state_of(value)
        if isinstance(value, torch.nn.Module):
            state = None if _is_sharded(value) else state
        if state is None or not (encoded := _encode(state.detach() if isinstance(state, torch.Tensor) else state)):
            raise StateError(
                f"{path} changes as the model trains, and PhalanxCallback cannot save it as an attribute. Make it "
                "before train(), and write PhalanxCallback(ema=...); or, if it may be lost, say phalanx.untracked(...)"
            )
        return encoded

    def _check(self, key: _Key, value: Any) -> None:
        """Refuse a value that cannot be saved, if it holds what training may depend on, as a file does not."""
        has_numbers = isinstance(value, dict) and any(type(each) in (int, float) for each in value.values())
        is_object = is_holder(value) and id(value) not in self._seen and not callable(value)
        if has_numbers or is_object or self._new_in(value):
            raise StateError(
                f"{'.'.join(key)} has become a {type(value).__name__} that PhalanxCallback cannot save. Make it by "
                "on_train_begin, or keep only tensors and plain values in it, such as a state dict; or, if it may be "
                "lost, give it to phalanx.untracked"
            )

    def _new_in(self, value: object) -> list[Any]:
        """The modules, generators and tensors in it that nothing saves, and that no step computes again."""
        if id(value) in self._seen:
            return []
        if isinstance(value, _COLLECTIONS):
            items = itertools.islice(value.values() if isinstance(value, dict) else value, self._room)
            return [inner for each in items if each is not value for inner in self._new_in(each)]
        if isinstance(value, torch.Tensor):
            is_saved = address(value) in self._weights or any(value is each for each in self._objects.values())
            return [] if is_saved or value.grad_fn else [value]
        if isinstance(value, torch.nn.Module):
            return [value] if value.state_dict() else []
        is_object = is_holder(value) and not callable(value)
        return [value] if is_object or isinstance(value, GENERATORS) or is_stateful(value) else []


class DataAttributes(_Attributes):
    """Those of a loader's data set, transforms, samplers and collator. A batch depends on them as on a generator.

    A collection that a data set changes as it is read is a cache. What a stream or a sampler changes as it is read
    comes back by reading it again. Neither is saved here.

    Attributes:
        left: those attributes, as far as they are known.
    """

    __slots__ = ("_copies", "_initial", "_is_replayed", "left")

    _room = _ROOM_IN_DATA

    def __init__(self, parts: Mapping[str, object], device: torch.device) -> None:
        """`parts` are by role: `data`, `collator`, and `order` for the script's own samplers."""
        super().__init__((), device)
        self.left: set[_Key] = set()
        self._is_replayed: set[str] = set()
        self._copies: dict[_Key, tuple[object, Any]] = {}  # with the mark of each, so that a change is copied once
        for role, each in parts.items():
            self._search(role, each)
        firsts = ((key, each.value) for key, each in self._first.items())
        self._initial = {key: self._copy(value) for key, value in firsts if _is_short(value)}

    def capture(self) -> dict[_Key, Any]:
        """A copy of each changed value. While a value stays the same, so does the object that is its copy."""
        values, unsaved = {}, []
        for key, value in self._tracked():
            first = self._first.get(key, _First())
            if key in self.left:
                unsaved += [] if value is first.value else [key]
            elif (mark := self._mark(value)) != first.mark and not isinstance(value, GENERATORS):
                if self._copies.get(key, [None])[0] != mark:
                    self._copies[key] = mark, (copy := self._copy(value)) and (copy, value is first.value)
                if self._copies[key][1]:
                    values[key] = self._copies[key][1]
                else:
                    unsaved.append(key)
        lost = self._companions(unsaved)
        return {key: each for key, each in values.items() if key not in lost}

    def reinstate(self, saved: Mapping[_Key, Any]) -> None:
        """Put back what `capture` returned. What had not changed by then gets its first value."""
        now = self.capture()
        for key in now.keys() - saved.keys():
            self._put(key, self._first.get(key, _First()).value, False)
            if initial := self._initial.get(key):
                self._put(key, self._decode(initial), True)
                self._first[key] = _First(value := self._first[key].value, self._mark(value))
        for key, each in saved.items():
            if key[0] in self._owners and key not in self.left and each is not now.get(key):
                self._put(key, self._decode(each[0]), each[1])
                self._copies[key] = self._mark(self._owners[key[0]].values[key[1]]), each

    def followed(self) -> list[Owner]:
        """The Trainer, its state and its callbacks, if the data refers to them, as a curriculum does to the step."""
        found = {id(value): value for _, value in self._tracked() if isinstance(value, _OF_TRAINER)}
        found |= {id(each.state): each.state for each in found.values() if isinstance(each, Trainer)}
        return list(map(Owner.of, found.values()))

    def assume_caches(self) -> None:
        """Leave out all that `reading` might, in a loader's worker, where reading has no bounds that can be seen."""
        self.left |= {key for key, value in self._tracked() if self._may_be_left(key, value)}

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """A context in which the loader is read, and which notes what that changes."""
        before = {key: self._mark(value) for key, value in self._tracked() if self._may_be_left(key, value)}
        yield
        changed = ((key, value) for key, value in self._tracked() if self._may_be_left(key, value))
        self.left |= {key for key, value in changed if before.get(key) != self._mark(value)}

    def _may_be_left(self, key: _Key, value: object) -> bool:
        if key in self.left or isinstance(value, GENERATORS):
            return False
        if key[0] in self._is_replayed:
            return True
        if key[0].startswith("collator"):  # which may hold samples back in a list
            return isinstance(value, dict)
        return type(value) not in SCALARS and getattr(value, "ndim", None) != 0

    def _takes(self, path: str, value: object) -> bool:
        if isinstance(value, _OF_TRAINER) or (isinstance(value, torch.nn.Module) and [*value.parameters()]):
            return False
        is_sampler = path.startswith("order") and has_attributes(value) and hasattr(value, "__iter__")
        if is_sampler or isinstance(value, IterableDataset):
            self._is_replayed.add(path)
        return not isinstance(value, (DataLoader, *GENERATORS)) and (is_sampler or is_holder(value) or is_data(value))

    def _copy(self, value: object) -> _Encoded | None:
        if id(value) in self._seen or isinstance(value, _OF_TRAINER) or not (encoded := _encode(value)):
            return None
        return {path: each.clone() for path, each in encoded[0].items()}, *encoded[1:]


def _encode(value: object) -> _Encoded | None:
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


def _built(name: str, values: Any) -> object:
    """An object of one of the script's classes. None of its code is run."""
    if not is_scripts_code(kind := find_class(name)):
        raise StateError(f"the checkpoint does not match the script: {name} is not one of its own classes")
    built = object.__new__(kind)
    vars(built).update(values)
    return built


def _mark(value: Any, room: int, depth: int) -> object:
    """Something to compare that changes when the value does. It reads about `room` items of a collection."""
    if type(value) in SCALARS or isinstance(value, np.generic):
        return repr(value) if isinstance(value, float | np.generic) else (type(value), value)
    if type(value) is torch.Tensor and value.layout is torch.strided and not (value.is_meta or value.is_nested):
        return id(value), version(value), room > 1 and value.numel() and sample([value])
    if type(value) is np.ndarray:
        part = value if value.size <= room else value.flat[:: value.size // room | 1]
        return value.shape, xxhash.xxh3_64_intdigest(part.tobytes())
    if isinstance(value, _COLLECTIONS) and depth < _DEPTH and (room > 1 or not value):
        if isinstance(value, list | tuple):
            items: Iterable[Any] = value[:: -(-len(value) // room) or 1]
        else:
            items = itertools.islice(value, room)
            items = itertools.chain(items, itertools.islice(value.values(), room)) if isinstance(value, dict) else items
        return len(value), [_mark(each, max(room // len(value), 1), depth + 1) for each in items]
    return id(value)


def _is_tool(value: object) -> bool:
    return is_data(value) and not is_holder(value) and not isinstance(value, torch.nn.Module | functools.partial)


def _is_short(value: Any) -> bool:
    if isinstance(value, np.ndarray | torch.Tensor):
        return math.prod(value.shape) <= _MAX_MEMBERS
    return isinstance(value, dict | list | set | deque) and len(value) <= _ROOM_IN_DATA


def _sample(module: torch.nn.Module) -> Sample:
    tensors = (*map(partition_of, module.parameters()), *module.buffers())
    return sample([each for each in tensors if address(each)])


def _is_sharded(module: torch.nn.Module) -> bool:
    return any(is_dtensor(each) or is_partitioned(each) for each in module.parameters())


def _take(value: Any) -> Any:
    """Tell State that the object is not left out."""
    with contextlib.suppress(TypeError):  # it has no hash or allows no weak reference, and is left to State's checks
        _taken.add(value)
        untracked(value)
    return value


def _may_be_lost(value: object) -> bool:
    return is_untracked(value) and not any(value is each for each in _taken)
