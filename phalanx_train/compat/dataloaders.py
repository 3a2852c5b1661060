"""Reaches into the iterators of torch's, torchdata's and accelerate's loaders."""

import functools
import itertools
import sys
import weakref
from collections.abc import Callable
from typing import Any

from torch.utils.data import DataLoader

from phalanx_train.compat import features
from phalanx_train.util import garbage

Hook = Callable[[Any, Callable[[], Any]], Any]  # is given the object, and the call that it stands in for

_hooks: dict[str, Hook] = {}


def intercept(on_iter: Hook, on_make: Hook, on_index: Hook) -> None:
    """Hook `iter(loader)`, the making of an iterator, and an iterator's call of its sampler, for all loaders."""
    _hooks.update(__iter__=on_iter, _get_iterator=on_make, _next_index=on_index)
    if features.LOADERS.missing:  # `on_iter` then refuses each loader that would have to be followed
        _patch(DataLoader, "__iter__")
        return
    _patch(_iterator_kind(), "_next_index")
    for kind in _prepared_kinds():
        _patch(kind, "__iter__")
    kinds: list[type] = [DataLoader]
    for kind in kinds:
        kinds += kind.__subclasses__()
        if {"__iter__", "_get_iterator"} <= vars(kind).keys():  # any other ends in one of these
            _patch(kind, "__iter__")
            _patch(kind, "_get_iterator")


def release() -> None:
    """Have the hooks do nothing, and let go of them."""
    _hooks.update(dict.fromkeys(_hooks, lambda _, call: call()))


def intercept_state(iterator: Any, on_state: Hook) -> None:
    """Hook `state_dict` for all iterators of this one's class, if it has one."""
    _hooks.update(state_dict=on_state)
    if "state_dict" in vars(type(iterator)):
        _patch(type(iterator), "state_dict")


def _patch(kind: type, name: str) -> None:
    original = vars(kind)[name]

    def method(self: Any) -> Any:
        return _hooks[name](self, functools.partial(original, self))

    if original.__code__ is not method.__code__:
        setattr(kind, name, functools.wraps(original)(method))


@functools.cache
def _iterator_kind() -> type:
    """The base class of every loader's iterator."""
    return type(features.loader_iterator()).__mro__[-2]


def _prepared_kinds() -> tuple[type, ...]:
    module = sys.modules.get("accelerate.data_loader")
    return (module.DataLoaderShard, module.DataLoaderDispatcher) if module else ()


def existing() -> tuple[list[Any], list[Any]]:
    """The outermost loaders that the process has, and the iterators."""
    kinds = (DataLoader, _iterator_kind(), *_prepared_kinds())
    found = garbage.search(lambda kind: issubclass(kind, kinds))
    if not features.LOADERS.missing:  # one whose construction has failed or is under way lacks this
        found = [each for each in found if hasattr(each, "_dataset_kind")]
    inner = {id(base(each)) for each in found if base(each) is not each}
    iterators = [each for each in found if isinstance(each, _iterator_kind())]
    return [each for each in found if each not in iterators and id(each) not in inner], iterators


def end_workers(pids: set[int]) -> None:
    """End the loaders' workers among these processes. For an iterator in a cycle, the collector takes 5 s over each."""
    for iterator in existing()[1] if pids else ():
        if any(worker.pid in pids for worker in getattr(iterator, "_workers", ())):
            iterator._shutdown_workers()


def adopt(iterator: Any, loaders: list[Any], wrap: Callable[[Any, Callable[[], Any], int], Any]) -> None:
    """Send the batches of an iterator that the script already holds through `wrap(loader, fetch, batches taken)`."""
    features.LOADERS.require()
    reference, fetch = weakref.ref(iterator), type(iterator)._next_data
    iterator._next_data = wrap(loader_of(iterator, loaders), lambda: fetch(reference()), iterator._num_yielded).__next__


def loader_of(iterator: Any, loaders: list[Any]) -> Any:
    """The one of the loaders that has made the iterator, or a stand-in if it has been freed."""
    owners = (
        each
        for each in map(base, loaders)
        if each.dataset is iterator._dataset and each.num_workers == iterator._num_workers
        if each._index_sampler is iterator._index_sampler
    )
    return _LoaderStandIn(iterator) if (loader := next(owners, None)) is None else loader


def batches_given(iterator: Any) -> int:
    """How many batches the iterator has yielded in its present pass."""
    return int(iterator._num_yielded)


def is_in_pass(iterator: Any) -> bool:
    """Whether the iterator has yielded a batch, and may have more."""
    if not iterator._num_yielded or getattr(iterator, "_finished", False):
        return False
    try:
        return bool(iterator._num_yielded < len(iterator))
    except TypeError:  # a stream
        return True


class _LoaderStandIn:
    """Takes the place of a loader that has been freed, with what its iterator knows of it."""

    persistent_workers = False

    def __init__(self, iterator: Any) -> None:
        self.dataset, self.batch_sampler = iterator._dataset, iterator._index_sampler
        self.num_workers = iterator._num_workers
        self._batching = iterator._auto_collation, iterator._collate_fn

    def __len__(self) -> int:
        return len(self.batch_sampler)

    def _get_iterator(self) -> Any:
        batched, collate = self._batching
        size = self.batch_sampler.batch_size if batched else None
        return DataLoader(self.dataset, size, collate_fn=collate)._get_iterator()


def adopter_of(iterator: object) -> object:
    """The object that `adopt` sends the iterator's batches through; None if it has not been adopted."""
    return getattr(getattr(iterator, "__dict__", {}).get("_next_data"), "__self__", None)


def disown(iterator: Any) -> None:
    """Undo `adopt`, for an iterator that its loader hands out again."""
    vars(iterator).pop("_next_data", None)


def base(loader: Any) -> Any:
    """The loader inside one that accelerate has prepared; any other loader itself."""
    return getattr(loader, "__dict__", {}).get("base_dataloader", loader)


def data_of(iterator: Any) -> Any:
    """The data set that the iterator reads."""
    return iterator._dataset


def has_iterator(loader: Any) -> bool:
    """Whether the loader's next pass uses an iterator that it already has, and so draws no seed for one."""
    return is_primed(loader) or bool(loader.persistent_workers and getattr(base(loader), "_iterator", None) is not None)


def is_primed(loader: Any) -> bool:
    """Whether a stateful loader has begun its next pass, because it was asked for its state."""
    return bool(getattr(base(loader), "_initial_iter_for_state_dict", False))


def primed_iterator(loader: Any) -> Any:
    """The iterator that a stateful loader has made for its next pass; None if it has made none."""
    return base(loader)._iterator if is_primed(loader) else None


def prime(loader: Any, iterator: Any) -> None:
    """Make `iterator` the one that a stateful loader uses for its next pass."""
    vars(base(loader)).update(_iterator=iterator, _initial_iter_for_state_dict=True, next_iter_state=None)


def make_unread_iterator(loader: Any, keep: bool) -> None:
    """Make an iterator that nothing reads. That starts the workers, and hands a loaded state to the data set."""
    iterator = base(loader)._get_iterator()
    base(loader)._iterator = iterator if keep else None


def fresh_iterator(loader: Any) -> Any:
    """A new iterator over the loader, even if it keeps one for persistent workers."""
    return loader._get_iterator()


def skips_by_counting(iterator: Any) -> bool:
    """Whether a stateful loader's iterator finds its place by running its sampler from the start."""
    return isinstance(iterator._sampler_iter, itertools.islice)


def exhaust_sampler(loader: Any) -> None:
    """Run the loader's sampler to its end, without loading any data."""
    for _ in base(loader)._index_sampler:
        pass


def index_sampler(loader: Any) -> Any:
    """The sampler that the loader takes indices from: its batch sampler, if it makes batches."""
    return loader._index_sampler
