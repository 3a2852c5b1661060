"""Inspects iterable data sets: whether one has a position to save, and whether its `state_dict` holds all of it."""

import copy
import gc
import inspect
import itertools
import sys
import types
from collections.abc import Iterator
from typing import Any, Literal

from phalanx_train.worker.contents import rng

# The stages of a Hugging Face stream that hold no rows or draws back between two of its examples.
_WHOLE_STAGES = {
    "ArrowExamplesIterable",
    "ExamplesIterable",
    "FilteredExamplesIterable",
    "FormattedExamplesIterable",
    "MappedExamplesIterable",
    "RebatchedArrowExamplesIterable",
    "SelectColumnsIterable",
}


def randomness(dataset: Any, size: int, generators: list[Any]) -> Literal["endless", "counted"] | None:
    """Whether the stream's next `size` samples depend only on the random generators; None if they do not.

    It is "endless" if it keeps no other state either, and "counted" if it does, and so may end. The test reads two
    copies of it, one from its beginning and one from further on.
    """
    samples, fingerprints = [], []
    with rng.kept(generators):
        before = rng.capture(generators)
        for taken in (size, 0):
            clone = copy.copy(dataset)
            items = iter(clone)
            list(itertools.islice(items, taken))
            rng.reinstate(generators, before)
            samples.append(rng.fingerprint([list(itertools.islice(items, size)), rng.capture(generators)]))
            if samples[0] != samples[-1]:
                return None
            variables = list(_variables_of(items))
            counts = any(isinstance(each, Iterator) for each in variables)
            fingerprints.append(None if counts else rng.fingerprint([*variables, clone]))
    return "endless" if fingerprints[0] and fingerprints[0] == fingerprints[1] else "counted"


def _variables_of(items: Any) -> Iterator[Any]:
    """The variables of an iterator, and the iterators of the `for` loops that it is in."""
    is_generator = inspect.isgenerator(items)
    if not is_generator and not hasattr(items, "__dict__"):
        yield items
        return
    for each in gc.get_referents(items) if is_generator else vars(items).values():
        value = each.cell_contents if isinstance(each, types.CellType) and gc.get_referents(each) else each
        if inspect.isgenerator(value):
            yield from _variables_of(value)
        elif value is not items:
            yield value


def hugging_face(dataset: Any) -> list[Any]:
    """The Hugging Face streams that the data set is, or holds."""
    kind = getattr(sys.modules.get("datasets"), "IterableDataset", None)
    return rng.held(kind, dataset) if isinstance(kind, type) else []


def loses_samples(dataset: Any) -> bool:
    """Whether its state is known to omit samples that it has read and not yielded, as in a shuffle buffer."""
    return any("BufferShuffledExamplesIterable" in map(_name, _stages(each)) for each in hugging_face(dataset))


def has_whole_state(dataset: Any) -> bool:
    """Whether, as far as can be told, it continues exactly from its state dict."""
    stages = (stage for each in hugging_face(dataset) for stage in _stages(each))
    return all(_name(each) in _WHOLE_STAGES and not getattr(each, "batched", False) for each in stages)


def starts(dataset: Any) -> list[Any]:
    """The states that its Hugging Face streams have been given. Each pass of the same epoch begins from those."""
    return [each._starting_state_dict for each in hugging_face(dataset)]


def set_starts(dataset: Any, states: list[Any]) -> None:
    """Give its Hugging Face streams the states from `starts`."""
    for each, state in zip(hugging_face(dataset), states, strict=False):
        each._starting_state_dict = state


def _stages(stream: Any) -> list[Any]:
    found = [stream._ex_iterable]
    for each in found:
        found += getattr(each, "ex_iterables", None) or filter(None, [getattr(each, "ex_iterable", None)])
    return found


def _name(stage: object) -> str:
    return type(stage).__name__
