"""Keeps a resumed script from drawing random numbers that the original drew before its snapshot.

Making a DataLoader's iterator draws a seed. The original made its iterator before the snapshot; the
resumed script makes it again after the restore. So each snapshot notes the iterators that are under way,
and the restored generators are put back after each of those has been made again.
This is the one module that uses DataLoader's private names.
"""

import functools
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.utils.data import DataLoader

from phalanx_train.worker import random_state

Loader = DataLoader[Any]
Note = tuple[str, torch.Tensor | None]  # which loader, and the state of its own generator


class Iterators:
    def __init__(self, objects: Mapping[str, object]) -> None:
        self._stateful = {name: loader for name, loader in objects.items() if isinstance(loader, DataLoader)}
        self._made: weakref.WeakKeyDictionary[Any, weakref.ref[Loader]] = weakref.WeakKeyDictionary()
        self._awaited: list[Note] = []
        for kind in {DataLoader, *map(type, self._stateful.values())}:
            kind._get_iterator = self._wrap(kind._get_iterator)  # type: ignore[attr-defined]

    def capture(self) -> list[Note]:
        awaited = {label for label, _ in self._awaited}
        loaders = [loader for name, loader in self._stateful.items() if name not in awaited]
        for iterator, reference in self._made.items():
            loader = reference()
            if loader is not None and self._label(loader) not in self._stateful and _under_way(iterator, loader):
                loaders.append(loader)
        notes = [(self._label(each), each.generator and each.generator.get_state()) for each in loaders]
        return self._awaited + notes

    def reinstate(self, notes: list[Note]) -> None:
        self._awaited = notes

    def _label(self, loader: Loader) -> str:
        names = (name for name, stateful in self._stateful.items() if stateful is loader)
        return next(names, f"{type(loader.dataset).__qualname__}/{loader.batch_size}/{loader.num_workers}")

    def _wrap(self, make: Callable[[Loader], Any]) -> Callable[[Loader], Any]:
        @functools.wraps(make)
        def make_iterator(loader: Loader) -> Any:
            labels, label = [label for label, _ in self._awaited], self._label(loader)
            if label in labels:
                _, own_generator = self._awaited.pop(labels.index(label))
                before = random_state.capture()
                iterator = make(loader)
                random_state.reinstate(before)
                if loader.generator and own_generator is not None:
                    loader.generator.set_state(own_generator)
            else:
                iterator = make(loader)
            self._made[iterator] = weakref.ref(loader)
            return iterator

        return make_iterator


def _under_way(iterator: Any, loader: Loader) -> bool:
    """Whether the next batch comes from this iterator, and not from a new one."""
    if loader.persistent_workers:
        return True
    try:
        return bool(iterator._num_yielded < len(loader))
    except TypeError:  # a data set of unknown length
        return True
