"""`state.batches` over data that has generators or state of its own."""

import itertools
import random
from collections import deque
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, IterableDataset, Subset

from phalanx_train.errors import StateError
from tests.worker.test_batches import Kept, Noisy, Run, assert_resumes, loader_of, passes, two_epochs

pytestmark = pytest.mark.filterwarnings("ignore:.*(set_vital|pin_memory|worker processes)")

GENERATORS = {
    "Python's": lambda: random.Random(1),
    "torch's": lambda: torch.Generator().manual_seed(1),
    "NumPy's": lambda: np.random.default_rng(1),
    "Philox": lambda: np.random.Generator(np.random.Philox(1)),
    "RandomState": lambda: np.random.RandomState(1),
}


class Jitter:
    def __init__(self, make=GENERATORS["NumPy's"], lazy=False):
        self.make, self.rng = make, None if lazy else make()

    def __call__(self, value):
        self.rng = self.rng or self.make()
        if isinstance(self.rng, torch.Generator):
            return value, torch.rand((), generator=self.rng).item()
        return value, self.rng.random()


class Own(Noisy, Jitter):
    def __init__(self, *arguments, **options):
        Noisy.__init__(self)
        Jitter.__init__(self, *arguments, **options)

    def __getitem__(self, index):
        return self(index)


class Spawning(Own):
    def __getitem__(self, index):
        return index, self.rng.spawn(1)[0].random()


class Transformed(Noisy):
    def __init__(self):
        super().__init__(5)
        self.transform = SimpleNamespace(steps=[Jitter()])

    def __getitem__(self, index):
        return self.transform.steps[0](index)


class TransformedFlow(IterableDataset):
    def __init__(self):
        self.transform = Jitter()

    def __iter__(self):
        return map(self.transform, range(7))


class KeptWithGenerator(Kept):
    """Its state lacks its generator."""

    def __init__(self):
        super().__init__()
        self.transform = Jitter()

    def __iter__(self):
        return map(self.transform, super().__iter__())


class Rotating:
    def __init__(self):
        self.order, self.progress = deque(range(8)), SimpleNamespace(passes=0)

    def __iter__(self):
        self.progress.passes += 1
        self.order.rotate(self.progress.passes)
        return iter(list(self.order))


class Shards(IterableDataset):
    def __init__(self):
        self.files = [Path(f"{number}.bin") for number in range(7)]

    def __iter__(self):
        random.shuffle(self.files)
        return (int(each.stem) for each in self.files)


OWN = {
    "paths that are shuffled in place": lambda: loader_of(Shards()),
    **{name: lambda make=make: loader_of(Own(make), shuffle=True) for name, make in GENERATORS.items()},
    "made at first use": lambda: loader_of(Own(lazy=True)),
    "in a transform": lambda: loader_of(Subset(ConcatDataset([Transformed(), Transformed()]), range(1, 9))),
    "in a collator": lambda: loader_of(collate_fn=Jitter()),
    "no loader": Own,
    "children of its generator": lambda: loader_of(Spawning(), shuffle=True),
    "iterable": lambda: loader_of(TransformedFlow(), collate_fn=Jitter()),
    "iterable with state": lambda: loader_of(KeptWithGenerator(), collate_fn=Jitter()),
    "sampler with nested state": lambda: loader_of(sampler=Rotating()),
}


@pytest.mark.parametrize("name", OWN)
def test_data_with_generators_or_state_of_its_own_resumes_exactly(name):
    assert_resumes(two_epochs(OWN[name]))


@pytest.mark.parametrize("name", GENERATORS)
def test_own_draws_differ_by_sample_and_pass_and_leave_the_generator_alone(name):
    data = Own(GENERATORS[name])
    assert len({value for each in passes(loader_of(data)) for samples, _ in each for _, value in samples}) == 20
    assert data[0] == Own(GENERATORS[name])[0]


def test_own_draws_are_the_same_in_workers():
    assert passes(loader_of(Own(), num_workers=2)) == passes(loader_of(Own()))


def test_a_sampler_that_goes_on_with_one_iterator_is_refused():
    class Endless:
        def __init__(self):
            self.indices = itertools.cycle(range(10))

        def __len__(self):
            return 7

        def __iter__(self):
            return itertools.islice(self.indices, 7)

    with pytest.raises(StateError, match=r"Endless\.indices is an iterator.*set_epoch"):
        two_epochs(lambda: loader_of(sampler=Endless()))(run := Run())
    assert run.steps == 0


def test_a_sampler_whose_one_pass_is_endless_may_keep_its_iterator():
    class Endless:
        def __init__(self):
            self.indices = itertools.cycle(range(10))

        def __iter__(self):
            return self.indices

    def script(run):
        batches = run.batches(loader_of(sampler=Endless()))
        while run.steps < 5:
            run.step(next(batches))

    assert_resumes(script)


def test_itertools_cycle_is_refused_for_training_only():
    run = Run()
    with torch.no_grad():
        assert next(itertools.cycle(run.batches([1, 2]))) == 1
    with pytest.raises(StateError, match=r"itertools\.cycle.*yield from state\.batches"):
        next(itertools.cycle(run.batches(loader_of())))
