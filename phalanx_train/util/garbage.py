"""Searches of the heap, and keeping Python's garbage collector out of work that it would slow down."""

import contextlib
import gc
import types
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

_NEVER_SOUGHT = {dict, list, tuple, set, type, types.FunctionType, types.CellType, types.MethodType}

_frozen: defaultdict[type, list[object]] = defaultdict(list)  # which the collector no longer lists


def search(is_wanted: Callable[[type], bool]) -> list[Any]:
    """The process's objects of the classes that are wanted. Those that a zygote has imported are left out."""
    young = gc.get_objects()
    kinds = set(filter(is_wanted, {*_frozen, *map(type, young)}))
    old = (each for kind, objects in _frozen.items() if kind in kinds for each in objects)
    return [*old, *(each for each in young if type(each) in kinds)]


def freeze() -> None:
    """Spare all later collections and searches the objects that there are now. `search` still finds them."""
    gc.collect()
    for each in gc.get_objects():
        if type(each) not in _NEVER_SOUGHT:
            _frozen[type(each)].append(each)
    gc.freeze()


def unfreeze() -> None:
    """Undo `freeze`, so that those objects can be freed."""
    if _frozen:
        _frozen.clear()
        gc.unfreeze()


@contextlib.contextmanager
def uncollected() -> Iterator[None]:
    """Turn the collector off. Each collection would visit all of those objects, and free none of them."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
