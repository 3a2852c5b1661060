"""Matches the passes that a resumed script begins with those that were under way in its checkpoint."""

import functools
import itertools
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from phalanx_train.compat import dataloaders
from phalanx_train.errors import StateError
from phalanx_train.worker.checks.loops import HEADERS
from phalanx_train.worker.loaders import draws, kinds, leftovers
from phalanx_train.worker.loaders.passes import LoaderPass, PassPosition, Replay, Use, running
from phalanx_train.worker.loaders.roster import Roster, may_be_lost


@dataclass
class Rest:
    """What a loader carries from one pass to the next."""

    key: str
    states: list[Any]  # of its data set's generators, and of those that order it
    has_workers: bool
    iteration: int = 0  # accelerate's count of passes
    spent: list[Any] | None = None  # the generators that ordered a pass which lacked only its end


@dataclass(eq=False)
class Awaited:
    """A pass that was under way in the checkpoint, and that the resumed script has yet to go on with."""

    key: str
    place: PassPosition
    trains: bool
    lasts: bool
    taker: Callable[[], LoaderPass | None] = lambda: None
    replay: Replay | None = None
    epoch: int | None = None  # the one that the resumed script has set for it
    is_tried: bool = False  # it has been found to have more batches


class Resumption:
    """It is made before the restore, and is idle if there is none."""

    def __init__(self, roster: Roster) -> None:
        self._roster = roster
        self.awaited: list[Awaited] = []
        self.has_workers: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()  # until its next pass
        # The rest serves until the first commit.
        self._primed = {each: dataloaders.primed_iterator(each) for each in roster.loaders()}  # a restore drops them
        self._training: list[Awaited] = []
        self._rests: list[tuple[Any, Rest, Any]] = []  # each with its loader, and the state loaded into that
        self._strides: dict[str, int] = {}
        self._begun: dict[str, tuple[weakref.ref[LoaderPass], Use]] = {}  # by key, the last
        self._generators: list[Any] = []
        self._seed = 0
        self._undo: Callable[[], None] | None = None

    def expect(self, awaited: list[Awaited], rests: list[Rest], strides: dict[str, int]) -> None:
        """`strides` has, for each training loader, the most batches that a step has taken."""
        self.awaited, self._training, self._strides = awaited, [each for each in awaited if each.trains], strides
        loaders = self._roster.loaders()
        for rest in rests:
            for loader in loaders:
                if self._roster.key(loader, exact=True) == rest.key:
                    loaders.remove(loader)
                    self._rests.append((loader, rest, kinds.loaded(loader)))
                    break

    def begin(self, rewind: Callable[[], Callable[[], None]] | None) -> None:
        early = {each.key for each in self._training if each.place.origin.early}
        for loader, rest, state in self._rests:
            self._set_back(loader, rest, state)
            if self._roster.key(loader) in early:
                dataloaders.prime(loader, self._primed[loader])
        self._generators, self._seed = draws.capture([]), torch.initial_seed()
        if rewind and self._training:
            self._undo = rewind()

    def follows_false_start(self, begun: LoaderPass, use: Use) -> bool:
        """Whether the loader's last pass did not count, and has now been taken back."""
        if use.key not in self._strides or not torch.is_grad_enabled():
            return False
        forgotten = self._forget_false_start(use.key)
        self._begun[use.key] = weakref.ref(begun), use
        return forgotten

    def offer(self, begun: LoaderPass, use: Use) -> None:
        """If the checkpoint has a pass of this loader under way, this is that pass."""
        for awaited in self.awaited:
            if awaited.key == use.key and awaited.taker() is None and (torch.is_grad_enabled() or not awaited.trains):
                epoch, saved = kinds.epoch(begun.loader), awaited.place.origin.epoch
                if epoch is not None and saved is not None and epoch > saved:  # the script has done with that pass
                    self.awaited.remove(awaited)
                    return
                if awaited.trains and epoch is None and use.made >= 0 and not awaited.is_tried:
                    awaited.is_tried = True
                    if _was_over(begun, awaited.place):
                        self.awaited.remove(awaited)
                        self._training.remove(awaited)
                        return
                awaited.taker, use.lasts = weakref.ref(begun), awaited.lasts
                use.cycled = awaited.place.cycled or None
                awaited.epoch = None if begun.lead else epoch  # accelerate counts its passes, and is told the count
                awaited.replay = Replay(awaited.place, functools.partial(self._arrive, awaited))
                awaited.replay.attach(begun)
                return

    def check(self) -> None:
        """At the first commit: stop a script that has not gone on from where it was."""
        for awaited in self._training:
            if (taker := awaited.taker()) is None or may_be_lost(taker.loader):
                continue
            if awaited.epoch is not None and awaited.epoch < (awaited.place.origin.epoch or 0):
                was, now = f"in epoch {awaited.place.origin.epoch}", f"set epoch {awaited.epoch}"
            elif taker.replay and taker.replay.fetched:
                was = f"{awaited.place.position} batches into its pass"
                now = f"trained on batch {taker.replay.fetched} again"
            else:
                continue
            raise StateError(
                f"{self._roster.describe(taker.loader)} was {was} at the checkpoint, but the resumed script has {now}. "
                f"The checkpoint is kept. Write the loops as {HEADERS}"
            )

    def end(self) -> None:
        """At the first commit. An iterator that is used now and then may be made later."""
        self.awaited = [each for each in self.awaited if each.taker() is not None or (each.lasts and not each.trains)]
        self._training, self._rests, self._strides, self._begun, self._primed = [], [], {}, {}, {}
        self._undo = None

    def _set_back(self, loader: Any, rest: Rest, state: Any) -> None:
        """Make the loader what it was in the checkpoint."""
        data, ordering = kinds.data_generators(loader), kinds.generators(loader)
        draws.set_states([*data, *ordering], rest.states)
        if rest.spent and ordering and not kinds.is_stream(loader):
            # A sampler draws at its end, which the original went on to.
            with draws.kept(data), leftovers.unchanged(kinds.holders(loader)):
                draws.reinstate([*data, *ordering], rest.spent)
                dataloaders.exhaust_sampler(loader)
        self.has_workers[dataloaders.base(loader)] = rest.has_workers
        if state and not kinds.loaded(loader):
            loader.load_state_dict(state)
        kinds.set_progress(loader, rest.iteration, state)

    def _forget_false_start(self, key: str) -> bool:
        """If the script has only looked at a batch of the loader, or has skipped a whole pass, take that back."""
        if key not in self._begun:
            return False
        reference, use = self._begun[key]
        if (last := reference()) is not None and not last.ended:
            return False
        awaited = next((each for each in self._training if each.key == key), None)
        repeats = (awaited.replay.repeats or 0) if awaited and awaited.replay else 0
        if use.given - repeats < self._strides[key] and not use.given == 1 <= repeats:
            return False  # its batches were too few for a step, which goes on in this pass
        if awaited or torch.initial_seed() == self._seed:  # or else the script has seeded this pass
            draws.reinstate([], self._generators)
        for loader, rest, state in self._rests:
            if self._roster.key(loader) == key:
                self._set_back(loader, rest, state)
        if awaited:
            awaited.taker, awaited.replay = lambda: None, None
            self.awaited = [awaited, *(each for each in self.awaited if each is not awaited)]
        return True

    def _arrive(self, awaited: Awaited) -> None:
        if awaited.trains and self._undo:
            undo, self._undo = self._undo, None
            undo()
        if running.current is not None and awaited in self.awaited:  # it is being asked for a batch
            self.awaited.remove(awaited)


def _was_over(begun: LoaderPass, place: PassPosition) -> bool:
    """Whether a stream with no length, into which the script skips, had yielded its last batch. It is read to see."""
    loader, origin = begun.loader, place.origin
    if place.seeker != "script" or place.left is not None or place.cycled or not kinds.is_stream(loader):
        return False
    if begun.lead or place.usual not in (None, place.position) or not (origin.made and origin.ordered):
        return False
    own = begun.generators
    with draws.kept(own), leftovers.unchanged(kinds.holders(loader)):
        draws.reinstate(own, origin.made)
        batches = dataloaders.fresh_iterator(loader)
        draws.reinstate(own, origin.ordered)
        if draws.fingerprint(next(batches, None)) != origin.first:  # it has skipped by itself
            return False
        return 1 + sum(1 for _ in itertools.islice(batches, place.position)) == place.position
