"""Reads the parts and settings of torch's, torchdata's and accelerate's loaders, and hides their differences."""

import contextlib
import gc
import inspect
import itertools
import random
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import IterableDataset, RandomSampler

from phalanx_train.compat.dataloaders import adopter_of, base, index_sampler
from phalanx_train.util import garbage
from phalanx_train.worker.contents import rng
from phalanx_train.worker.contents.holdings import GENERATORS
from phalanx_train.worker.loaders import sampler_state

ENDLESS_LOOP = "`while True: yield from state.batches(loader)` in a generator function"

_DEPTH = 6  # of iterators around iterators


def is_stream(loader: Any) -> bool:
    """Whether the loader's data set is an `IterableDataset`."""
    return isinstance(loader.dataset, IterableDataset)


def length(sized: Any) -> int | None:
    """Its `len()`, or None if it has none."""
    try:
        return len(sized)
    except (TypeError, NotImplementedError):
        return None


def skipped(loader: Any) -> int:
    """The number of batches that accelerate's loader fetches and drops at the start of a stream."""
    return int(vars(loader).get("skip_batches", 0))


def lookahead(loader: Any) -> int:
    """How many batches accelerate's loader fetches ahead of the one that it yields; 0 for any other loader."""
    if base(loader) is loader:
        return 0
    dispatches = "split_batches" in vars(loader) and not loader.split_batches
    return int(loader.state.num_processes) if dispatches else 1


def samplers(loader: Any) -> list[Any]:
    """The loader's batch samplers and samplers at any depth, the outermost first."""
    found = [base(loader)]
    for each in found:
        inner = (getattr(each, "__dict__", {}).get(name) for name in ("batch_sampler", "sampler"))
        found += [one for one in inner if one is not None and not any(one is other for other in found)]
    return found[1:]


def holders(loader: Any) -> list[Any]:
    """The loader's samplers and stream that are the script's own, whose attributes a pass may change."""
    stream = [loader.dataset] if is_stream(loader) else []
    return list(filter(sampler_state.is_scripts_own, [*samplers(loader), *stream]))


def generators(loader: Any) -> list[Any]:
    """The random generators that the loader and its samplers hold."""
    return _generators_of(*reversed(samplers(loader)), base(loader))


def data_generators(loader: Any) -> list[Any]:
    """The other random generators, which its data set and collator hold."""
    ordering = set(map(id, generators(loader)))
    found = rng.generators_in(loader.dataset, getattr(loader, "collate_fn", None))
    return [each for each in found if id(each) not in ordering]


def _generators_of(*owners: object) -> list[Any]:
    values = (value for owner in owners for value in getattr(owner, "__dict__", {}).values())
    found = (each for each in values if isinstance(each, GENERATORS) and not isinstance(each, random.SystemRandom))
    return list({id(each): each for each in found}.values())


def epoch(loader: Any) -> int | None:
    """The number that `set_epoch` last gave the loader, its sampler or its data set."""
    told = (getattr(each, "epoch", None) for each in (*samplers(loader), loader.dataset))
    return next((each for each in (vars(loader).get("iteration"), *told) if isinstance(each, int)), None)


@contextlib.contextmanager
def in_epoch(loader: Any, number: int | None) -> Iterator[None]:
    """A context in which the `epoch` of the loader's samplers and data set is `number`, unless that is None."""
    with contextlib.ExitStack() as stack:
        for each in (*samplers(loader), loader.dataset) if number is not None else ():
            if isinstance(getattr(each, "__dict__", {}).get("epoch"), int) and each.epoch != number:
                stack.enter_context(replaced(each, "epoch", number))
        yield


def iteration(loader: Any) -> int:
    """accelerate's count of the loader's passes; 0 for any other loader."""
    return int(loader.iteration) if lookahead(loader) else 0


def set_progress(loader: Any, passes: int, state: dict[str, Any] | None = None) -> None:
    """Set what `load_state_dict` leaves out of accelerate's loader: its count of passes, and its cached state."""
    if lookahead(loader):
        loader.iteration = passes
        if state:
            loader.dl_state_dict = state


def skipper(loader: Any) -> Any:
    """The sampler that accelerate's `skip_first_batches` has given the loader, if any."""
    return next((each for each in samplers(loader) if type(each).__name__ == "SkipBatchSampler"), None)


def counts_requests(sampler: Any) -> bool:
    """Whether the sampler, like torchdata's, counts the samples prefetched and not those trained on."""
    return hasattr(sampler, "yielded")


def loaded(loader: Any) -> dict[str, Any] | None:
    """The state that a stateful loader has been given and has not used yet."""
    return getattr(base(loader), "next_iter_state", None)


def batch_size(loader: Any) -> int:
    """The loader's batch size, or 1 if it has none."""
    return getattr(loader.batch_sampler, "batch_size", None) or 1


def unloaded(loader: Any) -> Iterator[Any]:
    """A pass in this process, with no collation: each batch's indices, or a stream's samples in lists."""
    if not is_stream(loader):
        indices: Iterator[Any] = iter(index_sampler(loader))
        return indices
    items = iter(loader.dataset)
    return iter(lambda: list(itertools.islice(items, batch_size(loader))), [])


def last_draw(loader: Any) -> tuple[int, torch.Tensor] | None:
    """The size of the permutation that a `RandomSampler` draws after its last batch, and its generator's state now."""
    for each in samplers(loader):
        if type(each) is RandomSampler and each.generator and not (each.replacement or loader.num_workers):
            size = len(each.data_source)
            if len(each) == size and size % batch_size(loader) == 0 and not lookahead(loader):
                return size, each.generator.get_state()
    return None


def around_sampling(loader: Any, before: Callable[[], None]) -> contextlib.AbstractContextManager[None]:
    """A context that calls `before` ahead of each `iter(sampler)`, if that call itself draws the order."""
    sampler = next((each for each in samplers(loader) if not samplers(each)), None)
    kind = next((each for each in type(sampler).__mro__ if "__iter__" in vars(each)), object)
    begin = vars(kind).get("__iter__")
    if not inspect.isfunction(begin) or inspect.isgeneratorfunction(begin):
        return contextlib.nullcontext()

    def method(self: Any) -> Any:
        if self is sampler:
            before()
        return begin(self)

    return replaced(kind, "__iter__", method)


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: object) -> Iterator[None]:
    """A context in which an attribute has another value."""
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


def is_cycled(batches: object) -> bool:
    """Whether an `itertools.cycle` reads from this iterator. It is slow, since it searches the whole heap.

    A cycle stores the batches of one pass where a checkpoint cannot save them.
    """
    found: list[object] = garbage.search(lambda kind: kind is itertools.cycle)
    for _ in range(_DEPTH):
        inner = gc.get_referents(*found)
        inner += [item for each in inner if type(each) is tuple for item in each[:16]]  # as in a zip
        found = [each for each in inner if issubclass(type(each), Iterator)]
        adopted = map(adopter_of, found)
        if any(each is batches for each in (*found, *adopted)):
            return True
    return False
