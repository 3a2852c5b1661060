"""Finds, saves and restores a loader's random generators, and detects whether its workers draw random numbers."""

import contextlib
import functools
import gc
import logging
import multiprocessing
import random
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import xxhash

from phalanx_train.worker.contents import random_state
from phalanx_train.worker.contents.holdings import GENERATORS, SCALARS

WATCHED_BATCHES = 8  # a data set that has drawn nothing in so many is taken never to draw
_DEPTH, _MAX_ITEMS, _MAX_OBJECTS = 12, 256, 5000  # of the search in a data set. A longer collection is its data
_OPAQUE = (type, types.ModuleType, torch.Tensor, np.ndarray, logging.Logger)


def held(kind: type | tuple[type, ...], *owners: object) -> list[Any]:
    """The objects of a kind among `owners` and all that they hold, such as a `Subset`'s data set and its transforms."""
    seen: set[int] = set()
    found, level = [], list(owners)
    for _ in range(_DEPTH):
        inner: list[Any] = []
        for each in level:
            if type(each) in SCALARS or id(each) in seen or len(seen) > _MAX_OBJECTS:
                continue
            seen.add(id(each))
            if issubclass(type(each), kind):
                found.append(each)
            else:
                inner += _within(each)
        level = inner
    return found


def _within(holder: Any) -> list[Any]:
    kind = type(holder)
    # Hugging Face's streams draw on copies of their generators, so as to repeat themselves.
    if issubclass(kind, _OPAQUE) or str(kind.__module__).startswith(("datasets.", "phalanx_train.")):
        return []
    if issubclass(kind, dict | list | tuple):
        return list(holder.values() if isinstance(holder, dict) else holder) if len(holder) <= _MAX_ITEMS else []
    if kind in (types.MethodType, types.BuiltinMethodType):
        return [holder.__self__]
    if kind is functools.partial:
        return [holder.func, holder.args, holder.keywords]
    if kind is types.FunctionType:
        named = [holder.__globals__.get(name) for name in holder.__code__.co_names]
        return [each for each in named + gc.get_referents(*holder.__closure__ or ()) if type(each) in GENERATORS]
    attributes = getattr(holder, "__dict__", {})
    methods = [getattr(kind, name, None) for name in ("__getitem__", "__iter__", "__call__")]  # may name a global one
    return [*attributes.values(), *methods] if isinstance(attributes, dict) else []


def generators_in(*owners: object) -> list[Any]:
    """The random generators that `owners` hold, other than the global ones."""
    return list(filter(is_own, held(GENERATORS, *owners)))


def is_own(generator: object) -> bool:
    """Whether the generator has a state and is not one of the global ones."""
    shared = (torch.default_generator, random.seed.__self__, np.random.normal.__self__)  # type: ignore[attr-defined]
    return not isinstance(generator, random.SystemRandom) and not any(generator is each for each in shared)


def states(generators: Sequence[Any]) -> list[Any]:
    """The state of each generator, whatever its library."""
    return [random_state.of(each) for each in generators]


def set_states(generators: Sequence[Any], saved: Sequence[Any]) -> None:
    """Give each generator its state from `states`."""
    for generator, state in zip(generators, saved, strict=False):  # a sampler may make its own at its first pass
        random_state.put(generator, state)


def capture(generators: Sequence[Any]) -> list[Any]:
    """The state of the global generators, followed by the state of each of these."""
    return [random_state.capture(), *states(generators)]


def reinstate(generators: Sequence[Any], saved: list[Any]) -> None:
    """Restore the global generators, and these, from `capture`."""
    random_state.reinstate(saved[0])
    set_states(generators, saved[1:])


@contextlib.contextmanager
def kept(generators: Sequence[Any]) -> Iterator[None]:
    """A context that restores the global generators, and these, when it ends."""
    before = capture(generators)
    try:
        yield
    finally:
        reinstate(generators, before)


def fingerprint(value: object) -> str:
    """A checksum of a batch or a state that is the same in any process."""
    checksum = xxhash.xxh3_64()

    def add(each: Any, depth: int) -> None:
        if type(each) is torch.Tensor and each.layout is torch.strided and not (each.is_nested or each.is_quantized):
            flat = torch.empty(each.numel(), dtype=each.dtype, device="cpu").copy_(each.detach().reshape(-1))
            checksum.update(flat.view(torch.uint8).numpy().tobytes())
        elif isinstance(each, np.ndarray | np.generic) and each.dtype != object:
            checksum.update(each.tobytes())
        elif isinstance(each, str | bytes | int | float):
            checksum.update(ascii(each).encode())
        elif depth:
            fields = each if isinstance(each, Mapping) else getattr(each, "__dict__", {})
            for inner in each if isinstance(each, list | tuple) else fields.values():
                add(inner, depth - 1)

    add(value, 6)
    return checksum.hexdigest()


class WatchedCollator:
    """Wraps `collate_fn` in a loader's workers, and sets the shared flag `drew` if they draw random numbers."""

    def __init__(self, collate: Callable[[Any], Any]) -> None:
        self.collate = collate
        self.drew = multiprocessing.RawValue("b", 0)
        self._seen: list[str] = []

    def __call__(self, samples: Any) -> Any:
        """Collate, and for a worker's first batches compare its generators' states with the first."""
        batch = self.collate(samples)
        if len(self._seen) < WATCHED_BATCHES and (worker := torch.utils.data.get_worker_info()):
            own = states(generators_in(worker.dataset, self.collate))
            self._seen.append(fingerprint([random.getstate(), np.random.get_state(), torch.get_rng_state(), own]))
            if self._seen[-1] != self._seen[0]:
                self.drew.value = 1
        return batch
