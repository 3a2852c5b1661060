"""Loads the batches of one pass, from the batch that its `PassProgress` has reached."""

import contextlib
import copy
import functools
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from itertools import count, islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, IterDataPipe, Subset, get_worker_info

from phalanx_train.errors import StateError
from phalanx_train.worker import resets
from phalanx_train.worker.batches.order import (
    PassProgress,
    is_a,
    order_of,
    resize_error,
    samplers_of,
    set_epoch,
    stream_for,
)
from phalanx_train.worker.batches.seeding import RandomStream, SampleSeeder
from phalanx_train.worker.contents import rng
from phalanx_train.worker.contents.holdings import is_stateful
from phalanx_train.worker.loaders import streams
from phalanx_train.worker.loaders.kinds import length as length_of
from phalanx_train.worker.loaders.registry import exempt
from phalanx_train.worker.loaders.sampler_state import SamplerAttributes

Feed = Generator[Any, None, None]
Task = tuple[Any, int, int | None]  # a batch's indices, its pass's seed, and its place if samples may recur

_END = object()
_SETTINGS = ("num_workers", "pin_memory", "timeout", "multiprocessing_context", "prefetch_factor", "persistent_workers")
_idle_loaders: "weakref.WeakKeyDictionary[Any, DataLoader[Any]]" = (
    weakref.WeakKeyDictionary()
)  # with persistent workers
_seeders: "weakref.WeakKeyDictionary[Any, SampleSeeder]" = weakref.WeakKeyDictionary()  # of loaders with no workers
resets.register(_idle_loaders.clear)
resets.register(_seeders.clear)


def describe(loader: Any) -> tuple[str, str]:
    """The `label` and `detail` that identify the loader in a `PassProgress`."""
    if not isinstance(loader, DataLoader):
        size = length_of(loader) if _is_sequence(loader) else None
        return type(loader).__name__ + ("" if size is None else f" of {size}"), ""
    name = type(loader.dataset).__name__
    if isinstance(loader.dataset, IterableDataset):
        return name, f"{loader.batch_size}/{loader.num_workers}"  # its batches depend on both
    size = length_of(loader.dataset)
    samplers = "/".join(type(each).__name__ for each in samplers_of(loader)[1:])
    return name + ("" if size is None else f" of {size}"), samplers


def adopt(loader: Any) -> None:
    """Put the loader under `state.batches`: from now on, nothing else tracks or saves its position."""
    if not isinstance(loader, Iterable) and not _is_sequence(loader):
        raise StateError(f"state.batches takes a DataLoader or another iterable, not a {type(loader).__name__}")
    for each in samplers_of(loader):
        if isinstance(each, DataLoader):
            exempt(each)
    if _is_stateful_loader(loader):
        # It is never iterated, and asking for its state would start workers and draw a seed.
        vars(loader).update(state_dict=dict, next_iter_state=None)


def source_of(loader: Any, progress: PassProgress) -> "BatchSource":
    """The kind of source that can load and resume a pass over this loader."""
    if _is_sequence(loader):
        return _Sequence(loader, progress)
    base = loader.base_dataloader if is_a(loader, "accelerate", "DataLoaderShard") else loader
    if _is_plain(base) and not isinstance(base.dataset, IterableDataset) and not getattr(loader, "skip_batches", 0):
        return _Indexed(loader, progress) if base is loader else _Prepared(loader, progress)
    return _Iterated(loader, progress)


def _is_sequence(loader: Any) -> bool:
    if isinstance(loader, Dataset):
        return not isinstance(loader, Iterable) and hasattr(loader, "__len__")
    return isinstance(loader, Sequence | torch.Tensor | np.ndarray)


def _is_stateful_loader(loader: Any) -> bool:
    return is_a(loader, "torchdata", "StatefulDataLoader")


def _is_plain(loader: Any) -> bool:
    """Whether a new DataLoader with the same settings would give the same batches."""
    return getattr(type(loader), "__iter__", None) is DataLoader.__iter__ or _is_stateful_loader(loader)


def _has_state(candidate: Any) -> bool:
    return is_stateful(candidate) and streams.has_whole_state(candidate)


def _identity(value: Any) -> Any:
    return value


class BatchSource:
    """One pass over one loader. There is a subclass for each kind of loader."""

    seeks = True  # it can start at any batch without loading those before

    def __init__(self, loader: Any, progress: PassProgress) -> None:
        self.loader, self.progress = loader, progress
        self.has_yielded = False
        self.follows_another = False  # an earlier pass over such a loader has ended
        self.running: Feed | None = None
        self.attributes: SamplerAttributes | None = None  # of its `holders()`, once it has begun

    def length(self) -> int | None:
        """The number of batches in the whole pass, including those from before a resume."""
        return length_of(self.loader)

    def holders(self) -> list[Any]:
        """The script's objects that decide the order."""
        return []

    def feed(self) -> Feed:
        """Yield the pass's batches, beginning after `progress.done` of them."""
        raise NotImplementedError

    def state(self) -> dict[str, Any] | None:
        """The loader's own state, if it has one with which a resume need not skip the batches already yielded."""
        return None


class _Sequence(BatchSource):
    """A list, tensor, array or map-style data set, whose items are the batches."""

    def feed(self) -> Feed:
        items, places = self.loader, range(self.progress.done, len(self.loader))
        if isinstance(items, list | tuple | range | torch.Tensor | np.ndarray):
            yield from map(items.__getitem__, places)
        else:
            fetcher = _Fetcher(items, _identity, batched=False)
            yield from (fetcher[place, self.progress.seed, None] for place in places)


class _Fetcher(Dataset[Any]):
    """A data set whose items are the batches of another."""

    def __init__(self, dataset: Any, collate: Callable[[Any], Any], batched: bool) -> None:
        self.dataset, self._collate = dataset, collate
        inner = dataset
        while type(inner) is Subset:  # it has `__getitems__` whether or not its data set does
            inner = inner.dataset
        self._at_once = batched and bool(getattr(inner, "__getitems__", None))
        self._by_sample = batched and not self._at_once
        self.seeder: SampleSeeder | None = None  # made in the process that loads

    def __getitem__(self, task: Task) -> Any:
        indices, seed, place = task
        if self.seeder is None:
            self.seeder = SampleSeeder(self.dataset, self._collate)
        if self._by_sample:
            indices = indices if type(indices) is list else list(indices)
            return self.seeder.load(self.dataset.__getitem__, self._collate, indices, seed, place)
        get = self.dataset.__getitems__ if self._at_once else self.dataset.__getitem__
        return self.seeder.load(get, lambda items: self._collate(items[0]), [indices], seed, place)


def _start_worker(initialize: Callable[[int], None] | None, worker: int) -> None:
    """Put the script's data set in the worker's info, in place of its wrapper, and call its `worker_init_fn`."""
    info: Any = get_worker_info()
    object.__setattr__(info, "dataset", info.dataset.dataset)
    if initialize:
        initialize(worker)


class _TaskSampler:
    """A sampler that is given the tasks of each pass in turn."""

    tasks: Iterator[Task]

    def __iter__(self) -> Iterator[Task]:
        return self.tasks


class _Indexed(BatchSource):
    """A DataLoader of a map-style data set."""

    def length(self) -> int | None:
        return order_of(self.loader, copy.copy(self.progress)).length

    def holders(self) -> list[Any]:
        return [each for each in samplers_of(self.loader) if not isinstance(each, DataLoader)]

    def feed(self) -> Feed:
        loader, progress = self.loader, self.progress
        set_epoch(samplers_of(loader), progress.number)
        order = order_of(loader, progress)
        batches, seed = iter(order), progress.seed
        places = zip(batches, count(progress.done))
        tasks = ((indices, seed, place if order.may_repeat_samples else None) for indices, place in places)
        fetcher = _Fetcher(loader.dataset, loader.collate_fn, loader.batch_sampler is not None)
        if not loader.num_workers:
            if loader not in _seeders:
                _seeders[loader] = SampleSeeder(loader.dataset, loader.collate_fn)
            fetcher.seeder = _seeders[loader]
            fetcher.seeder.refresh(loader.dataset, loader.collate_fn)
        if not loader.num_workers and not loader.pin_memory:
            yield from map(fetcher.__getitem__, tasks)
            return
        ours: Any = _idle_loaders.pop(loader, None)
        if ours is None:
            ours = DataLoader(
                fetcher,
                batch_size=None,
                sampler=_TaskSampler(),
                collate_fn=_identity,
                worker_init_fn=functools.partial(_start_worker, loader.worker_init_fn),
                **{name: getattr(loader, name) for name in _SETTINGS},
            )
            exempt(ours)
        ours.sampler.tasks, ours.generator = tasks, torch.Generator().manual_seed(seed)
        try:
            yield from ours
        finally:
            if loader.persistent_workers:
                ours.sampler.tasks = iter(())  # they refer to the loader, which is to be freed with its workers
                _idle_loaders[loader] = ours


class _Prepared(_Indexed):
    """A map-style DataLoader that Accelerate has prepared. `feed` repeats what its `__iter__` adds."""

    def feed(self) -> Feed:
        from accelerate.utils import send_to_device, synchronize_rng_states

        loader = self.loader
        if loader.synchronized_generator is not None:
            synchronize_rng_states(["generator"], loader.synchronized_generator)
        loader.begin()
        try:
            with contextlib.closing(super().feed()) as batches:
                batch = next(batches, _END)
                while batch is not _END:
                    following = next(batches, _END)
                    loader.end_of_dataloader = following is _END
                    if loader.device is not None:
                        batch = send_to_device(
                            batch, loader.device, non_blocking=getattr(loader, "_non_blocking", False)
                        )
                    yield batch
                    batch = following
        finally:
            loader.end()


class _Resumable(IterableDataset[Any]):
    """Wraps a stateful iterable, and adds to its state the random generators and whether it has ended.

    An iterable that ends in mid-batch may have reset itself for the next pass by the time that batch is trained on.
    """

    def __init__(self, dataset: Any, collate: object = None) -> None:
        self.dataset, self._collate = dataset, collate
        self._ended = False
        self._draws: Any = None

    def __iter__(self) -> Iterator[Any]:
        if self._draws is not None:
            self._set_generators()
        if not self._ended:
            yield from self.dataset
        self._ended = True

    def state_dict(self) -> dict[str, Any]:
        shared, *own = rng.capture(rng.generators_in(self.dataset, self._collate))
        shared.pop("cuda", None)
        # In a list, since torchdata takes dicts apart.
        return {"dataset": self.dataset.state_dict(), "ended": self._ended, "draws": [shared, *own]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.dataset.load_state_dict(state["dataset"])
        self._ended, self._draws = state["ended"], state["draws"]
        self._set_generators()

    def _set_generators(self) -> None:
        own = rng.generators_in(self.dataset, self._collate)
        # If some are only made as it is iterated, it cannot be told which is which.
        rng.reinstate(own if len(own) == len(self._draws) - 1 else [], self._draws)


def _collated(dataset: Any, size: int | None, drop_last: bool, collate: Callable[[Any], Any]) -> Iterator[Any]:
    """The batches of a DataLoader with no workers. Its own iterator would cost as much as swapping the generators."""
    items = iter(dataset)
    if size is None:
        yield from map(collate, items)
        return
    while len(batch := list(islice(items, size))) == size:
        yield collate(batch)
    if batch and not drop_last:
        yield collate(batch)


class _Iterated(BatchSource):
    """Anything that can only be iterated. It is resumed from its own state if it has one, and else by skipping."""

    _stateful: Any = None  # the object that has that state
    _stream: RandomStream
    seeks = False

    def holders(self) -> list[Any]:
        found = samplers_of(self.loader)
        datasets = [each.dataset for each in found if isinstance(each, DataLoader)]
        iterables = {id(each): each for each in datasets if isinstance(each, IterableDataset)}
        return [each for each in found if not isinstance(each, DataLoader)] + list(iterables.values())

    def feed(self) -> Feed:
        progress, data = self.progress, getattr(self.loader, "dataset", self.loader)
        if progress.resized and progress.done:
            raise resize_error(progress, "it can only be iterated")
        progress.order = progress.order or {}
        starts = progress.order.setdefault("starts", streams.starts(data))
        streams.set_starts(data, starts)
        try:
            yield from self._batches()
        finally:
            streams.set_starts(data, starts)

    def _batches(self) -> Feed:
        loader, progress = self.loader, self.progress
        holders = samplers_of(loader)
        set_epoch([each for each in holders if isinstance(each, DataLoader)] + self.holders(), progress.number)
        iterable, stateful, in_workers = self._iterable()
        loaders = [each for each in holders if isinstance(each, DataLoader)]
        data = [part for each in loaders for part in (each.dataset, each.collate_fn)] or [loader]
        stream = self._stream = stream_for(holders, progress, rng.generators_in(*data))
        skipped = progress.done
        if stateful is not None and progress.state is not None:
            skipped -= progress.state["done"]
            stream.run(stateful.load_state_dict, copy.deepcopy(progress.state["own"]))
        batches = stream.run(iter, iterable)
        self._stateful = stateful
        take = functools.partial(next, batches, _END)
        if not in_workers:
            take = functools.partial(stream.run, take)
        if any(take() is _END for _ in range(skipped)):
            raise StateError(
                f"{progress.label} ended before the {progress.done} batches that it had yielded at the "
                "checkpoint. Have it yield the same each time, or give it state_dict and load_state_dict"
            )
        while (batch := take()) is not _END:
            yield batch

    def _iterable(self) -> tuple[Any, Any, bool]:
        """What to iterate, what has its state, and whether other processes do the loading."""
        loader = self.loader
        if not isinstance(loader, DataLoader) and _has_state(loader):
            stateful: Any = _Resumable(loader)
            return stateful, stateful, False
        if not isinstance(loader, DataLoader) or not _is_plain(loader):
            return loader, None, False
        kept = _has_state(loader.dataset) and (not loader.num_workers or _is_stateful_loader(loader))
        dataset = _Resumable(loader.dataset, loader.collate_fn) if kept else loader.dataset
        stateful = dataset if kept else None
        if not loader.num_workers and not loader.pin_memory and not isinstance(dataset, IterDataPipe):
            return _collated(dataset, loader.batch_size, loader.drop_last, loader.collate_fn), stateful, False
        names = (*_SETTINGS, "batch_size", "drop_last", "collate_fn", "generator", "worker_init_fn")
        # Workers are not kept, since their draws would depend on the passes before.
        settings = {name: getattr(loader, name) for name in names}
        settings["persistent_workers"] = False
        if kept and loader.num_workers:
            settings["worker_init_fn"] = functools.partial(_start_worker, loader.worker_init_fn)
            settings["snapshot_every_n_steps"] = vars(loader)["snapshot_every_n_steps"]
            ours = stateful = type(loader)(dataset, **settings)
        else:
            ours = DataLoader(dataset, **settings)
        exempt(ours)
        return ours, stateful, loader.num_workers > 0

    def state(self) -> dict[str, Any] | None:
        if self._stateful is None:
            return None
        return {"done": self.progress.done, "own": copy.deepcopy(self._stream.run(self._stateful.state_dict))}
