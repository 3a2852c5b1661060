"""Loaders that are not under `state.batches`, in one process: a script is stopped at a step and begun again."""

import contextlib
import copy
import gc
import itertools
import logging
import random

import pytest
import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, RandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

import phalanx_train as phalanx
from phalanx_train.compat import dataloaders
from phalanx_train.errors import StateError
from phalanx_train.shards import tree
from phalanx_train.worker.contents import random_state
from phalanx_train.worker.loaders.iterators import Iterators
from phalanx_train.worker.loaders.registry import exempt

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
STEPS = 12


class Numbers(Dataset):
    def __init__(self, draws=False, size=8):
        self.draws, self.size = draws, size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return index + (random.random() + torch.rand(()).item() if self.draws else 0)


class Noise(IterableDataset):
    def __iter__(self):
        while True:
            yield torch.rand(())


class Shuffled(IterableDataset):
    def __iter__(self):
        for index in torch.randperm(8):
            yield index + random.random()


class Eager:
    def __len__(self):
        return 8

    def __iter__(self):
        return iter(torch.randperm(8).tolist())


class Killed(Exception):
    pass


class Run:
    """Stands where the session does. A step notes its batch and a draw, as dropout would make one."""

    def __init__(self, saved=None, stop=None, resized=False, watched=True, **options):
        self.saved, self.stop, self.resized, self.watched, self.options = saved, stop, resized, watched, options
        self.step, self.seen, self.iterators = 0, [], None

    def __call__(self, script):
        unwatch()
        random.seed(0)
        torch.manual_seed(0)
        with contextlib.suppress(Killed):
            script(self)
        return self

    def open(self, **objects):
        self.objects = objects
        if self.watched:
            self.iterators = Iterators(
                objects, **{"skips": lambda: False, "rewind": None, "checks": True} | self.options
            )
        if self.saved:
            self.step, self.seen, states, part, generators = copy.deepcopy(self.saved)
            for name, state in states.items():
                objects[name].load_state_dict(state)
            self.iterators.reinstate(part, self.resized)
            random_state.reinstate(generators)
            self.iterators.restored()

    def train(self, *batches):
        self.seen.append(([each.tolist() for each in batches], torch.rand(()).item(), random.random()))
        self.step += 1
        if self.watched:
            self.iterators.commit()
        if self.step == self.stop:
            states = {name: each.state_dict() for name, each in self.objects.items()}
            tensors, encoded = tree.flatten({"part": self.iterators.capture()})
            part = tree.unflatten(encoded, tensors.get)["part"]
            self.saved = copy.deepcopy((self.step, self.seen, states, part, random_state.capture()))
            raise Killed


def unwatch():
    dataloaders.intercept(*[lambda _, call: call()] * 3)


@pytest.fixture(autouse=True)
def no_loaders_of_other_runs():
    gc.collect()
    gc.freeze()  # which also makes the search for loaders quick
    yield
    unwatch()
    gc.unfreeze()


def resumed(script, stops, **options):
    saved = None
    for stop in (*stops, None):
        run = Run(saved, stop, **options)(script)
        saved, seen = run.saved, run.seen
        for each in run.objects.values():  # workers that a garbage collection ends take five seconds each
            vars(dataloaders.base(each)).pop("_iterator", None)
        del run
        unwatch()
        gc.collect()
    return seen


def assert_exact(script, chains=((1, 2, 3), (4, 6), (5, 7, 8, 9)), **options):
    undisturbed = Run(watched=False)(script).seen
    assert len(undisturbed) == STEPS
    for stops in chains:
        assert resumed(script, stops, **options) == undisturbed, stops


def own():
    return torch.Generator().manual_seed(1)


def prepare(loader, **config):
    import accelerate

    return accelerate.Accelerator(cpu=True, dataloader_config=accelerate.DataLoaderConfiguration(**config)).prepare(
        loader
    )


def skipping(make):
    def script(run):
        loader = make()
        run.open()
        for _ in range(run.step // 4, 3):
            for batch in itertools.islice(loader, run.step % 4, None):
                run.train(batch)

    return script


def cycling(make, saved=lambda loader: {}):
    def script(run):
        loader = make()
        run.open(**saved(loader))
        while run.step < STEPS:
            for batch in loader:
                run.train(batch)
                if run.step == STEPS:
                    break

    return script


def stateful(make):
    return cycling(make, lambda loader: {"loader": loader})


def shuffled(draws=False, kind=DataLoader, **options):
    return lambda: kind(Numbers(draws), 2, shuffle=True, **options)


PLAIN = {
    "global generator": shuffled(draws=True),
    "own generator": lambda: DataLoader(Numbers(True), 2, shuffle=True, generator=own()),
    "workers": shuffled(draws=True, num_workers=1),
    "persistent workers": shuffled(num_workers=1, persistent_workers=True),
    "stream": lambda: DataLoader(Shuffled(), 2),
    "accelerate": lambda: prepare(shuffled(draws=True)()),
}


@pytest.mark.parametrize("kind", PLAIN)
def test_a_script_that_skips_by_its_step_is_exact(kind):
    chains = ((1, 2, 3), (5, 7, 9)) if kind == "stream" else ((1, 2, 3), (4, 6), (5, 7, 8, 9))
    assert_exact(skipping(PLAIN[kind]), chains, skips=lambda: True)


@pytest.mark.parametrize(
    ("config", "workers"), [({}, 0), ({"use_seedable_sampler": True}, 1), ({"dispatch_batches": True}, 0)], ids=str
)
def test_skip_first_batches_is_exact(config, workers):
    import accelerate

    def script(run):
        loader = prepare(shuffled(draws=True, num_workers=workers)(), **config)
        run.open()
        for epoch in range(run.step // 4, 3):
            loader.set_epoch(epoch)
            for batch in accelerate.skip_first_batches(loader, run.step % 4):
                run.train(batch)

    assert_exact(script, skips=lambda: True)


@pytest.mark.parametrize("kind", ["global generator", "own generator", "accelerate"])
def test_skipping_whole_passes_is_exact(kind):
    def script(run):
        loader = PLAIN[kind]()
        run.open()
        for batch in itertools.islice(itertools.chain(loader, loader, loader), run.step, None):
            run.train(batch)

    assert_exact(script, skips=lambda: True)


@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
def test_a_look_at_the_first_batch_changes_nothing(kind):
    def script(run):
        loader = shuffled(True, kind)()
        run.open(**{"loader": loader} if kind is StatefulDataLoader else {})
        next(iter(loader))
        while run.step < STEPS:
            for batch in itertools.islice(loader, run.step % 4 if kind is DataLoader else 0, None):
                run.train(batch)

    assert_exact(script, [(2, 3, 6, 7)], skips=lambda: kind is DataLoader)


def test_steps_that_take_batches_of_two_passes_are_exact():
    def script(run):
        loader = shuffled(True, StatefulDataLoader)()
        run.open(loader=loader)
        batches = itertools.chain.from_iterable(itertools.repeat(loader))
        while run.step < STEPS:
            run.train(*itertools.islice(batches, 3))

    assert_exact(script)


@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
def test_a_script_that_sets_the_next_epoch_gets_a_new_pass(kind):
    def script(run):
        loader = kind(Numbers(), 2, sampler=DistributedSampler(range(8), 1, 0))
        steps = 3 if kind is DataLoader else 4
        run.open(**{"loader": loader} if kind is StatefulDataLoader else {})
        for epoch in range(run.step // steps, STEPS // steps):
            loader.sampler.set_epoch(epoch)
            for batch in itertools.islice(loader, run.step % 3, 3) if kind is DataLoader else loader:
                run.train(batch)

    assert_exact(script, skips=lambda: kind is DataLoader)


def test_a_resumed_script_that_has_lost_count_of_its_epochs_is_stopped():
    def script(run):
        loader = StatefulDataLoader(Numbers(), 2, sampler=DistributedSampler(range(8), 1, 0))
        run.open(loader=loader)
        for epoch in range(3):
            loader.sampler.set_epoch(epoch)
            for batch in loader:
                run.train(batch)

    with pytest.raises(StateError, match="was in epoch 1 at the checkpoint, but the resumed script has set epoch 0"):
        resumed(script, [6])


def test_a_sampler_that_is_given_the_step_is_exact():
    class From(DistributedSampler):
        def __iter__(self):
            return itertools.islice(super().__iter__(), self.start, None)

    def script(run):
        loader = DataLoader(Numbers(True), 2, sampler=From(range(8), 1, 0))
        run.open()
        for epoch in range(run.step // 4, 3):
            loader.sampler.epoch, loader.sampler.start = epoch, run.step % 4 * 2
            for batch in loader:
                run.train(batch)

    assert_exact(script, skips=lambda: True)


STATEFUL = {
    "its own sampler": shuffled(True, StatefulDataLoader),
    "own generator": lambda: StatefulDataLoader(Numbers(), 2, shuffle=True, generator=own()),
    "torch's sampler": lambda: StatefulDataLoader(Numbers(True), 2, sampler=RandomSampler(range(8))),
    "eager sampler": lambda: StatefulDataLoader(Numbers(), 2, sampler=Eager()),
    "workers": shuffled(kind=StatefulDataLoader, num_workers=1),
    "persistent": lambda: StatefulDataLoader(
        Numbers(), 2, sampler=RandomSampler(range(8)), num_workers=1, persistent_workers=True
    ),
    "accelerate": lambda: prepare(shuffled(True)(), use_stateful_dataloader=True),
    "accelerate, seedable": lambda: prepare(shuffled()(), use_stateful_dataloader=True, use_seedable_sampler=True),
    "accelerate, workers": lambda: prepare(shuffled(num_workers=1)(), use_stateful_dataloader=True),
}


@pytest.mark.parametrize("kind", STATEFUL)
def test_a_stateful_loader_is_exact(kind):
    assert_exact(stateful(STATEFUL[kind]))


@pytest.mark.parametrize("kind", ["own generator", "persistent workers", "stateful", "accelerate"])
@pytest.mark.parametrize("batches", [2, None])
def test_a_commit_for_each_pass_is_exact_and_may_be_resized(kind, batches):
    def script(run):
        loader = (STATEFUL["own generator"] if kind == "stateful" else PLAIN[kind])()
        run.open(**{"loader": loader} if kind == "stateful" else {})
        if run.watched:
            run.iterators.refuse_resizing()
        while run.step < STEPS:
            run.train(*itertools.islice(loader, batches))

    assert_exact(script, [(1, 5)])
    assert Run(Run(stop=3)(script).saved, resized=True)(script).step == STEPS


def test_a_sampler_in_state_is_exact_unless_workers_run_ahead_of_the_script():
    def script(**options):
        sampler = lambda: StatefulDistributedSampler(range(40), 1, 0)  # noqa: E731
        return cycling(
            lambda: DataLoader(Numbers(size=40), 2, sampler=sampler(), **options),
            lambda each: {"sampler": each.sampler},
        )

    assert_exact(script())
    with pytest.raises(StateError, match="would begin its pass again"):
        Run()(script(num_workers=1))


def test_an_endless_stream_of_global_draws_is_exact():
    assert_exact(cycling(lambda: DataLoader(Noise(), 2)))


@pytest.mark.parametrize("kind", ["global generator", "stream", "accelerate"])
def test_a_loader_that_would_begin_again_is_refused_at_the_second_step(kind):
    run = Run()
    with pytest.raises(StateError, match=r"DataLoader over a (Numbers|Shuffled).*state\.batches.*phalanx\.untracked"):
        run(cycling(PLAIN[kind]))
    assert run.step == 2


def test_a_loader_of_two_batches_is_refused_and_a_commit_on_a_last_batch_is_not():
    with pytest.raises(StateError, match="would begin its pass again"):
        Run()(cycling(lambda: DataLoader(Numbers(), 4)))

    def script(run):
        loader = shuffled()()
        run.open()
        while run.step < STEPS:
            for index, batch in enumerate(loader):
                if index == 3:
                    run.train(batch)

    assert_exact(script)


def test_a_loader_that_state_batches_reads_through_another_iterable_is_not_refused():
    class Wrapper:
        loader = shuffled()()

        def __iter__(self):
            yield from self.loader

    state, run = phalanx.State(), Run()
    run.open()
    for batch in state.batches(Wrapper()):
        run.train(batch)
    assert run.step == 4


def early(make):
    def script(run):
        batches = iter(make())
        run.open()
        for _ in range(run.step if "skips" in run.options else 0):
            next(batches)
        while run.step < STEPS:
            run.train(next(batches))

    return script


def test_an_iterator_made_before_the_state_is_watched():
    script = early(lambda: DataLoader(Numbers(True, 40), 2, shuffle=True))
    with pytest.raises(StateError, match="Numbers of 40 samples would begin"):
        Run()(script)
    assert_exact(script, skips=lambda: True)
    assert_exact(early(lambda: DataLoader(Noise(), 2)))


def test_untracked_and_exempt_loaders_and_a_frameworks_are_not_refused():
    def exempted():
        exempt(loader := shuffled()())
        return loader

    assert Run()(cycling(lambda: phalanx.untracked(shuffled()()))).step == STEPS
    assert Run()(cycling(exempted)).step == STEPS
    assert Run(checks=False)(cycling(shuffled())).step == STEPS


@pytest.mark.parametrize("way", ["whole", "cut short", "first batch", "held", "cycled"])
def test_evaluation_changes_nothing(way):
    def cycle(loader):
        while True:
            yield from loader

    def script(run):
        loader, held_out = shuffled()(), DataLoader(Numbers(True, 6), 2, shuffle=True)
        run.open()
        lasting = iter(held_out) if way == "held" else cycle(held_out)
        for _ in range(run.step // 4, 3):
            for batch in itertools.islice(loader, run.step % 4, None):
                if way == "first batch":
                    run.seen.append(next(iter(held_out)).tolist())
                elif run.step % (4 if way == "held" else 2) == 1:
                    source = lasting if way in ("held", "cycled") else held_out
                    run.seen.append(torch.cat([*itertools.islice(source, None if way == "whole" else 1)]).tolist())
                run.train(batch)

    undisturbed = Run(watched=False)(script).seen
    for stops in ((3, 5), (6, 7, 10)):
        assert resumed(script, stops, skips=lambda: True) == undisturbed


def test_a_resumed_script_that_does_not_skip_after_all_is_stopped():
    with pytest.raises(StateError, match=r"was 3 batches into its pass.*batch 1 again"):
        resumed(cycling(shuffled()), [3], skips=lambda: True)


def test_the_top_of_an_epoch_is_undone_when_its_pass_goes_on():
    def rewind():
        generators = random_state.capture()
        return lambda: random_state.reinstate(generators)

    def script(run):
        loader = shuffled(True)()
        run.open()
        for epoch in range(run.step // 4, 3):
            torch.manual_seed(epoch)
            for batch in itertools.islice(loader, run.step % 4, None):
                run.train(batch)

    assert_exact(script, skips=lambda: True, rewind=rewind)


@pytest.mark.parametrize("kind", ["global generator", "accelerate"])
def test_left_counts_the_batches_that_the_script_has_not_seen(kind):
    run, lefts = Run(skips=lambda: True), []
    loader = PLAIN[kind]()
    run.open()
    for batch in itertools.chain(loader, loader):
        run.train(batch)
        lefts.append(run.iterators.left)
    assert lefts == [3, 2, 1, 0] * 2


@pytest.mark.parametrize(
    ("script", "stop", "skips"), [(skipping(shuffled()), 4, True), (stateful(STATEFUL["own generator"]), 3, False)]
)
def test_a_resize_is_refused(script, stop, skips):
    saved = Run(stop=stop, skips=lambda: skips)(script).saved
    with pytest.raises(StateError, match=r"another world size.*state\.batches"):
        Run(saved, resized=True, skips=lambda: skips)(script)


def test_a_job_that_may_be_resized_is_refused_in_its_first_steps():
    run, loader = Run(skips=lambda: True), shuffled()()
    run.open()
    run.iterators.refuse_resizing()
    with pytest.raises(StateError, match=r"may be resized.*state\.batches"):
        for batch in loader:
            run.train(batch)
    assert run.step == 2


@pytest.mark.parametrize("draws", [True, False])
def test_workers_whose_draws_would_differ_get_one_notice(caplog, draws):
    with caplog.at_level(logging.WARNING, "phalanx_train"):
        Run()(stateful(shuffled(draws, StatefulDataLoader, num_workers=1)))
    assert sum("state.batches" in line for line in caplog.messages) == draws


def test_the_notes_of_version_0_2_0_are_read():
    script = stateful(shuffled(kind=StatefulDataLoader))
    step, seen, states, _, generators = Run(stop=6)(script).saved
    saved = step, seen, states, [("loader", None, True)], generators
    assert Run(saved)(script).seen == Run(watched=False)(script).seen
