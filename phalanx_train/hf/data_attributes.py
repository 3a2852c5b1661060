"""Saves what a script changes in its data set, transforms, samplers and collator."""

import contextlib
import math
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset
from transformers import Trainer, TrainerCallback, TrainerState

from phalanx_train.hf.attributes import MAX_MEMBERS, Attributes, Encoded, First, Key, encode
from phalanx_train.hf.owners import Owner, has_attributes, is_data, is_holder
from phalanx_train.worker.contents.holdings import GENERATORS, SCALARS

_ROOM_IN_DATA = 64  # items of a collection that are compared, as it is done for each batch
_OF_TRAINER = (Trainer, TrainerState, TrainerCallback)


class DataAttributes(Attributes):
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
        self.left: set[Key] = set()
        self._is_replayed: set[str] = set()
        self._copies: dict[Key, tuple[object, Any]] = {}  # with the mark of each, so that a change is copied once
        for role, each in parts.items():
            self._search(role, each)
        firsts = ((key, each.value) for key, each in self._first.items())
        self._initial = {key: self._copy(value) for key, value in firsts if _is_short(value)}

    def capture(self) -> dict[Key, Any]:
        """A copy of each changed value. While a value stays the same, so does the object that is its copy."""
        values, unsaved = {}, []
        for key, value in self._tracked():
            first = self._first.get(key, First())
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

    def reinstate(self, saved: Mapping[Key, Any]) -> None:
        """Put back what `capture` returned. What had not changed by then gets its first value."""
        now = self.capture()
        for key in now.keys() - saved.keys():
            self._put(key, self._first.get(key, First()).value, False)
            if initial := self._initial.get(key):
                self._put(key, self._decode(initial), True)
                self._first[key] = First(value := self._first[key].value, self._mark(value))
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

    def _may_be_left(self, key: Key, value: object) -> bool:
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

    def _copy(self, value: object) -> Encoded | None:
        if id(value) in self._seen or isinstance(value, _OF_TRAINER) or not (encoded := encode(value)):
            return None
        return {path: each.clone() for path, each in encoded[0].items()}, *encoded[1:]


def _is_short(value: Any) -> bool:
    if isinstance(value, np.ndarray | torch.Tensor):
        return math.prod(value.shape) <= MAX_MEMBERS
    return isinstance(value, dict | list | set | deque) and len(value) <= _ROOM_IN_DATA
