"""Keeps a resumed script from drawing random numbers that the original drew before its snapshot.

Making a DataLoader's iterator draws a seed. The original made its iterator before the snapshot; the
resumed script makes it again after the restore. So each snapshot notes the iterators that are under way,
and the restored generators are put back after each of those has been made again.
This is the one module that uses DataLoader's private names.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.utils.data import DataLoader

from phalanx_train.worker import random_state

Loader = DataLoader[Any]
Note = tuple[str, torch.Tensor | None, bool]  # which loader, its own generator's state, and if a pass is under way


_exempt: weakref.WeakSet[Any] = weakref.WeakSet()


def exempt(loader: object) -> None:
    """Leave the loader alone from now on: `state.batches` keeps its position."""
    with contextlib.suppress(TypeError):  # a list, say, which is not watched anyway
        _exempt.add(loader)


class Iterators:
    def __init__(
        self,
        objects: Mapping[str, object],
        skips: Callable[[], bool] = lambda: True,
        rewind: Callable[[], Callable[[], None]] | None = None,
        checks: bool = True,
    ) -> None:
        self._stateful = {name: loader for name, loader in objects.items() if isinstance(loader, DataLoader)}
        self._made: weakref.WeakKeyDictionary[Any, weakref.ref[Loader]] = weakref.WeakKeyDictionary()
        self._awaited: list[Note] = []
        for kind in {DataLoader, *map(type, self._stateful.values())}:
            kind._get_iterator = self._wrap(kind._get_iterator)  # type: ignore[attr-defined]

    @property
    def left(self) -> int | None:
        passes = [(each, reference()) for each, reference in self._made.items()]
        with contextlib.suppress(TypeError):  # a data set of unknown length
            return min((len(loader) - each._num_yielded for each, loader in passes if loader is not None), default=None)
        return None

    def commit(self) -> None:
        """Called at each step."""

    def restored(self) -> None:
        """Called once the whole restore is done."""

    def refuse_resizing(self) -> None:
        """Called if the job may be resized."""

    def capture(self) -> list[Note]:
        awaited = {note[0] for note in self._awaited}
        loaders = [(loader, True) for name, loader in self._stateful.items() if name not in awaited]
        for iterator, reference in self._made.items():
            loader = reference()
            if loader is not None and self._label(loader) not in self._stateful:
                under_way = _under_way(iterator, loader)
                if under_way or loader.persistent_workers:
                    loaders.append((loader, under_way))
        notes = [(self._label(each), each.generator and each.generator.get_state(), mid) for each, mid in loaders]
        return self._awaited + notes

    def reinstate(self, saved: list[Note], resized: bool) -> None:
        self._awaited = [] if resized else saved

    def _label(self, loader: Loader) -> str:
        names = (name for name, stateful in self._stateful.items() if stateful is loader)
        return next(names, f"{type(loader.dataset).__qualname__}/{loader.batch_size}/{loader.num_workers}")

    def _wrap(self, make: Callable[[Loader], Any]) -> Callable[[Loader], Any]:
        @functools.wraps(make)
        def make_iterator(loader: Loader) -> Any:
            if loader in _exempt:
                return make(loader)
            labels, label = [note[0] for note in self._awaited], self._label(loader)
            if label in labels:
                _, own_state, under_way = self._awaited.pop(labels.index(label))
                iterator = (_resume_pass if under_way else _start_pass)(make, loader, own_state)
            else:
                iterator = make(loader)
            self._made[iterator] = weakref.ref(loader)
            return iterator

        return make_iterator


def _resume_pass(make: Callable[[Loader], Any], loader: Loader, own_state: torch.Tensor | None) -> Any:
    before = random_state.capture()
    iterator = make(loader)
    random_state.reinstate(before)
    if loader.generator and own_state is not None:
        loader.generator.set_state(own_state)
    return iterator


def _start_pass(make: Callable[[Loader], Any], loader: Loader, own_state: torch.Tensor | None) -> Any:
    """The original kept its workers, so it draws its sampler's seed next, and none for them."""
    generator = loader.generator
    if generator and own_state is not None:
        generator.set_state(own_state)
    loader.generator = torch.Generator()  # the sampler keeps the one that it was given
    loader.generator.seed()
    try:
        return make(loader)
    finally:
        loader.generator = generator


def _under_way(iterator: Any, loader: Loader) -> bool:
    """Whether the iterator's pass has batches left."""
    try:
        return bool(iterator._num_yielded < len(loader))
    except TypeError:  # a data set of unknown length
        return True
