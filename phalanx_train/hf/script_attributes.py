"""Saves what a script changes in its callbacks and its Trainer subclass, which no state dict holds."""

import contextlib
import itertools
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from phalanx_train.compat.deepspeed import is_partitioned, partition_of
from phalanx_train.compat.dtensors import is_dtensor
from phalanx_train.errors import StateError
from phalanx_train.hf.attributes import ABSENT, COLLECTIONS, Attributes, Encoded, First, Key, encode, take
from phalanx_train.hf.owners import is_holder
from phalanx_train.shards.kinds import find_class, is_record, name_of
from phalanx_train.worker.contents import rng
from phalanx_train.worker.contents.copies import Sample, differs, sample
from phalanx_train.worker.contents.holdings import GENERATORS, SCALARS, is_stateful
from phalanx_train.worker.contents.tracked import load_into, state_of
from phalanx_train.worker.contents.weights import address, tensors_in
from phalanx_train.worker.script_code import is_scripts_code

_LEFT_TO_STATE = (torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler)  # which refuses one that is left out


class ScriptAttributes(Attributes):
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
        self._changed: set[Key] = set()
        self._begun: dict[Key, Encoded] = {}  # what `on_train_begin` has set, other than tensors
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
            self._first[key] = first = First(value, self._mark(value))
            if first.mark == before.get(key, First()).mark or isinstance(value, str | PurePath | None):
                continue  # a name may be of this process's own folder
            if (encoded := self._encode(value)) and encoded[0]:
                self._changed.add(key)
            elif encoded:
                self._begun[key] = encoded
            elif isinstance(value, COLLECTIONS):
                tensors = (each for each in self._new_in(value) if isinstance(each, torch.Tensor))
                self._objects |= {f"{'.'.join(key)}#{number}": each for number, each in enumerate(tensors)}

    def capture(self) -> dict[str, Any]:
        """All that has changed. It shares its tensors with the script, and refuses what it cannot save."""
        values, unsaved = {}, []
        for key, value in self._tracked():
            first = self._first.get(key, First())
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
            first = self._first.get(key, First()).value
            if key not in saved["values"] and type(value) in SCALARS and type(first) in SCALARS:
                self._put(key, first, False)
        for key, encoded in saved["begun"].items() if is_alike else ():
            if key[0] in self._owners:  # or else the script has been edited, and has no use for it
                self._put(key, self._decode(encoded), True)
                value = self._owners[key[0]].values[key[1]]
                self._first[key], self._begun[key] = First(value, self._mark(value)), encoded
        for key, (encoded, in_place, kind) in saved["values"].items():
            value = self._decode(encoded) if key[0] in self._owners else ABSENT
            if value is ABSENT or (goes_past_stop and self._owners[key[0]].is_stopper and type(value) in SCALARS):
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
                take(value)
            return is_scripts_code(type(value))
        if is_holder(value):
            if is_stateful(value):
                take(value)
            return True
        if isinstance(value, GENERATORS):
            if rng.is_own(value):
                self._seen[id(value)] = self._objects[path] = value
        elif is_stateful(value) and self._encode(state_of(value)):
            self._seen[id(value)] = self._objects[path] = take(value)
        return False

    def _can_build(self, value: object) -> bool:
        """Whether it is a new object of the script's, whose attributes are all that there is to it."""
        kind: Any = type(value)
        if id(value) in self._seen or not is_holder(value) or is_record(value) or isinstance(value, torch.nn.Module):
            return False
        with contextlib.suppress(StateError):
            return find_class(name_of(kind)) is kind and kind.__new__ is object.__new__
        return False

    def _encode(self, value: object) -> Encoded | None:
        """None unless it is data of its own: no function, no file, no weight of the model, no object that is known."""
        if id(value) in self._seen or isinstance(value, torch.device) or not (encoded := encode(value)):
            return None
        return None if any(address(each) in self._weights for each in encoded[0].values()) else encoded

    def _encode_whole(self, path: str, value: Any) -> Encoded:
        state = state_of(value)
        if isinstance(value, torch.nn.Module):
            state = None if _is_sharded(value) else state
        if state is None or not (encoded := encode(state.detach() if isinstance(state, torch.Tensor) else state)):
            raise StateError(
                f"{path} changes as the model trains, and PhalanxCallback cannot save it as an attribute. Make it "
                "before train(), and write PhalanxCallback(ema=...); or, if it may be lost, say phalanx.untracked(...)"
            )
        return encoded

    def _check(self, key: Key, value: Any) -> None:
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
        if isinstance(value, COLLECTIONS):
            items = itertools.islice(value.values() if isinstance(value, dict) else value, self._room)
            return [inner for each in items if each is not value for inner in self._new_in(each)]
        if isinstance(value, torch.Tensor):
            is_saved = address(value) in self._weights or any(value is each for each in self._objects.values())
            return [] if is_saved or value.grad_fn else [value]
        if isinstance(value, torch.nn.Module):
            return [value] if value.state_dict() else []
        is_object = is_holder(value) and not callable(value)
        return [value] if is_object or isinstance(value, GENERATORS) or is_stateful(value) else []


def _built(name: str, values: Any) -> object:
    """An object of one of the script's classes. None of its code is run."""
    if not is_scripts_code(kind := find_class(name)):
        raise StateError(f"the checkpoint does not match the script: {name} is not one of its own classes")
    built = object.__new__(kind)
    vars(built).update(values)
    return built


def _sample(module: torch.nn.Module) -> Sample:
    tensors = (*map(partition_of, module.parameters()), *module.buffers())
    return sample([each for each in tensors if address(each)])


def _is_sharded(module: torch.nn.Module) -> bool:
    return any(is_dtensor(each) or is_partitioned(each) for each in module.parameters())
