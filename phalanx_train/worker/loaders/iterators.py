"""Loaders that are not under `state.batches`: a script resumes their passes exactly, or is refused."""

import contextlib
import functools
import inspect
import logging
import os
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch.utils.data import DataLoader

from phalanx_train.compat import dataloaders, features
from phalanx_train.errors import StateError
from phalanx_train.worker.checks.loops import HEADERS
from phalanx_train.worker.loaders import cycles, draws, frames, kinds, leftovers, streams
from phalanx_train.worker.loaders.carried import Carried
from phalanx_train.worker.loaders.passes import LoaderPass, PassPosition, PassStart, Seeker, Use, running
from phalanx_train.worker.loaders.resumption import Awaited, Rest, Resumption
from phalanx_train.worker.loaders.roster import Roster, exempted, may_be_lost

log = logging.getLogger(__name__)

_BATCHES = "phalanx_train.worker.batches."


def exempt(loader: object) -> None:
    """Leave the loader alone from now on: `state.batches` keeps its position."""
    if isinstance(loader, DataLoader):
        exempted.update((loader, dataloaders.base(loader)))


@dataclass
class _Habit:
    """What has been seen of a loader's use, in this process and in those before the checkpoint."""

    name: str
    lasts: bool = False  # a pass has given batches in more steps than one
    runs_on: bool = False  # and in two steps running, with gradients on
    trains: bool = False  # and one was under way at a commit, and was not refused
    endless: bool = False  # it is a stream whose batches follow from the generators
    counted: bool = False  # and it may end, so a resume reads it again up to its place
    usual: int | None = None  # the batches in its last whole pass
    stride: int = 0  # the most batches that a step has taken
    mark: str = ""  # a fingerprint of its keepers' state, a step ago
    loses_draws: bool = False  # its workers would not repeat their draws after a resume


class Iterators:
    """Watches every pass that the script makes, and is the part of a checkpoint that says where each stood.

    Args:
        objects: what the State holds.
        skips: whether the script skips into its data by `state.step`.
        rewind: notes the State's objects and the global generators, and returns what puts them back.
        checks: false under a framework that resumes its own loader; nothing is then refused or noticed.
    """

    def __init__(
        self,
        objects: Mapping[str, object],
        skips: Callable[[], bool],
        rewind: Callable[[], Callable[[], None]] | None,
        checks: bool,
    ) -> None:
        self._skips, self._rewind, self._checks = skips, rewind, checks
        loaders, iterators = dataloaders.existing()
        self._roster = Roster(objects, loaders)
        self._resumption = Resumption(self._roster)
        self._script = frames.ScriptFrames()
        self._carried = Carried(self._roster, self._script)
        self._cycled: dict[object, LoaderPass] = {}  # by site; kept past their ends, as their batches are
        self._sites: dict[object, bool] = {}  # whether the passes that are made there are cycled
        self._unseen: list[weakref.ref[LoaderPass]] = []  # the passes that gave their first batch in this step
        self._step = 0  # counted from this process's start
        self._passes: weakref.WeakKeyDictionary[LoaderPass, Use] = weakref.WeakKeyDictionary()
        self._habits: dict[str, _Habit] = {}  # by key
        self._given: dict[str, int] = {}  # by key, the batches of this step
        self._fed: list[weakref.ref[LoaderPass]] = []  # the passes that gave this step a batch with gradients on
        self._last_fed: list[weakref.ref[LoaderPass]] = []
        self._unused: weakref.WeakKeyDictionary[Any, dict[str, Any]] = weakref.WeakKeyDictionary()
        self._collators: dict[str, draws.WatchedCollator] = {}
        self._resizable = self._noticed = False
        for iterator in iterators:
            dataloaders.adopt(iterator, loaders, self._adopt)
        dataloaders.intercept(self._on_iter, self._on_make, _on_index)

    @property
    def left(self) -> int | None:
        """The batches left in the pass of the training loader that fed this step; the least, if several did."""
        passes = [each for reference in self._fed or self._last_fed if (each := reference()) is not None]
        lefts = (0 if each.ended else each.left for each in passes if self._trains(self._passes[each]))
        return min((left for left in lefts if left is not None), default=None)

    def refuse_resizing(self) -> None:
        """Refuse, in the first steps, the loaders that a resized resume would refuse."""
        self._resizable = True

    def commit(self) -> None:
        if self._step == 0:
            if self._checks:
                self._resumption.check()
            self._resumption.end()
            self._carried.commit()
        else:  # the first step's batches include those that the script skips
            for key, given in self._given.items():
                self._habits[key].stride = max(self._habits[key].stride, given)
        self._given.clear()
        while self._unseen:
            if (unseen := self._unseen.pop()()) is not None and self._checks:
                self._look_for_cycle(unseen, self._passes[unseen])
        for reference in self._fed if self._checks else ():
            if (fed := reference()) is not None and not (use := self._passes[fed]).judged:
                self._judge(fed, use)
        if self._collators and not self._noticed:
            self._notice()
        self._last_fed, self._fed = self._fed, []
        self._step += 1

    def capture(self) -> dict[str, Any]:
        passes, spent, unfinished = list(self._resumption.awaited), {}, []
        for each, use in list(self._passes.items()):
            if each.loader in exempted or (use.made < 0 and use.fetched is None):
                continue
            trains = self._trains(use)
            is_stored = use.cycled and (not use.in_loop or self._is_beside_another(use))
            if each.replay:
                if is_stored or not use.cycled:
                    unfinished.append((each, use))
                else:
                    passes = [one for one in passes if one.taker() is not each]
                continue
            if is_stored and (each.ended or each.left == 0):
                passes.append(Awaited(use.key, self._place(each, use, "script"), trains=False, lasts=True))
            elif each.ended or (use.cycled and trains and not is_stored):
                continue
            elif trains and each.left == 0 and not self._roster.saves(each.loader):
                spent[each.loader] = each.origin.ordered
            elif trains or use.lasts or use.made <= 0:
                passes.append(Awaited(use.key, self._place(each, use, self._seeker(each, use)), trains, use.lasts))
            else:
                continue
            unfinished.append((each, use))
        rests = [
            Rest(
                self._roster.key(each, exact=True),
                draws.states([*kinds.data_generators(each), *kinds.generators(each)]),
                self._resumption.has_workers.get(
                    dataloaders.base(each), each.persistent_workers and dataloaders.has_iterator(each)
                ),
                kinds.iteration(each) + (each in spent),
                spent.get(each),
            )
            for each in self._roster.loaders()
        ]
        return {
            "passes": [
                (each.key, vars(each.place) | {"origin": dict(vars(each.place.origin))}, each.trains, each.lasts)
                for each in passes
            ],
            "loaders": [vars(each) for each in rests],
            "carried": self._carried.capture(unfinished),
            "habits": {key: dict(vars(habit)) for key, habit in self._habits.items()},
        }

    def reinstate(self, saved: Any, resized: bool) -> None:
        if isinstance(saved, list):
            awaited, rests = self._read_notes(saved)
        else:
            self._habits |= {key: _Habit(**habit) for key, habit in saved["habits"].items()}
            if not resized:
                self._carried.reinstate(saved.get("carried", []))
            rests = [Rest(**each) for each in saved["loaders"]]
            awaited = [
                Awaited(key, PassPosition(**place | {"origin": PassStart(**place["origin"])}), trains, lasts)
                for key, place, trains, lasts in saved["passes"]
            ]
        if not resized:
            strides = {key: habit.stride for key, habit in self._habits.items() if habit.trains and habit.stride}
            self._resumption.expect(awaited, rests, strides)
        elif self._checks:
            self._check_resize({each.key for each in awaited if each.trains})

    def restored(self) -> None:
        """Called once the whole restore is done."""
        self._carried.restored()
        self._resumption.begin(self._rewind)

    def _read_notes(self, notes: list[tuple[str, torch.Tensor | None, bool]]) -> tuple[list[Awaited], list[Rest]]:
        """What version 0.2.0 saved: for each loader a label, its generator, and whether a pass was under way."""
        roster, awaited, rests = self._roster, [], []
        labelled = {
            roster.name(each) or f"{type(each.dataset).__qualname__}/{each.batch_size}/{each.num_workers}": each
            for each in roster.loaders()
        }
        for label, state, under_way in notes:
            if (loader := labelled.get(label)) is None:
                continue
            key = roster.key(loader)
            self._habits[key] = _Habit(roster.describe(loader))
            states = [state] if state is not None and kinds.generators(loader) == [loader.generator] else []
            if under_way:
                place = PassPosition(seeker="loader" if roster.saves(loader) else "data", ordering=states)
                awaited.append(Awaited(key, place, trains=True, lasts=True))
            else:
                rests.append(Rest(roster.key(loader, True), draws.states(kinds.data_generators(loader)) + states, True))
        if self._skips():  # it noted no pass that was at its end
            self._habits |= {roster.key(each): _Habit(roster.describe(each), trains=True) for each in labelled.values()}
        return awaited, rests

    def _on_iter(self, loader: Any, make: Callable[[], Any]) -> Any:
        if (current := running.current) is not None:  # accelerate's inner loader, or one that a data set reads
            return self._open(current, make) if dataloaders.base(current.loader) is loader else make()
        if _is_exempt(loader):
            return make()
        if features.LOADERS.missing and may_be_lost(loader):
            return make()
        features.LOADERS.require()
        self._roster.add(loader)
        begun = self._watch(loader, self._step)
        self._offer(begun)
        if begun.lead:  # a generator, which makes the inner loader's iterator when it is first asked
            begun.inner = make()
        else:
            with kinds.replaced(running, "current", begun):
                begun.inner = self._open(begun, make)
        begun.fetch = begun.inner.__next__
        return begun

    def _open(self, begun: LoaderPass, make: Callable[[], Any]) -> Any:
        loader = dataloaders.base(begun.loader)
        unused = self._unused.pop(loader, None)
        if unused is not None and dataloaders.is_primed(loader):
            loader.load_state_dict(unused)
        had_workers = self._resumption.has_workers.pop(loader, None)
        if had_workers is not None and not begun.replay and (had_workers or kinds.loaded(loader)):
            # The original began this pass with a loader that had been used.
            with (
                draws.kept(begun.generators),
                kinds.replaced(running, "current", None),
                leftovers.unchanged(kinds.holders(loader)),
            ):
                dataloaders.make_unread_iterator(loader, keep=had_workers)
            self._unused.pop(loader, None)
        iterator = begun.open(make)
        dataloaders.disown(iterator)
        return iterator

    def _on_make(self, loader: Any, make: Callable[[], Any]) -> Any:
        if loader in exempted:
            return make()
        with contextlib.ExitStack() as stack:
            if running.current is None and self._roster.saves(loader):
                # Asked for its state, it makes an iterator, which a run without snapshots would not have.
                stack.enter_context(draws.kept(kinds.generators(loader)))
                stack.enter_context(leftovers.unchanged(kinds.holders(loader)))
                self._unused[loader] = kinds.loaded(loader) or {}
            if self._checks and loader.num_workers:
                collator = draws.WatchedCollator(loader.collate_fn)
                collator.drew = self._collators.setdefault(self._roster.key(loader), collator).drew
                stack.enter_context(kinds.replaced(loader, "collate_fn", collator))
            return make()

    def _adopt(self, loader: Any, fetch: Callable[[], Any], taken: int) -> LoaderPass:
        adopted = self._watch(loader, -1, taken)
        adopted.fetch, adopted.on_first = fetch, self._offer
        return adopted

    def _watch(self, loader: Any, step: int, taken: int = 0) -> LoaderPass:
        begun, key = LoaderPass(loader, self._on_batch, taken), self._roster.key(loader)
        habit = self._habits.setdefault(key, _Habit(self._roster.describe(loader)))
        caller = frames.callers()[0]
        in_generator = bool(caller.f_code.co_flags & inspect.CO_GENERATOR)
        site = (key, caller.f_code, caller.f_lasti) if step >= 0 else object()
        self._passes[begun] = Use(key, step, habit.lasts or in_generator, site, step >= 0 and self._script.in_loop())
        self._cycled.pop(site, None)
        begun.at_end(functools.partial(self._on_end, weakref.ref(begun)))
        return begun

    def _on_end(self, reference: Callable[[], LoaderPass | None], whole: bool) -> None:
        if whole and (ended := reference()) is not None and ended.position:
            use = self._passes[ended]
            self._habits[use.key].usual = ended.position
            if use.cycled:
                self._cycled[use.site] = ended

    def _offer(self, begun: LoaderPass) -> None:
        use = self._passes[begun]
        if self._resumption.follows_false_start(begun, use):
            self._carried.set_back(use.key)
        if self._checks and not may_be_lost(begun.loader):
            self._carried.begin(begun, use, lambda: self._resumption.offer(begun, use))
        else:
            self._resumption.offer(begun, use)

    def _look_for_cycle(self, begun: LoaderPass, use: Use) -> None:
        if use.cycled is None and not begun.ended:
            if use.site not in self._sites:
                self._sites[use.site] = cycles.is_cycled(begun)
            use.cycled = self._sites[use.site]

    def _is_beside_another(self, use: Use) -> bool:
        """Whether a pass that was made with this cycled one, as in `zip(long, cycle(short))`, has batches left."""
        return any(
            other.made == use.made and other.fed is not None and not (other.cycled or each.ended or each.left == 0)
            for each, other in self._passes.items()
        )

    def _place(self, under_way: LoaderPass, use: Use, seeker: Seeker) -> PassPosition:
        drew = use.key in self._collators and bool(self._collators[use.key].drew.value)
        place = under_way.place(seeker, drew)
        place.usual, place.cycled, place.ended = self._habits[use.key].usual, bool(use.cycled), under_way.ended
        return place

    def _on_batch(self, giving: LoaderPass) -> None:
        use, step = self._passes[giving], self._step
        use.given += 1
        if use.given == 1:
            self._unseen.append(weakref.ref(giving))
        if giving.draws_differ:
            giving.draws_differ = False
            if self._checks and not self._habits[use.key].endless:
                self._tell(f"{self._habits[use.key].name} draws random numbers, which may differ after this resume")
        self._given[use.key] = self._given.get(use.key, 0) + 1
        if use.fetched == step or (_is_exempt(giving.loader) if use.fetched is None else giving.loader in exempted):
            return
        habit = self._habits[use.key]
        habit.lasts |= use.fetched is not None
        use.lasts |= use.made < step
        use.fetched = step
        if torch.is_grad_enabled():
            habit.runs_on |= use.fed == step - 1
            habit.loses_draws |= giving.seeks or giving.loader.persistent_workers
            use.fed = step
            self._fed.append(weakref.ref(giving))

    def _trains(self, use: Use) -> bool:
        """Whether it is a pass of a training loader; until one is known, whether it may be."""
        if use.fed is None or self._habits[use.key].runs_on:
            return use.fed is not None
        return (use.made <= 0 or use.lasts) and not any(habit.runs_on for habit in self._habits.values())

    def _seeker(self, under_way: LoaderPass, use: Use) -> Seeker:
        loader = under_way.loader
        if self._roster.saves(loader):
            return "phalanx" if under_way.origin.early else "loader"
        if may_be_lost(loader):
            return "data"
        if (habit := self._habits[use.key]).endless:
            return "phalanx" if habit.counted else "data"
        if self._trains(use) and (not self._checks or self._skips()):
            return "script"
        if self._roster.saves_source(loader) or not self._checks:
            return "data"
        return "script" if self._roster.keepers(loader) else "phalanx"

    def _judge(self, fed: LoaderPass, use: Use) -> None:
        """Refuse a pass that a resumed script would not go on with."""
        loader, habit = fed.loader, self._habits[use.key]
        if not habit.trains and (not habit.runs_on or (not use.cycled and (fed.ended or fed.left == 0))):
            habit.mark = self._mark(loader)
            return
        use.judged = True
        if may_be_lost(loader):
            return
        saved = self._roster.saves(loader)
        if saved and use.made < 0:
            raise StateError(f"an iterator of {habit.name} was made before State, which cannot move it; make it after")
        if fed.length is not None or habit.usual:  # else its one pass may be endless
            self._carried.check(use)
        is_kept = not habit.trains and (saved or self._is_kept(fed, habit))
        if is_kept and streams.loses_samples(loader.dataset):
            raise StateError(
                f"the state of {habit.name} lacks the samples in its shuffle buffer, which a resume would lose. "
                f"Write the loops as {HEADERS}"
            )
        if use.cycled and not habit.trains:
            is_lost = is_kept or (use.in_loop and not self._is_beside_another(use))
            if (is_lost or not self._skips()) and _randomness(fed) != "endless":
                raise StateError(
                    f"itertools.cycle would begin {habit.name} again after a resume. In its place write "
                    f"{cycles.FOR_EVER}, or call phalanx.untracked(loader) if its place may be lost"
                )
        if not (habit.trains or is_kept or self._skips()):
            randomness = _randomness(fed)
            habit.endless, habit.counted = randomness is not None, randomness == "counted"
            if not habit.endless:
                raise StateError(
                    f"{habit.name} would begin its pass again after a resume. Write the loops as {HEADERS}, "
                    "or call phalanx.untracked(loader) if its place may be lost"
                )
        habit.trains = True
        habit.loses_draws |= bool(self._roster.keepers(loader))
        if self._resizable and not habit.endless:
            raise StateError(
                f"the job may be resized, which changes the split of {habit.name}. Write the loops as {HEADERS}, "
                "or give --nnodes one number"
            )

    def _mark(self, loader: Any) -> str:
        keepers = [] if self._roster.saves(loader) else self._roster.keepers(loader)
        return draws.fingerprint([each.state_dict() for each in keepers])

    def _is_kept(self, fed: LoaderPass, habit: _Habit) -> bool:
        """Whether something in the State has followed the pass through this step, and has not run ahead of it."""
        keepers = self._roster.keepers(fed.loader)
        runs_ahead = (fed.lead or fed.loader.num_workers) and any(map(kinds.counts_requests, keepers))
        return bool(keepers) and not runs_ahead and habit.mark != self._mark(fed.loader)

    def _check_resize(self, under_way: set[str]) -> None:
        spared = {self._roster.key(each) for each in self._roster.loaders() if may_be_lost(each)}
        for key, habit in self._habits.items():
            if (key in under_way or (habit.trains and self._skips())) and not habit.endless and key not in spared:
                raise StateError(
                    f"the job cannot resume at another world size, since {habit.name} was not under state.batches: "
                    "its place is in another split of the data. Resume at the size that saved the checkpoint. "
                    f"A job that may be resized needs the loops {HEADERS}"
                )

    def _notice(self) -> None:
        for key, collator in self._collators.items():
            if collator.drew.value and (habit := self._habits.get(key)) and habit.loses_draws and habit.trains:
                self._tell(f"the workers of {habit.name} draw random numbers, which differ after a resume")

    def _tell(self, difference: str) -> None:
        if not self._noticed and os.environ.get("RANK", "0") == "0":
            log.warning("phalanx: %s; under state.batches(loader) they are the same", difference)
        self._noticed = True


def _on_index(iterator: Any, draw: Callable[[], Any]) -> Any:
    current = running.current
    if current is not None and dataloaders.data_of(iterator) is current.loader.dataset:
        return current.index(draw)
    return draw()


def _frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        yield frame


def _is_exempt(loader: Any) -> bool:
    """`state.batches` may be reading it through an iterable of the script's own."""
    if loader not in exempted and any(str(each.f_globals.get("__name__")).startswith(_BATCHES) for each in _frames()):
        exempt(loader)
    return loader in exempted


def _randomness(fed: LoaderPass) -> str | None:
    loader = fed.loader
    if not kinds.is_stream(loader) or loader.num_workers or fed.lead or fed.length is not None:
        return None
    with leftovers.unchanged(kinds.holders(loader)):
        return streams.randomness(loader.dataset, kinds.batch_size(loader), fed.generators)
