"""`state.epochs` and `state.batches`, in one process: each script is resumed from each of its checkpoints."""

import copy
import random
from collections import Counter
from functools import partial
from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    Subset,
    SubsetRandomSampler,
    WeightedRandomSampler,
    get_worker_info,
)
from torchdata.stateful_dataloader import StatefulDataLoader
from tqdm import tqdm

from phalanx_train.errors import StateError
from phalanx_train.shards import tree
from phalanx_train.worker.batches.iterables import Batches, Epochs
from phalanx_train.worker.batches.position import Position
from phalanx_train.worker.contents import random_state

pytestmark = pytest.mark.filterwarnings("ignore:.*(set_vital|pin_memory|worker processes)")


def draw():
    return torch.rand(()).item(), random.gauss(), np.random.randn()


def seed_all(seed):
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)


class Noisy(Dataset):
    def __init__(self, size=10):
        self.size, self.loaded = size, []

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.loaded.append(index)
        return int(index), draw()


class Rare(Noisy):
    """Draws for few samples, and on another generator for each."""

    def __getitem__(self, index):
        return index, {5: random.random, 7: np.random.randn, 9: lambda: torch.rand(()).item()}.get(index, int)()


class AtOnce(Noisy):
    def __getitems__(self, indices):
        return [(index, draw()) for index in indices]


class Flow(IterableDataset):
    def __iter__(self):
        return ((index, draw()) for index in range(7))


class Kept(IterableDataset):
    def __init__(self):
        self.at, self.loaded = 0, []

    def __iter__(self):
        while self.at < 7:
            self.at += 1
            self.loaded.append(self.at)
            yield self.at, draw()
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


class Lazy:
    """A sampler that draws as it goes, on its own generator and on a global one."""

    def __init__(self):
        self.rng = np.random.default_rng(3)

    def __iter__(self):
        return (int(self.rng.integers(5)) + random.randrange(5) for _ in range(8))


class Buckets:
    """Each pass leaves it in another state."""

    def __init__(self):
        self.buckets, self.passes = [[0, 1, 2], [3, 4], [5, 6, 7]], 0

    def __iter__(self):
        random.Random(self.passes).shuffle(self.buckets)
        for bucket in self.buckets:
            random.shuffle(bucket)
            yield bucket
        self.passes += 1


class Files(IterableDataset):
    def __init__(self):
        self.names, self.rng = np.arange(7), random.Random(1)

    def __iter__(self):
        np.random.shuffle(self.names)
        return ((name, self.rng.random()) for name in self.names.tolist())


class Wrapping(DataLoader):
    def __iter__(self):
        return (("wrapped", batch) for batch in super().__iter__())


def collate(samples):
    return samples, draw()


def loader_of(data=None, kind=DataLoader, **options):
    batching = {} if "batch_sampler" in options else {"batch_size": 3}
    return kind(Noisy() if data is None else data, **{"collate_fn": collate, **batching, **options})


class Run:
    """What State does around a Position. `log` stands for the objects that it saves."""

    def __init__(self, saved=None, resized=False, seed=0):
        seed_all(seed)
        self.position = Position(lambda _: self.save(), self.rewind)
        self.epochs, self.batches = partial(Epochs, self.position), partial(Batches, self.position)
        self.log, self.checkpoints = [], []
        if saved:
            (tensors, encoded), log, draws = saved
            self.log = list(log)
            self.position.reinstate(tree.unflatten(encoded, tensors.get)["position"], resized)
            random_state.reinstate(draws)

    def save(self):
        self.checkpoints.append(
            (tree.flatten({"position": self.position.capture()}), list(self.log), random_state.capture())
        )

    def rewind(self):
        log, draws = list(self.log), random_state.capture()

        def undo():
            self.log[:] = log
            random_state.reinstate(draws)

        return undo

    def step(self, *seen):
        self.log.append((*seen, draw()))
        self.position.commit()
        self.save()

    @property
    def steps(self):
        return len(self.log)


def assert_resumes(script, every=1):
    """The resumed script has another seed, as one that sets none would."""
    whole = Run()
    script(whole)
    assert len(whole.checkpoints) > 3
    for number, saved in list(enumerate(whole.checkpoints))[::every]:
        resumed = Run(saved, seed=1)
        script(resumed)
        assert resumed.log == whole.log, f"from checkpoint {number}"
        if resumed.checkpoints and every == 1:
            again = Run(resumed.checkpoints[0], seed=2)
            script(again)
            assert again.log == whole.log, f"from the checkpoint after {number}"
    return whole.log


def two_epochs(make):
    def script(run):
        with torch.random.fork_rng():  # a script makes its loader before its State
            loader = make()
        for epoch in run.epochs(2):
            for index, batch in run.batches(loader).enumerate():
                run.step(epoch, index, batch)
            run.log.append(("end", epoch, draw()))

    return script


def seeded():
    return torch.Generator().manual_seed(5)


LOADERS = {
    "sequential": loader_of,
    "shuffled": lambda: loader_of(shuffle=True, drop_last=True),
    "generator": lambda: loader_of(shuffle=True, generator=seeded()),
    "distributed": lambda: loader_of(sampler=DistributedSampler(range(10), 2, 1)),
    "weighted": lambda: loader_of(sampler=WeightedRandomSampler([1, 5, 2], 8)),
    "subset": lambda: loader_of(sampler=SubsetRandomSampler(range(2, 9), generator=seeded())),
    "custom": lambda: loader_of(sampler=Lazy()),
    "batch sampler": lambda: loader_of(batch_sampler=[[1, 2], [5], [0, 3, 4]]),
    "sampler that changes itself": lambda: loader_of(batch_sampler=Buckets()),
    "iterable that changes itself": lambda: loader_of(Files()),
    "unbatched": lambda: loader_of(Noisy(3), batch_size=None, shuffle=True),
    "pinned": lambda: loader_of(shuffle=True, pin_memory=True),
    "rare draws": lambda: loader_of(Rare(), batch_size=2, collate_fn=list),
    "rare draws and a collator's": lambda: loader_of(Rare(), batch_size=2),
    "getitems": lambda: loader_of(AtOnce(), shuffle=True),
    "torchdata": lambda: loader_of(kind=StatefulDataLoader, shuffle=True),
    "subclass": lambda: loader_of(kind=Wrapping, shuffle=True, generator=seeded()),
    "iterable": lambda: loader_of(Flow()),
    "iterable with state": lambda: loader_of(Kept()),
    "torchdata's iterable": lambda: loader_of(Kept(), kind=StatefulDataLoader),
    "list": lambda: [3, 1, 2],
    "data set": lambda: Noisy(3),
    "bare iterable": Flow,
    "bare iterable with state": Kept,
}
WITH_WORKERS = {
    "persistent": lambda: loader_of(shuffle=True, num_workers=2, persistent_workers=True),
    "iterable": lambda: loader_of(Flow(), num_workers=2, persistent_workers=True),
    "torchdata's iterable": lambda: loader_of(Kept(), kind=StatefulDataLoader, num_workers=2),
}


@pytest.mark.parametrize("name", LOADERS)
def test_every_kind_of_loader_resumes_exactly(name):
    assert_resumes(two_epochs(LOADERS[name]))


@pytest.mark.slow(but=["iterable"])
@pytest.mark.parametrize("name", WITH_WORKERS)
def test_loaders_with_workers_resume_exactly(name):
    assert_resumes(two_epochs(WITH_WORKERS[name]), every=3)


def shuffled(size=10):
    return loader_of(Noisy(size), shuffle=True)


def evaluate(run, loader, limit=None):
    run.log.append(("score", list(islice(run.batches(loader), limit))))


def code_at_the_top(run):
    for epoch in run.epochs(3):
        run.log.append(("top", epoch))
        for batch in run.batches(loader_of(Subset(Noisy(), torch.randperm(10)[:7].tolist()))):
            run.step(batch)


def two_passes_and_evaluations(run):
    train, held_out = shuffled(), shuffled()
    evaluate(run, held_out) if not run.log else list(run.batches(held_out))
    for _ in run.epochs(2):
        evaluate(run, held_out)
        for _ in range(2):
            for index, batch in run.batches(train).enumerate():
                if index == 1:
                    evaluate(run, held_out, 2)
                run.step(batch)
            run.log.append(("between", draw()))
        evaluate(run, held_out)


def zipped(run):
    first, second = shuffled(), shuffled()
    for _ in tqdm(run.epochs(2), disable=True):
        bar = tqdm(zip(run.batches(first), run.batches(second), strict=False), disable=True)
        for pair in bar:
            run.step(pair)
        del bar
        for batch in run.batches(second):
            run.step(batch)


def left_early(run):
    batches = run.batches(shuffled())
    for _ in run.epochs(3):
        held = batches.enumerate()
        for index, batch in held:
            if index == 2:
                break
            run.step(index, batch)


def accumulating(run):
    loader = shuffled(17)
    for _ in run.epochs(2):
        batches, pending = run.batches(loader), []
        for index, batch in batches.enumerate():
            pending.append(batch)
            if index % 4 == 3 or index + 1 == len(batches):
                run.step(pending)
                pending = []


def cycling(run):
    def for_ever(loader):
        while True:
            yield from run.batches(loader)

    train, other = shuffled(), for_ever(shuffled(7))
    for _ in run.epochs(3):
        for batch in run.batches(train):
            run.step(batch, next(other))


def renewing(run):
    train, small = shuffled(), shuffled(7)
    other = iter(run.batches(small))
    for _ in run.epochs(3):
        for batch in run.batches(train):
            if (extra := next(other, None)) is None:
                other = iter(run.batches(small))
                extra = next(other)
            run.step(batch, extra)


def two_loops(run):
    for count in (2, 1):
        for epoch in run.epochs(count):
            for batch in run.batches(shuffled()):
                run.step(count, epoch, batch)


def by_steps(run):
    train, held_out = shuffled(), shuffled(5)
    example = next(iter(run.batches(train)))
    while run.steps < 11:
        for batch in run.batches(train):
            if run.steps >= 11:
                break
            run.step(batch, run.position.epoch, example, list(run.batches(held_out)) if run.steps % 3 else None)


def own_range(run):
    first, second = shuffled(), shuffled(5)
    for epoch in range(run.position.epoch, 2):
        for loader in (first, second):
            for batch in run.batches(loader):
                run.step(epoch, batch)


def one_call_a_step(run):
    loader = shuffled()
    while run.steps < 9:
        if batch := next(run.batches(loader), None):
            run.step(batch)


def one_generator(run):
    stream = (draw() for _ in range(100))
    while run.steps < 6:
        run.step(next(run.batches(stream)))


def new_loader_for_each_pass(run):
    for epoch in range(run.position.epoch, 3):
        for batch in run.batches(shuffled()):
            run.step(epoch, batch)


SCRIPTS = [code_at_the_top, two_passes_and_evaluations, zipped, left_early, accumulating, cycling, renewing]


@pytest.mark.parametrize(
    "script", [*SCRIPTS, two_loops, by_steps, own_range, one_call_a_step, one_generator, new_loader_for_each_pass]
)
def test_every_shape_of_loop_resumes_exactly(script):
    assert_resumes(script)


def indices(batches):
    return [[sample[0] for sample in samples] for samples, _ in batches]


def passes(loader, count=2, seed=0):
    run = Run(seed=seed)
    return [list(run.batches(loader)) for _ in run.epochs(count)]


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize(("size", "replicas"), [(10, 1), (10, 3), (2, 5)])
def test_a_distributed_sampler_keeps_its_order(size, replicas, drop_last):
    sampler = DistributedSampler(range(size), replicas, replicas - 1, seed=7, drop_last=drop_last)
    loader = loader_of(Noisy(size), sampler=sampler)
    for epoch, batches in enumerate(passes(loader)):
        sampler.set_epoch(epoch)
        assert indices(batches) == indices(loader)


@pytest.mark.parametrize("name", ["shuffled", "generator", "weighted", "subset", "custom", "torchdata", "iterable"])
def test_passes_differ_and_leave_the_global_generators_alone(name):
    loader, run = LOADERS[name](), Run()
    draw()  # each library now holds the second of a pair of normal draws
    first, second = (list(run.batches(loader)) for _ in range(2))
    after = draw()
    seed_all(0)
    assert after == (draw(), draw())[1]
    assert first != second
    assert name == "iterable" or indices(first) != indices(second)


def test_draws_follow_from_the_seed_the_pass_and_the_sample():
    def draws(seed=0, **options):
        return [dict(s for samples, _ in each for s in samples) for each in passes(loader_of(**options), seed=seed)]

    first, second = draws()
    assert [first, second] == draws(shuffle=True, batch_size=4)
    assert (
        len({value for each in (first, second, draws(seed=1)[0]) for three in each.values() for value in three}) == 90
    )


def test_a_sample_that_recurs_gets_other_draws():
    (batches,) = passes(loader_of(sampler=[4] * 6), 1)
    assert len({sample for samples, _ in batches for sample in samples}) == 6


def mark(worker):
    get_worker_info().dataset.size = -1


class Marked(Noisy):
    def __getitem__(self, index):
        assert get_worker_info() is None or self.size == -1
        return super().__getitem__(index)


@pytest.mark.parametrize("context", ["fork", pytest.param("spawn", marks=pytest.mark.campaign)])
def test_workers_change_nothing(context):
    options = {"num_workers": 2, "worker_init_fn": mark, "multiprocessing_context": context, "persistent_workers": True}
    assert passes(loader_of(Marked(), shuffle=True, **options)) == passes(loader_of(Marked(), shuffle=True))


@pytest.mark.parametrize(("kind", "left"), [(Noisy, [6, 7, 8, 9]), (Kept, [7])])
def test_skipped_batches_are_not_loaded(kind, left):
    whole, data = Run(), kind()
    two_epochs(lambda: loader_of(kind()))(whole)
    resumed = Run(whole.checkpoints[1])
    for _ in resumed.epochs(1):
        list(resumed.batches(loader_of(data)))
    assert data.loaded == left


@pytest.mark.parametrize("kind", [Noisy, Kept])
def test_the_position_is_that_of_the_last_commit(kind):
    run = Run()
    batches = run.batches(loader_of(kind()))
    next(batches)
    run.step()
    second = next(batches)
    run.save()
    assert next(Run(run.checkpoints[-1]).batches(loader_of(kind()))) == second


def test_a_checkpoint_after_a_break_does_not_go_on_with_the_pass():
    def script(run):
        for _ in run.epochs(4):
            for index, batch in run.batches(shuffled()).enumerate():
                run.log.append(batch)
                run.position.commit()
                if index == 1:
                    break
            run.save()

    assert len(assert_resumes(script)) == 8


def test_a_script_can_go_on_after_a_sample_s_error():
    batches = Run().batches(DataLoader({0: 10, 2: 12, 3: 13}, batch_size=None))
    assert next(batches) == 10
    with pytest.raises(KeyError):
        next(batches)
    assert list(batches) == [12]


def test_a_generator_goes_on_at_the_next_call_but_not_into_another_epoch():
    run, stream = Run(), iter(range(9))
    assert [next(run.batches(stream)) for _ in range(3)] == [0, 1, 2]
    run = Run()
    with pytest.raises(StateError, match=r"next\(batches\)"):
        for _ in run.epochs(2):
            for batch in islice(run.batches(stream), 2):
                run.step(batch)


def test_it_says_where_the_script_is():
    run, seen = Run(), []
    position = run.position
    position.epoch = 1
    assert len(run.epochs(3)) == 2
    for epoch in run.epochs(2):
        seen.append((epoch, position.in_epoch, position.in_pass))
        seen += [(position.in_pass, position.ends_pass) for _ in run.batches([1, 2])]
        seen.append(position.in_pass)
    assert seen == [(1, True, False), (True, False), (True, True), False]
    assert (position.epoch, position.in_epoch) == (2, False)


def test_a_script_that_sets_its_epoch_gets_that_epoch_s_batches():
    run = Run()
    run.position.step_was_set(4)
    run.position.epoch = 1
    assert [list(run.batches(shuffled())) for _ in run.epochs(2)] == passes(shuffled())[1:]


def test_a_step_that_is_set_without_the_epoch_is_refused():
    run = Run()
    run.position.step_was_set(4)
    with pytest.raises(StateError, match=r"state\.epoch = "):
        two_epochs(shuffled)(run)


@pytest.mark.parametrize(
    ("before", "after", "resized", "message"),
    [
        (lambda: loader_of(sampler=range(0, 10, 2)), lambda: loader_of(sampler=range(0, 10, 3)), True, "dealt out"),
        (lambda: loader_of(Flow()), lambda: loader_of(Flow()), True, "only be iterated"),
        (lambda: [1, 2, 3], lambda: [1, 2], True, "not by slicing"),
        (lambda: loader_of(sampler=[1, 2, 3, 4]), lambda: loader_of(sampler=[4, 3, 2, 1]), False, "another order"),
        (lambda: iter([1, 2]), lambda: iter([]), False, "ended before"),
    ],
)
def test_a_pass_that_cannot_go_on_is_refused(before, after, resized, message):
    whole = Run()
    two_epochs(before)(whole)
    with pytest.raises(StateError, match=message):
        two_epochs(after)(Run(whole.checkpoints[0], resized))


def test_a_loader_with_state_of_its_own_no_longer_draws_when_it_is_saved():
    loader, run = loader_of(kind=StatefulDataLoader, shuffle=True), Run()
    next(run.batches(loader))
    before = torch.get_rng_state()
    loader.load_state_dict(copy.deepcopy(loader.state_dict()))
    assert torch.equal(before, torch.get_rng_state())


def test_accelerate_still_steps_at_the_end_of_a_pass():
    from accelerate import Accelerator

    def script(run):
        accelerator = Accelerator(cpu=True, gradient_accumulation_steps=3)
        loader = accelerator.prepare(DataLoader(range(10), batch_size=2, shuffle=True))
        for _ in run.epochs(2):
            for index, batch in run.batches(loader).enumerate():
                with accelerator.accumulate():
                    if accelerator.sync_gradients:
                        run.step(index, batch.tolist())

    assert [entry[0] for entry in assert_resumes(script)] == [2, 4, 2, 4]


def dealt_by_torch(size, batch_size, replicas, rank):
    if replicas == 1:
        return loader_of(Noisy(size), batch_size=batch_size, shuffle=True)
    return loader_of(Noisy(size), batch_size=batch_size, sampler=DistributedSampler(range(size), replicas, rank))


def dealt_by_accelerate(size, batch_size, replicas, rank):
    from accelerate.data_loader import BatchSamplerShard

    batcher = BatchSampler(RandomSampler(range(size), generator=seeded()), batch_size, drop_last=False)
    return loader_of(Noisy(size), batch_sampler=BatchSamplerShard(batcher, replicas, rank))


@pytest.mark.parametrize("make", [dealt_by_torch, dealt_by_accelerate])
@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    size=st.integers(1, 40),
    stages=st.lists(st.tuples(st.integers(1, 4), st.integers(1, 3), st.integers(1, 4)), min_size=1, max_size=4),
)
def test_each_sample_is_seen_once_however_often_the_job_is_resized(make, size, stages):
    """A stage is a number of ranks, a batch size, and the steps after which the job stops; the last one finishes."""
    saved, seen, steps, padding = [None], Counter(), 0, 0
    for number, (replicas, batch_size, stop) in enumerate(stages):
        last, runs = number == len(stages) - 1, []
        for rank in range(replicas):
            runs.append(run := Run(saved[rank % len(saved)], resized=replicas != len(saved), seed=number))
            run.log.clear()
            for _ in run.epochs(1):
                batches = run.batches(make(size, batch_size, replicas, rank))
                length = len(batches)
                for index, (samples, _) in islice(batches.enumerate(), None if last else stop):
                    assert index == steps + run.steps
                    seen.update(samples)
                    run.step()
                break
        (taken,) = {run.steps for run in runs}
        steps += taken
        if taken:
            saved = [run.checkpoints[-1] for run in runs]
            padding = replicas * (1 if make is dealt_by_torch else batch_size)
    assert steps == length
    assert sorted(index for index, _ in seen) == list(range(size))  # with the same draws, where it is padding
    assert seen.total() - size < padding


def test_an_enumerated_pass_has_the_length_that_a_progress_logger_asks_for():
    pairs = Batches(Position(lambda is_last: None, lambda: lambda: None), ["a", "b", "c"]).enumerate(1)
    assert next(pairs) == (1, "a")
    assert len(pairs) == 3
    assert list(pairs) == [(2, "b"), (3, "c")]
