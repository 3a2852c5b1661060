"""The random numbers that Trainer's training loader draws, recorded so that a resume can draw them again."""

import contextlib
import copy
import multiprocessing
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from phalanx_train.hf.data_attributes import DataAttributes
from phalanx_train.hf.owners import Owner
from phalanx_train.worker.batches.order import is_a
from phalanx_train.worker.contents import random_state, rng
from phalanx_train.worker.contents.holdings import is_stateful

States = dict[str, Any]  # by a generator's name

END = object()  # stands for the end of an iterator

_ATTRIBUTES, _FOLLOWED = _NOT_DRAWN = "attributes", "followed"  # the states that are no generator's


class LoaderGenerators:
    """The generators that a loader may draw on, by name: the global ones, and those that its parts hold.

    Args:
        owners: the loader's parts by role, such as its collator. One with a `state_dict` under the role `collator`
            counts as a generator itself.
        attributes: those of the parts. They count as a generator too.
    """

    def __init__(self, owners: dict[str, Any], device: torch.device, attributes: DataAttributes) -> None:
        self._owners, self._attributes = owners, attributes
        self._followed: list[Owner] = []
        self._global = _global_generators()
        if device.type == "cuda":
            self._global["cuda"] = torch.cuda.default_generators[device.index or 0]
        self.find()

    def find(self) -> None:
        """Search the parts again, since one may make its generator when it is first used."""
        found = {role: rng.generators_in(owner) for role, owner in self._owners.items()}
        self.own = {f"{role}.{n}": each for role, generators in found.items() for n, each in enumerate(generators)}
        if is_stateful(collator := self._owners.get("collator")):
            self.own["collator"] = collator
        self.own[_ATTRIBUTES] = self._attributes
        self._all = self._global | self.own | ({_FOLLOWED: self._followed} if self._followed else {})

    def follow(self) -> None:
        """Also count the numbers that the parts may read from the Trainer, as a batch is loaded ahead of its step."""
        self._followed = self._attributes.followed()
        self.find()

    def capture(self) -> States:
        """The state of each."""
        return {name: _state(each) for name, each in self._all.items()}

    def reinstate(self, states: States) -> None:
        """Give those that `states` names their state."""
        for name, state in states.items():
            if name in self._all:
                _set_state(self._all[name], state)

    @contextlib.contextmanager
    def kept(self) -> Iterator[None]:
        """A context that undoes its draws."""
        before = self.capture()
        try:
            yield
        finally:
            self.reinstate(before)


class DrawLog:
    """Takes items from a sampler or a stream, and records what it needs to take the same ones again.

    A generator's state is recorded only where the iterator draws on it after other code has, such as dropout.

    Args:
        marks: those states, by the item's number. It is added to.
        known: the number of items that were taken before the checkpoint. Those are repeated, and not recorded.
        is_stream: also record the attributes that other code has changed, since later items may depend on them.
    """

    def __init__(
        self, generators: LoaderGenerators, marks: dict[int, States], known: int, is_stream: bool = False
    ) -> None:
        self._generators, self._marks, self._known, self._is_stream = generators, marks, known, is_stream
        self._left: dict[str, str] = {}  # the fingerprints after the last item
        self._undisturbed: set[str] = set()  # those on which no other code has drawn since their last mark
        self._drawn: dict[str, str] | None = None  # the fingerprints before the collator ran
        self._is_recording = False

    def take(self, iterator: Iterator[Any], number: int) -> Any:
        """The iterator's next item, which has this number; or `END`."""
        self._is_recording = number >= self._known
        if not self._is_recording:
            self._generators.reinstate(self._marks.get(number, {}))
            return next(iterator, END)
        states, self._drawn = self._generators.capture(), None
        before = _fingerprints(states)
        self._undisturbed = {name for name in self._undisturbed if before.get(name) == self._left.get(name)}
        changed = {name for name in _NOT_DRAWN if self._is_stream and before.get(name) != self._left.get(name)}
        item = next(iterator, END)
        self._left = _fingerprints(self._generators.capture())
        drawn = self._drawn or self._left
        moved = {name for name in before if name not in _NOT_DRAWN and drawn.get(name) != before[name]}
        if marked := moved - self._undisturbed | changed:
            self._marks[number] = {name: states[name] for name in sorted(marked)}
            self._undisturbed |= marked
        return item

    def before_collating(self) -> None:
        """Note that the item's further draws are the collator's, on which later items do not depend."""
        if self._is_recording:
            self._drawn = _fingerprints(self._generators.capture())


class WorkerDraws:
    """Stands in for a loader's `collate_fn`, and `start` for its `worker_init_fn`, to see whether its workers draw.

    A count that the data set or the collator keeps is taken for a draw.

    Attributes:
        drew: a flag in shared memory, which a worker sets.
    """

    def __init__(self, collate: Callable[[Any], Any], initialize: Callable[[int], None] | None, drew: bool) -> None:
        self._collate, self._initialize = collate, initialize
        self.drew = multiprocessing.RawValue("b", drew)
        self._generators: LoaderGenerators | None = None
        self._first: dict[str, str] = {}
        self._has_collated = False

    def start(self, worker: int) -> None:
        """Start a worker, and note the state of its generators."""
        if self._initialize:
            self._initialize(worker)
        info: Any = torch.utils.data.get_worker_info()
        parts, cpu = {"data": info.dataset, "collator": scripts_collator(self._collate)}, torch.device("cpu")
        self._attributes = DataAttributes(parts, cpu)
        self._generators = LoaderGenerators(parts, cpu, self._attributes)
        self._first = _fingerprints(self._generators.capture())

    def __call__(self, samples: Any) -> Any:
        """Collate, and set the flag if a generator has changed."""
        batch = self._collate(samples)
        if self._generators and not self.drew.value:
            if not self._has_collated:
                self._generators.find()
                self._has_collated = True
            self._attributes.assume_caches()
            if _fingerprints(self._generators.capture()) != self._first:
                self.drew.value = True
        return batch


def scripts_collator(collate: Any) -> Any:
    """The script's collator, which Trainer may have wrapped to remove columns."""
    return collate.data_collator if is_a(collate, "transformers", "RemoveColumnsCollator") else collate


def _global_generators() -> dict[str, Any]:
    numpy = np.random.normal.__self__  # type: ignore[attr-defined]
    return {"python": random, "numpy": numpy, "torch": torch.default_generator}


def _state(generator: Any) -> Any:
    """A copy of its state. Torch's is an array, since a checkpoint gets another layout with each new tensor."""
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy()
    if isinstance(generator, DataAttributes):
        return generator.capture()
    if isinstance(generator, list):
        return [{name: each for name, each in owner.items() if type(each) in (bool, int, float)} for owner in generator]
    return copy.deepcopy(generator.state_dict()) if is_stateful(generator) else random_state.of(generator)


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.tensor(state, device="cpu"))
    elif isinstance(generator, DataAttributes):
        generator.reinstate(state)
    elif isinstance(generator, list):
        for owner, numbers in zip(generator, state, strict=False):
            owner.values.update(numbers)
    elif is_stateful(generator):
        generator.load_state_dict(copy.deepcopy(state))
    else:
        random_state.put(generator, state)


def _fingerprints(states: States) -> dict[str, str]:
    """For use in this process only."""
    ids = [id(each) for each in states[_ATTRIBUTES].values()]  # a list may be long, and is copied only if it changes
    return {name: str(ids) if name == _ATTRIBUTES else rng.fingerprint(state) for name, state in states.items()}
