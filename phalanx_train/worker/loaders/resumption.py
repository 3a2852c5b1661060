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
from phalanx_train.worker.checks.loops import LOOP_HEADERS
from phalanx_train.worker.contents import rng
from phalanx_train.worker.loaders import kinds, sampler_state
from phalanx_train.worker.loaders.passes import LoaderPass, PassPosition, PassUsage, Replay, running
from phalanx_train.worker.loaders.registry import LoaderRegistry, may_be_lost


@dataclass
class LoaderState:
    """What a loader carries from one pass to the next. A checkpoint stores these fields by name."""

    key: str
    states: list[Any]  # of its data set's generators, and of those that order it
    has_workers: bool
    iteration: int = 0  # accelerate's count of passes
    spent: list[Any] | None = None  # the generators that ordered a pass which had yielded its last batch


@dataclass(eq=False)
class PendingPass:
    """A pass that was under way in the checkpoint, and that the resumed script has yet to continue."""

    key: str
    place: PassPosition
    trains: bool
    lasts: bool
    resumed_as: Callable[[], LoaderPass | None] = lambda: None
    replay: Replay | None = None
    epoch: int | None = None  # the one that the resumed script has set for it
    is_tried: bool = False  # `_was_over` has been asked, and it has more batches


class Resumption:
    """The pending passes and loader states of a restore. It is made before the restore, and is idle without one."""

    def __init__(self, registry: LoaderRegistry) -> None:
        self._registry = registry
        self.pending: list[PendingPass] = []
        self.has_workers: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()  # until its next pass
        # The fields below are used only until the first commit.
        self._primed = {each: dataloaders.primed_iterator(each) for each in registry.loaders()}  # a restore drops them
        self._training: list[PendingPass] = []
        # Each with its loader, and the state dict that the restore has loaded into that loader.
        self._loader_states: list[tuple[Any, LoaderState, Any]] = []
        self._strides: dict[str, int] = {}
        self._begun: dict[str, tuple[weakref.ref[LoaderPass], PassUsage]] = {}  # by key, the last
        self._generators: list[Any] = []
        self._seed = 0
        self._undo: Callable[[], None] | None = None

    def expect(self, pending: list[PendingPass], loader_states: list[LoaderState], strides: dict[str, int]) -> None:
        """Take the checkpoint's passes and loaders. `strides` has each training loader's most batches in a step."""
        self.pending, self._training, self._strides = pending, [each for each in pending if each.trains], strides
        loaders = self._registry.loaders()
        for saved in loader_states:
            for loader in loaders:
                if self._registry.key(loader, exact=True) == saved.key:
                    loaders.remove(loader)
                    self._loader_states.append((loader, saved, kinds.loaded(loader)))
                    break

    def begin(self, rewind: Callable[[], Callable[[], None]] | None) -> None:
        """Once the State is restored: restore the loaders, and record the generators and objects as they now are."""
        early = {each.key for each in self._training if each.place.origin.early}
        for loader, saved, state in self._loader_states:
            self._restore_loader(loader, saved, state)
            if self._registry.key(loader) in early:
                dataloaders.prime(loader, self._primed[loader])
        self._generators, self._seed = rng.capture([]), torch.initial_seed()
        if rewind and self._training:
            self._undo = rewind()

    def follows_false_start(self, begun: LoaderPass, use: PassUsage) -> bool:
        """Undo the loader's previous pass if it was a false start, and return whether it was.

        A false start is a pass that a resumed script makes before its first step, to look at a batch or to skip.
        """
        if use.key not in self._strides or not torch.is_grad_enabled():
            return False
        forgotten = self._forget_false_start(use.key)
        self._begun[use.key] = weakref.ref(begun), use
        return forgotten

    def offer(self, begun: LoaderPass, use: PassUsage) -> None:
        """If the checkpoint has a pass of this loader under way, attach a `Replay` that makes `begun` continue it."""
        for pending in self.pending:
            if (
                pending.key == use.key
                and pending.resumed_as() is None
                and (torch.is_grad_enabled() or not pending.trains)
            ):
                epoch, saved = kinds.epoch(begun.loader), pending.place.origin.epoch
                if epoch is not None and saved is not None and epoch > saved:  # the script has done with that pass
                    self.pending.remove(pending)
                    return
                if pending.trains and epoch is None and use.made >= 0 and not pending.is_tried:
                    pending.is_tried = True
                    if _was_over(begun, pending.place):
                        self.pending.remove(pending)
                        self._training.remove(pending)
                        return
                pending.resumed_as, use.lasts = weakref.ref(begun), pending.lasts
                use.cycled = pending.place.cycled or None
                # accelerate counts its own passes, and the replay sets that count.
                pending.epoch = None if begun.lookahead else epoch
                pending.replay = Replay(pending.place, functools.partial(self._on_resumed, pending))
                pending.replay.attach(begun)
                return

    def check(self) -> None:
        """At the first commit: refuse a script that has not continued from its saved position."""
        for pending in self._training:
            if (resumed := pending.resumed_as()) is None or may_be_lost(resumed.loader):
                continue
            if pending.epoch is not None and pending.epoch < (pending.place.origin.epoch or 0):
                was, now = f"in epoch {pending.place.origin.epoch}", f"set epoch {pending.epoch}"
            elif resumed.replay and resumed.replay.fetched:
                was = f"{pending.place.position} batches into its pass"
                now = f"trained on batch {resumed.replay.fetched} again"
            else:
                continue
            raise StateError(
                f"{self._registry.describe(resumed.loader)} was {was} at the checkpoint, but the resumed script has "
                f"{now}. The checkpoint is kept. Write the loops as {LOOP_HEADERS}"
            )

    def end(self) -> None:
        """At the first commit: drop the restore, but for the passes of iterators that are used only now and then."""
        self.pending = [
            each for each in self.pending if each.resumed_as() is not None or (each.lasts and not each.trains)
        ]
        self._training, self._loader_states, self._strides, self._begun, self._primed = [], [], {}, {}, {}
        self._undo = None

    def _restore_loader(self, loader: Any, saved: LoaderState, state: Any) -> None:
        """Give the loader the generator states, state dict and count of passes that it had in the checkpoint."""
        data, ordering = kinds.data_generators(loader), kinds.generators(loader)
        rng.set_states([*data, *ordering], saved.states)
        if saved.spent and ordering and not kinds.is_stream(loader):
            # A sampler may draw as it is exhausted, which the original run did after the snapshot.
            with rng.kept(data), sampler_state.unchanged(kinds.holders(loader)):
                rng.reinstate([*data, *ordering], saved.spent)
                dataloaders.exhaust_sampler(loader)
        self.has_workers[dataloaders.base(loader)] = saved.has_workers
        if state and not kinds.loaded(loader):
            loader.load_state_dict(state)
        kinds.set_progress(loader, saved.iteration, state)

    def _forget_false_start(self, key: str) -> bool:
        """Undo the loader's last pass, if the script only looked at a batch of it or skipped all of it."""
        if key not in self._begun:
            return False
        reference, use = self._begun[key]
        if (last := reference()) is not None and not last.ended:
            return False
        pending = next((each for each in self._training if each.key == key), None)
        repeats = (pending.replay.repeats or 0) if pending and pending.replay else 0
        if use.given - repeats < self._strides[key] and not use.given == 1 <= repeats:
            return False  # its batches were too few for a step, which goes on in this pass
        if pending or torch.initial_seed() == self._seed:  # or else the script has seeded this pass
            rng.reinstate([], self._generators)
        for loader, saved, state in self._loader_states:
            if self._registry.key(loader) == key:
                self._restore_loader(loader, saved, state)
        if pending:
            pending.resumed_as, pending.replay = lambda: None, None
            self.pending = [pending, *(each for each in self.pending if each is not pending)]
        return True

    def _on_resumed(self, pending: PendingPass) -> None:
        if pending.trains and self._undo:
            undo, self._undo = self._undo, None
            undo()
        if running.current is not None and pending in self.pending:  # it is being asked for a batch
            self.pending.remove(pending)


def _was_over(begun: LoaderPass, place: PassPosition) -> bool:
    """Whether a stream with no length, into which the script skips, had yielded its last batch. This reads it."""
    loader, origin = begun.loader, place.origin
    if place.seeker != "script" or place.left is not None or place.cycled or not kinds.is_stream(loader):
        return False
    if begun.lookahead or place.usual not in (None, place.position) or not (origin.made and origin.ordered):
        return False
    own = begun.generators
    with rng.kept(own), sampler_state.unchanged(kinds.holders(loader)):
        rng.reinstate(own, origin.made)
        batches = dataloaders.fresh_iterator(loader)
        rng.reinstate(own, origin.ordered)
        if rng.fingerprint(next(batches, None)) != origin.first:  # it has skipped by itself
            return False
        return 1 + sum(1 for _ in itertools.islice(batches, place.position)) == place.position
