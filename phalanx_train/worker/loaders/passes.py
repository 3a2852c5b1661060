"""One pass over a loader that is not under `state.batches`, and its replay in a resumed script.

A pass draws random numbers as it begins, for its workers' seed and for its order. The original run did that before the
snapshot. So the resumed script does it again, and fetches the batches that it skips, with the generators as they were
then. The script's own generator states are set aside meanwhile, and are restored for the first batch that has not been
trained on.
"""

import contextlib
import itertools
import threading
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import torch

from phalanx_train.compat import dataloaders
from phalanx_train.worker.contents import rng
from phalanx_train.worker.contents.holdings import is_stateful
from phalanx_train.worker.loaders import kinds, sampler_state

# What brings a resumed pass to its position: a stateful loader; its data set or sampler; the script; or Phalanx.
Seeker = Literal["loader", "data", "script", "phalanx"]


class _Running(threading.local):
    current: "LoaderPass | None" = None  # the pass whose loader's code is running in this thread


running = _Running()


@dataclass
class PassStart:
    """How a pass began. A checkpoint stores these fields by name.

    "The generators" are the states of the global ones, the data set's, and the loader's and samplers', in that order.
    """

    made: list[Any] | None = None  # the generators as its iterator was made
    sampled: list[Any] | None = None  # as a stateful loader's sampler was last iterated, if that draws its order
    samplings: int = 0  # how often that sampler was iterated
    ordered: list[Any] | None = None  # as its sampler was first asked for indices
    first: str | None = None  # a fingerprint of its first indices, or of a stream's first batch
    seedless: bool = False  # its loader had an iterator already, and drew no seed for one
    epoch: int | None = None
    early: bool = False  # its workers were given their order before there was a State, from the global generators


@dataclass
class PassPosition:
    """The position of a pass in a checkpoint, which stores these fields by name."""

    origin: PassStart = field(default_factory=PassStart)
    position: int = 0
    left: int | None = None
    seeker: Seeker = "data"
    ordering: list[Any] = field(default_factory=list)  # the states of the generators that order it
    data: list[Any] = field(default_factory=list)  # and of the data set's
    ahead: list[Any] | None = None  # the generators as the batch that accelerate holds was fetched
    workers_draw: bool = False  # its workers draw random numbers, or it is too early to tell
    usual: int | None = None  # the batches in the last whole pass
    cycled: bool = False  # an `itertools.cycle` has stored its batches
    ended: bool = False


@dataclass
class PassUsage:
    """How the script has used one pass. It outlives the pass."""

    key: str  # its loader's
    made: int  # the step in which it was made; -1 if before the State
    lasts: bool  # it is known to be used in more than one step
    site: object = None  # where in the script it was made
    in_loop: bool = False
    cycled: bool | None = None  # whether an `itertools.cycle` reads it, once that is known
    fetched: int | None = None  # the last step in which it gave a batch
    fed: int | None = None  # the last in which it did so with gradients on
    given: int = 0  # batches, with those that the script has skipped
    judged: bool = False  # `LoaderChecks` has finished with it


class LoaderPass:
    """The iterator that the script gets in place of its loader's. It counts the batches and records how it began."""

    inner: Any = None

    def __init__(self, loader: Any, on_batch: Callable[["LoaderPass"], None], taken: int = 0) -> None:
        self.loader, self._on_batch = loader, on_batch
        self.on_first: Callable[[LoaderPass], None] | None = None  # called before its first fetch
        self.fetch: Callable[[], Any]
        self.origin = PassStart()
        self.position = 0
        length = kinds.length(loader)
        self.length = None if length is None else length - taken - kinds.skipped(loader)
        self.ended = False
        self.seeks = False  # it was resumed without fetching its earlier batches again
        self.replay: Replay | None = None
        self.lookahead = kinds.lookahead(loader)
        self._data = kinds.data_generators(loader)
        self._ahead: list[Any] | None = None
        self._draws = False
        self._indices = 0
        self._at_end: list[Callable[[bool], None]] = []
        self.draws_differ = False  # it was resumed, and its earlier batches may have been made with other draws

    @property
    def left(self) -> int | None:
        """The number of batches still to come, if the loader has a length."""
        return None if self.length is None else max(self.length - self.position, 0)

    @property
    def generators(self) -> list[Any]:
        """The data set's random generators, and then the loader's and its samplers'."""
        return [*self._data, *kinds.generators(self.loader)]

    def at_end(self, call: Callable[[bool], None]) -> None:
        """Have `call` called once: with True if the pass is exhausted, or with False if it is dropped."""
        if not self._at_end:
            weakref.finalize(self, _call_all, self._at_end, False).atexit = False
        self._at_end.append(call)

    def __iter__(self) -> "LoaderPass":
        return self

    def __len__(self) -> int:
        return len(self.inner)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.inner, name)

    def __next__(self) -> Any:
        if self.on_first:
            self.on_first(self)
            self.on_first = None
        outer, running.current = running.current, self
        try:
            batch = self.replay.fetch(self) if self.replay else self.fetch()
        except StopIteration:
            self.ended = True
            _call_all(self._at_end, True)
            raise
        finally:
            running.current = outer
        self.position += 1
        self._on_batch(self)
        if self.position == 1 and self.origin.first is None and kinds.is_stream(self.loader):
            self.origin.first = rng.fingerprint(batch)
        if self._ahead and not self._draws:
            self._draws = rng.fingerprint(self._ahead) != rng.fingerprint(rng.capture(self._data))
            self._ahead = self._ahead if self._draws else None
        return batch

    def open(self, make: Callable[[], Any]) -> Any:
        """Make the iterator of the innermost loader, and record the generators as it is made."""
        if self.replay:
            return self.replay.open(self, make)
        self.origin.epoch = kinds.epoch(self.loader)
        self.origin.seedless = dataloaders.has_iterator(self.loader)
        generators = self.generators
        with contextlib.ExitStack() as stack:
            if dataloaders.is_primed(self.loader) and self.loader.num_workers:
                # accelerate's stateful loader drew this order as it was made, from generators just seeded.
                stack.enter_context(rng.kept(generators))
                self.origin.seedless = False
                self.origin.early = not (kinds.generators(self.loader) or kinds.is_stream(self.loader))
                for each in generators:
                    if isinstance(each, torch.Generator):
                        each.manual_seed(each.initial_seed())
            self.origin.made = rng.capture(generators)
        if not hasattr(dataloaders.base(self.loader), "state_dict"):
            return make()

        def note() -> None:
            self.origin.sampled = rng.capture(generators)
            self.origin.samplings += 1

        with kinds.around_sampling(self.loader, note):
            return make()

    def index(self, draw: Callable[[], Any]) -> Any:
        """Get the next batch's indices from the sampler by calling `draw`, and record how the first were drawn."""
        if self.replay:
            indices = self.replay.index(self, draw)
        elif self.origin.ordered is None and self.position == 0:
            self.origin.ordered = rng.capture(self.generators)
            indices = draw()
            if not kinds.is_stream(self.loader):
                self.origin.first = rng.fingerprint(indices)
        else:
            indices = draw()
        if self.lookahead and not self.loader.num_workers:
            if self._indices % self.lookahead == 0 and (
                self._draws or self._indices < rng.WATCHED_BATCHES * self.lookahead
            ):
                self._ahead = rng.capture(self._data)
            self._indices += 1
        return indices

    def place(self, seeker: Seeker, workers_drew: bool) -> PassPosition:
        """The pass's position, for a checkpoint."""
        ordering, data = rng.states(kinds.generators(self.loader)), rng.states(self._data)
        workers_draw = workers_drew or self.position < 2 * self.loader.num_workers
        return PassPosition(self.origin, self.position, self.left, seeker, ordering, data, self._ahead, workers_draw)


def is_beside_another(use: PassUsage, passes: Mapping[LoaderPass, PassUsage]) -> bool:
    """Whether a pass that was made with this cycled one, as in `zip(long, cycle(short))`, has batches left."""
    return any(
        other.made == use.made and other.fed is not None and not (other.cycled or each.ended or each.left == 0)
        for each, other in passes.items()
    )


def _call_all(calls: list[Callable[[bool], None]], whole: bool) -> None:
    while calls:
        calls.pop()(whole)


class Replay:
    """Brings a pass of the resumed script to the position of the saved pass, and then calls `on_resumed`."""

    def __init__(self, place: PassPosition, on_resumed: Callable[[], None]) -> None:
        self.place, self._on_resumed = place, on_resumed
        self.repeats: int | None = None if place.seeker in ("script", "phalanx") else 0  # the batches to fetch again
        self.fetched = 0
        self._indices = 0
        self._opening = False
        self._hides_repeats = place.seeker == "phalanx"  # the script does not see the repeated batches
        self._skipping = contextlib.ExitStack()
        self._replay_rng: list[Any] | None = place.origin.ordered  # the global generators, between repeated batches
        self._script_rng: list[Any] | None = None  # the script's global generators, while they are set aside
        self._after_first: list[Any] | None = None  # `_replay_rng` after the first batch

    def attach(self, resumed: LoaderPass) -> None:
        """Take control of the pass, and work out how many batches must be fetched again, if that can be told yet."""
        place = self.place
        resumed.replay, resumed.origin = self, place.origin
        if place.origin.epoch is not None:
            kinds.set_progress(resumed.loader, place.origin.epoch)
        skipper = kinds.skipper(resumed.loader)
        if self.repeats == 0:
            self._on_resumed()  # now, since it puts back a sampler or a data set that is in State
        elif place.workers_draw and skipper is not None and resumed.length == place.left and resumed.lookahead <= 1:
            # A worker's draws depend on all that it has fetched, so the skipped batches are fetched too.
            self._skipping.enter_context(kinds.replaced(skipper, "skip_batches", skipper.skip_batches - place.position))
            self.repeats, self._hides_repeats = place.position, True
        elif resumed.length is not None and place.left is not None and resumed.length != place.position + place.left:
            self.repeats = max(resumed.length - place.left, 0)
        elif kinds.is_stream(resumed.loader) or resumed.lookahead > 1:  # only a dispatcher's first rank has indices
            self.repeats = max(place.position - kinds.skipped(resumed.loader), 0)

    def open(self, resumed: LoaderPass, make: Callable[[], Any]) -> Any:
        """Make the loader's iterator, with the generators as they were when the original run made it."""
        place, loader = self.place, dataloaders.base(resumed.loader)
        ordering = kinds.generators(loader)
        with contextlib.ExitStack() as stack:
            if self._script_rng is None:
                stack.enter_context(rng.kept([]))
            if place.origin.seedless and place.seeker != "loader" and loader.persistent_workers:
                self._indices = -1  # that iterator's are not this pass's
                with sampler_state.unchanged(kinds.holders(loader)):
                    dataloaders.make_unread_iterator(loader, keep=True)
                self._indices = 0
            if place.origin.made:
                rng.reinstate(resumed.generators, place.origin.made)
            if place.origin.seedless and not dataloaders.has_iterator(loader):
                stack.enter_context(kinds.replaced(loader, "generator", torch.Generator()))
            if place.left == 0 and (state := kinds.loaded(loader)):
                state["_iterator_finished"] = False  # accelerate says so before the script has seen the end
            if place.origin.sampled:
                stack.enter_context(kinds.around_sampling(loader, _resampler(resumed, place.origin)))
            self._opening = True
            iterator = make()
            self._opening = False
            if place.seeker == "loader":
                self._replay_rng = rng.capture([])
        if not place.origin.made or (place.seeker == "loader" and not dataloaders.skips_by_counting(iterator)):
            rng.set_states(ordering, place.ordering)
        return iterator

    def index(self, resumed: LoaderPass, draw: Callable[[], Any]) -> Any:
        """Get a batch's indices from the sampler, with the generators as the original run had them at that batch."""
        place, stream = self.place, kinds.is_stream(resumed.loader)
        if self._indices < 0 or (self._opening and place.seeker == "loader"):
            return draw()
        if self._indices == 0 and place.seeker != "loader" and place.origin.ordered:
            rng.reinstate(resumed.generators, place.origin.ordered)
        indices = draw()
        if self.repeats is None:
            self.repeats = place.position if stream or rng.fingerprint(indices) == place.origin.first else 0
        if self._script_rng and not resumed.loader.num_workers:
            repeated = (self.repeats + kinds.skipped(resumed.loader)) * max(resumed.lookahead, 1)
            if self._indices == repeated + resumed.lookahead:
                self._restore_generators(resumed)
            elif self._indices == repeated and place.ahead:
                rng.reinstate(kinds.data_generators(resumed.loader), place.ahead)
        self._indices += 1
        return indices

    def fetch(self, resumed: LoaderPass) -> Any:
        """The next batch for the script. Repeated batches are dropped here, unless the script skips them itself."""
        while True:
            batch = self._fetch(resumed)
            if not (self._hides_repeats and resumed.replay):
                return batch

    def _fetch(self, resumed: LoaderPass) -> Any:
        place = self.place
        if self.fetched and self.fetched == self.repeats:
            self._restore_generators(resumed)
            rng.set_states(kinds.generators(resumed.loader), place.ordering)
            self._detach(resumed)
            with rng.kept(resumed.generators) if place.ended else contextlib.nullcontext():
                return resumed.fetch()
        self._script_rng = rng.capture([])
        if self._replay_rng:
            rng.reinstate([], self._replay_rng)
        try:
            batch = resumed.fetch()
            if self.repeats is None:  # the sampler was asked before there was a State
                self.repeats = place.position
            is_first = self.fetched == 0 and kinds.is_stream(resumed.loader) and not kinds.skipped(resumed.loader)
            if is_first and self.repeats and rng.fingerprint(batch) != place.origin.first:
                self.repeats = 0  # the stream has skipped by itself
            return batch
        except StopIteration:
            self.repeats = 0
            kinds.set_progress(resumed.loader, (place.origin.epoch or 0) + 1)  # accelerate counts no empty pass
            raise
        finally:
            self.fetched += 1
            if self.repeats == 0:
                if self._script_rng:
                    self._restore_generators(resumed)
                self._detach(resumed)
            elif self._script_rng:
                self._replay_rng = rng.capture([])
                self._after_first = self._after_first or self._replay_rng
                rng.reinstate([], self._script_rng)
                self._script_rng = None
                if self.fetched == self.repeats and (place.cycled or kinds.is_stream(resumed.loader)):
                    resumed.draws_differ = _interleaved(self._after_first[0], self._replay_rng[0], rng.capture([])[0])

    def _restore_generators(self, resumed: LoaderPass) -> None:
        """Complete the resume, and give the script's and the data set's generators their saved states."""
        if self._script_rng:
            rng.reinstate([], self._script_rng)
            self._script_rng = None
        ordering = kinds.generators(resumed.loader)
        states = rng.states(ordering)
        self._on_resumed()
        rng.set_states(ordering, states)  # the call above resets any that are in State, but the sampler needs these
        rng.set_states(kinds.data_generators(resumed.loader), self.place.data)

    def _detach(self, resumed: LoaderPass) -> None:
        """Leave the pass to run by itself from the saved position."""
        self._skipping.close()
        resumed.seeks = (self.repeats or 0) + kinds.skipped(resumed.loader) < self.place.position
        resumed.replay, resumed.position = None, self.place.position
        resumed.length = None if self.place.left is None else self.place.position + self.place.left


def _resampler(resumed: LoaderPass, origin: PassStart) -> Callable[[], None]:
    """What to call before each `iter(sampler)`. Loading a state makes more such calls than beginning a pass does."""
    noted: list[sampler_state.SamplerAttributes] = []
    calls = itertools.count(1)

    def before() -> None:
        rng.reinstate(resumed.generators, origin.sampled or [])
        if noted:
            noted[0].undo()
        elif next(calls) == origin.samplings:
            holders = [each for each in kinds.holders(resumed.loader) if not is_stateful(each)]
            noted.append(sampler_state.SamplerAttributes(holders, {}, undoable=True))

    return before


def _interleaved(first: dict[str, Any], last: dict[str, Any], saved: dict[str, Any]) -> bool:
    """Whether the repeated batches drew on a global generator that the steps between them drew on too."""
    marks = ([rng.fingerprint(each.get(name)) for each in (first, last, saved)] for name in last)
    return any(before != after != now for before, after, now in marks)
