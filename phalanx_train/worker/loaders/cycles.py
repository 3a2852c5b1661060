"""Detects `itertools.cycle`, which stores the batches of one pass where a checkpoint cannot save them."""

import gc
import itertools
from collections.abc import Iterator

from phalanx_train.compat import dataloaders

ENDLESS_LOOP = "`while True: yield from state.batches(loader)` in a generator function"

_DEPTH = 6  # of iterators around iterators


def is_cycled(batches: object) -> bool:
    """Whether an `itertools.cycle` reads from this iterator. It is slow, since it searches the whole heap."""
    found: list[object] = [each for each in gc.get_objects() if type(each) is itertools.cycle]
    for _ in range(_DEPTH):
        inner = gc.get_referents(*found)
        inner += [item for each in inner if type(each) is tuple for item in each[:16]]  # as in a zip
        found = [each for each in inner if issubclass(type(each), Iterator)]
        adopted = map(dataloaders.adopter_of, found)
        if any(each is batches for each in (*found, *adopted)):
            return True
    return False
