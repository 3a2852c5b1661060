"""Seeds the random generators for the code that loads data, and then restores them for the training code."""

import _random
import copy
import ctypes
import functools
import hashlib
import operator
import pickle
import random
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from phalanx_train.worker.contents import random_state
from phalanx_train.worker.contents.rng import generators_in

T = TypeVar("T")

_MT19937_BYTES = 625 * 4  # the state's 624 words, and the index of the next


def derive_seed(*values: object) -> int:
    """A 63-bit seed that is derived from plain values, and is the same in every process."""
    return int.from_bytes(hashlib.blake2b(repr(values).encode(), digest_size=8).digest()) >> 1


def hash_index(index: Any) -> int:
    """An integer for any index that a sampler may yield, which is the same in every process."""
    try:
        return operator.index(index)
    except TypeError:
        if isinstance(index, torch.Tensor | np.ndarray):
            index = index.tolist()
        if isinstance(index, list | tuple):
            return hash(tuple(map(hash_index, index)))
        return derive_seed(index) if isinstance(index, str | bytes | float | slice) else 0


class GeneratorHandle(NamedTuple):
    """One interface to any library's random generator. `save` gives equal values for equal states."""

    save: Callable[[], Any]
    load: Callable[[Any], object]
    seed: Callable[[int], object]


def global_generators() -> list[GeneratorHandle]:
    """The global generators of torch (for the CPU), Python and NumPy.

    The last two are copied as raw memory, since their getters and setters take longer than a batch of cheap items does.
    """
    python = random.seed.__self__  # type: ignore[attr-defined]
    return [_torch(torch.default_generator), _python(python), _numpy()]


def _memory(address: int, size: int) -> memoryview:
    return memoryview((ctypes.c_char * size).from_address(address)).cast("B")


def _fields(instance: object, kind: type) -> memoryview:
    """The C fields that `kind` adds to an object."""
    return _memory(id(instance) + object.__basicsize__, kind.__basicsize__ - object.__basicsize__)


def _torch(generator: torch.Generator) -> GeneratorHandle:
    return GeneratorHandle(
        lambda: generator.get_state().numpy().tobytes(),
        lambda state: generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8)),
        generator.manual_seed,
    )


def _python(instance: Any) -> GeneratorHandle:
    words = _fields(instance, _random.Random)

    def load(state: Any) -> None:
        words[:], instance.gauss_next = state

    return GeneratorHandle(lambda: (words.tobytes(), instance.gauss_next), load, instance.seed)


def _numpy() -> GeneratorHandle:
    instance = np.random.normal.__self__  # type: ignore[attr-defined]
    bits = np.random.get_bit_generator()  # type: ignore[attr-defined]
    if type(bits) is not np.random.MT19937:
        return GeneratorHandle(lambda: instance.get_state(legacy=False), instance.set_state, np.random.seed)
    words = _memory(bits.ctypes.state_address, _MT19937_BYTES)
    fields = _fields(instance, np.random.RandomState)  # among them the second of a pair of normal draws

    def load(state: Any) -> None:
        words[:], fields[:], _ = state

    return GeneratorHandle(lambda: (words.tobytes(), fields.tobytes(), bits), load, instance.seed)


def handle_of(generator: Any) -> GeneratorHandle:
    """The handle of a generator that a sampler or a data set holds."""
    if isinstance(generator, torch.Generator):
        return _torch(generator)
    if isinstance(generator, random.Random):
        return _python(generator)
    return GeneratorHandle(  # pickled, since NumPy's states have arrays, which `==` cannot take
        lambda: pickle.dumps(random_state.of(generator)),
        lambda state: random_state.put(generator, pickle.loads(state)),
        generator.seed if isinstance(generator, np.random.RandomState) else functools.partial(_reseed, generator),
    )


def _reseed(generator: np.random.Generator, seed: int) -> None:
    generator.bit_generator.state = type(generator.bit_generator)(seed).state
    random_state.reset_seed_sequence(generator, entropy=seed)


def seed_of(generator: Any) -> int:
    """A number that stands for the seed that the script gave the generator. The generator is not advanced."""
    if isinstance(generator, torch.Generator):
        return generator.initial_seed()
    if isinstance(generator, random.Random):
        return copy.copy(generator).getrandbits(63)
    return derive_seed(copy.deepcopy(generator).bytes(8))


def _seed32(seed: int, key: int) -> int:
    """A seed of 32 bits, which is all that torch and NumPy take. The hash of integers is the same in every process."""
    return hash((seed, key)) >> 16 & 0xFFFFFFFF


class SampleSeeder:
    """Seeds the global generators, and those that `owners` hold, for each sample and for the collator.

    Seeding costs more than a cheap item does. So after the first batch it seeds only the generators that have been
    used, and a batch that turns out to use another is loaded again.
    """

    def __init__(self, *owners: object) -> None:
        self._owners, self._is_new = owners, True
        self._find(generators_in(*owners))

    def _find(self, own: list[Any]) -> None:
        self._own, self._generators = own, global_generators() + list(map(handle_of, own))
        self._saves = [each.save for each in self._generators]
        self._for_samples: set[int] = set()
        self._for_batch: set[int] = set()
        self._known = False

    def refresh(self, *owners: object) -> bool:
        """Search for the owners' generators again, and return whether they have changed."""
        self._owners = owners
        own = generators_in(*self._owners)
        if changed := list(map(id, own)) != list(map(id, self._own)):
            self._find(own)
        return changed

    def load(
        self,
        get: Callable[[Any], Any],
        collate: Callable[[Any], Any],
        indices: Sequence[Any],
        seed: int,
        place: int | None,
    ) -> Any:
        """Load the batch `collate([get(index) for index in indices])`, with each call seeded.

        `place` is the batch's index in its pass. It is given if a sample may repeat, so that it then gets other draws.
        """
        if self._is_new:
            batch = self._load(get, collate, indices, seed, place)
            self._is_new = False
            if not self.refresh(*self._owners):  # a data set may make its generator when it is first asked for a sample
                return batch
        return self._load(get, collate, indices, seed, place)

    def _load(self, get: Any, collate: Any, indices: Sequence[Any], seed: int, place: int | None) -> Any:
        before = [save() for save in self._saves]
        after = None
        try:
            if self._known:
                if self._for_batch or self._for_samples:
                    batch = self._load_seeded(get, collate, indices, seed, place)
                else:
                    batch = collate([get(index) for index in indices])
                after = [save() for save in self._saves]
                if after == before:
                    return batch
                seeded = self._for_batch | self._for_samples
                if not self._unexpected_draw and all(n in seeded or after[n] == before[n] for n in range(len(after))):
                    return batch
                after = None
            return self._load_and_observe(get, collate, indices, seed, place)
        finally:
            if after != before:
                for number, generator in enumerate(self._generators):
                    if after is None or after[number] != before[number]:
                        generator.load(before[number])

    _unexpected_draw = False  # a sample drew on a generator that only the collator was known to use

    def _load_seeded(self, get: Any, collate: Any, indices: Sequence[Any], seed: int, place: int | None) -> Any:
        """Load a batch, and seed only the generators that are known to be used."""
        keys = _keys(indices, place)
        others = [self._generators[number].save for number in self._for_batch - self._for_samples]
        before = [save() for save in others]
        seeders = [(self._generators[number].seed, seed + number) for number in self._for_samples]
        samples = []
        for index, key in zip(indices, keys, strict=True):
            for seed_with, base in seeders:
                seed_with(_seed32(base, key))
            samples.append(get(index))
        self._unexpected_draw = before != [save() for save in others]
        key = hash(tuple(keys))
        for number in self._for_batch | self._for_samples:
            self._generators[number].seed(_seed32(seed - 1 - number, key))
        return collate(samples)

    def _load_and_observe(self, get: Any, collate: Any, indices: Sequence[Any], seed: int, place: int | None) -> Any:
        """Load a batch, seed every generator, and record which are used."""

        def call(function: Any, argument: Any, bases: range, key: int, drawn: set[int]) -> Any:
            for generator, base in zip(self._generators, bases, strict=True):
                generator.seed(_seed32(base, key))
            seeded = [generator.save() for generator in self._generators]
            result = function(argument)
            drawn.update(n for n, generator in enumerate(self._generators) if generator.save() != seeded[n])
            return result

        count = len(self._generators)
        keys, bases = _keys(indices, place), range(seed, seed + count)
        samples = [call(get, index, bases, key, self._for_samples) for index, key in zip(indices, keys, strict=True)]
        self._known, self._unexpected_draw = True, False
        return call(collate, samples, range(seed - 1, seed - 1 - count, -1), hash(tuple(keys)), self._for_batch)


def _keys(indices: Sequence[Any], place: int | None) -> list[int]:
    keys = [index if type(index) is int else hash_index(index) for index in indices]
    return keys if place is None else [hash((key, place, column)) for column, key in enumerate(keys)]


class RandomStream:
    """Separate states for the global generators and some others, which are in place only while a function runs."""

    def __init__(self, seed: int, own: Sequence[tuple[GeneratorHandle, int]] = ()) -> None:
        seeds = [(generator, derive_seed(seed, n)) for n, generator in enumerate(global_generators())] + list(own)
        self._generators = [generator for generator, _ in seeds]
        outer = self._save()
        for generator, each in seeds:
            generator.seed(each & 0xFFFFFFFF)
        self._states = self._swap(outer)

    def run(self, function: Callable[..., T], *arguments: Any) -> T:
        """Call the function with this stream's states in place, and then restore the caller's."""
        outer = self._swap(self._states)
        try:
            return function(*arguments)
        finally:
            self._states = self._swap(outer)

    def _save(self) -> list[Any]:
        return [generator.save() for generator in self._generators]

    def _swap(self, states: list[Any]) -> list[Any]:
        previous = self._save()
        for generator, state in zip(self._generators, states, strict=True):
            generator.load(state)
        return previous
