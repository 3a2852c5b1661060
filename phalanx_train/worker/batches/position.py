"""The script's position in its data, under `state.epochs` and `state.batches`, and the return to it after a resume.

A pass is one iteration over a loader, and is of one of two kinds. A pass that the body of an epoch begins ends with
that epoch; after a resume it is identified by its loader and its place among the epoch's passes. Any other pass (begun
outside `epochs`, or in the loop of another pass) belongs to its loader, whose next pass continues it.
"""

import contextlib
import copy
import dataclasses
import operator
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from phalanx_train.errors import StateError
from phalanx_train.worker.batches.order import PassProgress
from phalanx_train.worker.batches.seeding import derive_seed
from phalanx_train.worker.batches.sources import BatchSource, describe, source_of
from phalanx_train.worker.contents import random_state
from phalanx_train.worker.loaders.sampler_state import AttributeChanges, SamplerAttributes
from phalanx_train.worker.restore.phases import Phases

_UNSAVED_SLOT = -1  # of a pass that is run again after a resume, and is not saved


class Position:
    """The script's epoch, and the progress of its passes over its loaders.

    Args:
        on_epoch_end: called with whether the epoch was the last. A `capture()` in it means the start of the next epoch.
        rewind: called before a resumed script repeats the top of an epoch's body. It returns a function that undoes the
            effects of that code.

    Attributes:
        in_epoch: whether the script is inside an iteration of `state.epochs`.
    """

    def __init__(self, on_epoch_end: Callable[[bool], None], rewind: Callable[[], Callable[[], None]]) -> None:
        self._on_epoch_end, self._rewind = on_epoch_end, rewind
        self.phases = Phases(rewind)
        self.in_epoch = False
        self._epoch = self._first = 0  # `_first` is the number of each loader's first pass
        self._loop = self._loops_begun = 0  # a script may have several loops over `epochs()`
        self._epoch_was_set = self._only_step_was_set = False
        self._seed: int | None = None
        self._epoch_rng: dict[str, Any] | None = None  # the global generators as the epoch began
        self._passes: dict[int, PassProgress] = {}  # by slot
        self._owners: dict[int, Callable[[], object]] = {}  # by slot: the loader, while it lives
        self._sampler_changes: dict[str, AttributeChanges] = {}  # by kind of loader
        self._open: list[BatchSource] = []
        # By label: a pass that was left early, over an iterator that cannot go back.
        self._left_early: dict[str, BatchSource] = {}
        # The passes that were open at the last commit, each with the batches that it had yielded.
        self._committed: list[tuple[BatchSource, int]] = []
        self._committed_before: list[tuple[BatchSource, int]] = []  # the same, of the commit before that
        self._committed_epoch = 0
        self._has_epoch_step = False  # there has been a commit since this epoch began
        self._early: list[BatchSource] = []  # the passes that began before the script's main loop
        self._prelude: list[str] = []  # the labels of those that ended before it; a resume runs them again
        self._fresh = True  # there has been no commit, in this process or before it
        # Used until a resumed script reaches the point of the checkpoint:
        self._resumed: dict[str, Any] | None = None  # the restored position
        self._earlier: list[PassProgress] = []  # the passes before that point, which the script begins again
        self._pending: list[PassProgress] = []  # the passes that were open at that point
        self._prelude_left: list[str] = []
        self._in_epochs = False  # the script had begun a loop over `epochs()`
        self._undo: Callable[[], None] | None = None

    @property
    def epoch(self) -> int:
        """The epoch under way, or the next. A restored epoch overrides one that the script sets."""
        return self._epoch

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        epoch = operator.index(epoch)
        if epoch < 0:
            raise StateError(f"state.epoch cannot be {epoch}: epochs count from 0")
        if self._resumed is not None:  # the checkpoint is newer than any file that the script has loaded
            return
        if self.in_epoch and epoch != self._epoch:
            raise StateError("state.epoch cannot be set inside state.epochs(); set it before the loop")
        self._epoch_was_set = True
        if epoch != self._epoch:
            self._epoch = self._first = epoch
            self._keep_passes(self._is_open)

    @property
    def in_pass(self) -> bool:
        """Whether an open pass has yielded a batch."""
        return any(each.has_yielded for each in self._open)

    @property
    def ends_pass(self) -> bool:
        """Whether an open pass has just yielded its last batch."""
        return any(each.has_yielded and each.progress.done == each.progress.length for each in self._open)

    @property
    def is_in_stream(self) -> bool:
        """Whether a pass of unknown length is under way."""
        return any(each.has_yielded and each.progress.length is None for each in self._open)

    @property
    def leaves_remainder(self) -> bool:
        """Whether a pass has batches left, but fewer than the last step took. False at the pass's first step."""
        return any(
            source in self._open
            and 0 < (source.progress.length or 0) - source.progress.done < source.progress.done - before
            for source, before in self._committed_before
        )

    def step_was_set(self, step: int) -> None:
        """Record that the script has set `state.step`. If that is past 0, it must set `state.epoch` too."""
        self._only_step_was_set = step > 0

    def relaunched(self, step: int) -> None:
        """Record that a new launch has restored a cold checkpoint of `step`.

        A checkpoint with no position may come from a script with other loops, so the script must then set its epoch.
        """
        if self._resumed is None or not (self._in_epochs or self._passes):
            self._resumed, self._fresh = None, True
            self.step_was_set(step)

    def commit(self) -> None:
        """Record the position at the end of a step. A later `capture()` saves this position."""
        self._has_epoch_step = True
        if self._fresh or self._resumed is not None:
            self._first_commit()
        if self._open or self.in_epoch or self._epoch_rng is None:  # else the script has left `epochs()` by a break
            committed: list[tuple[BatchSource, int]] = []
            for source in self._open:
                progress = source.progress
                if progress.done:
                    progress.trained = True
                    if not committed and not self._loops_begun:
                        self._epoch = progress.number
                committed.append((source, progress.done))
            self._committed_before, self._committed, self._committed_epoch = self._committed, committed, self._epoch

    @contextlib.contextmanager
    def leaving(self) -> Iterator[None]:
        """A context for `capture()` as the script leaves its loops, so that a longer run continues from the last step.

        Inside it, a pass that the script has broken off is not finished, and an epoch with no commit has not begun.
        """
        in_epoch, passes, drawn = self.in_epoch, self._passes, random_state.capture()
        self.in_epoch = False
        if self._epoch_rng is not None and not self._has_epoch_step:
            self._passes = {slot: each for slot, each in passes.items() if not each.in_epoch}
            random_state.reinstate(self._epoch_rng)
        try:
            yield
        finally:
            self.in_epoch, self._passes = in_epoch, passes
            random_state.reinstate(drawn)

    def capture(self) -> dict[str, Any]:
        """The position as a checkpoint stores it. Until a resume is complete, that is the restored position."""
        if self._resumed is not None:
            return self._resumed
        passes = {slot: vars(each) for slot, each in self._passes.items()}
        for source in self._open:
            if source.progress.slot in passes:
                passes[source.progress.slot] = _saved(source, source.progress.done)
        for source, done in self._committed:
            progress = source.progress
            if progress.slot != _UNSAVED_SLOT:
                left = self.in_epoch and progress.finished and progress.done == done  # as by a break
                passes[progress.slot] = _saved(source, done) | {"finished": left}
        return {
            "epoch": self._committed_epoch if self._committed else self._epoch,
            "first": self._first,
            "loop": self._loop,
            "in_epochs": self._loops_begun > 0,
            "phases": self.phases.capture(),
            "seed": self._seed,
            "top": self._epoch_rng,
            "prelude": list(self._prelude),
            "leftovers": dict(self._sampler_changes),
            "passes": copy.deepcopy(list(passes.values())),
            "open": [source.progress.slot for source, _ in self._committed],
        }

    def reinstate(self, saved: dict[str, Any], resized: bool) -> None:
        """Take up a position from `capture()`. `resized` says that the world size has changed since."""
        saved = copy.deepcopy(saved)  # its tensors may be views of a buffer that is freed after the restore
        for each in saved["passes"]:
            each["resized"] |= resized
        self._resumed, self._fresh = saved, False
        self._epoch, self._first, self._loop = saved["epoch"], saved["first"], saved["loop"]
        self._seed, self._epoch_rng, self._in_epochs = saved["seed"], saved["top"], saved["in_epochs"]
        self._prelude, self._prelude_left = saved["prelude"], list(saved["prelude"])
        self._sampler_changes = dict(saved["leftovers"])
        self.phases.reinstate(saved.get("phases", ([], [], False)))
        self._passes = {each["slot"]: PassProgress(**copy.deepcopy(each)) for each in saved["passes"]}
        under_way = [each for each in self._passes.values() if each.slot in saved["open"]]
        self._pending = [each for each in under_way if each.in_epoch] or under_way
        self._earlier = [each for each in self._passes.values() if each.slot not in saved["open"] and not each.nested]

    # Epochs

    def next_epoch(self, count: int) -> int:
        """The epoch at which a loop over `state.epochs(count)` would begin."""
        if self._loops_begun < self._loop:
            return count
        return self._epoch if self._loops_begun == self._loop or self._epoch_was_set else 0

    def run_epochs(self, count: int) -> Iterator[int]:
        """Yield the epochs that are still to run, of `count` in all."""
        start, loop = self.next_epoch(count), self._loops_begun
        self._loops_begun += 1
        if loop < self._loop:
            return
        self._only_step_was_set &= not self._epoch_was_set
        self._epoch, self._loop, self._epoch_was_set = start, loop, False
        self._prelude_left = []
        if self._resumed is None:
            self._end_prelude()
            self._committed = []
            self._keep_passes(lambda each: not each.in_epoch and (each.trained or self._is_open(each)))
        elif not any(each.in_epoch for each in self._passes.values()) and not self._pending:
            self._finish_resume()
        try:
            while self._epoch < count:
                if any(each.in_epoch for each in self._pending) and self._epoch_rng is not None:
                    self._undo = self._rewind()
                    random_state.reinstate(self._epoch_rng)
                else:
                    self._epoch_rng = random_state.capture()
                self.in_epoch, self._has_epoch_step = True, False
                yield self._epoch
                self._end_epoch()
                self._on_epoch_end(self._epoch >= count)
        finally:
            self.in_epoch = False
            if self._undo:  # the script has left the loop from the top of the body
                self._finish_resume()

    def _end_epoch(self) -> None:
        self._finish_resume()
        self.in_epoch, self._epoch_rng, self._committed = False, None, []
        self._epoch += 1
        # A script may still hold the iterator of a pass that it has left.
        for source in [each for each in self._open if each.progress.in_epoch]:
            self.close(source, exhausted=False)
        self._keep_passes(lambda each: not each.in_epoch)

    def _keep_passes(self, wanted: Callable[[PassProgress], bool]) -> None:
        self._passes = {slot: each for slot, each in self._passes.items() if wanted(each)}
        self._owners = {slot: each for slot, each in self._owners.items() if slot in self._passes}

    # Passes

    def _is_open(self, progress: PassProgress) -> bool:
        return any(source.progress is progress for source in self._open)

    def begin(self, loader: Any, outside: bool) -> BatchSource:
        """Open a pass over `loader`. With `outside`, it does not belong to the epoch in which it may be begun."""
        if self._only_step_was_set and self.in_epoch and self._epoch == 0:
            raise StateError(
                "state.step is past 0, but nothing says which epoch that is in, so the script would go through its "
                "epochs again from the first. Where it loads a checkpoint of its own, or one that was made without "
                "state.epochs, add: state.epoch = <the first epoch still to run>"
            )
        if self._seed is None:
            self._seed = torch.initial_seed()
        label, detail = describe(loader)
        nested = any(each.has_yielded and (each.progress.in_epoch or not self.in_epoch) for each in self._open)
        in_epoch = self.in_epoch and not nested and not outside
        progress = self._saved_pass(label, detail, in_epoch) if self._resumed is not None else None
        if progress is None:
            progress = (
                self._pass_of_epoch(label, detail) if in_epoch else self._pass_of_loader(loader, label, detail, nested)
            )
        if progress.slot != _UNSAVED_SLOT:
            self._passes[progress.slot], self._owners[progress.slot] = progress, _reference(loader)
        source = self._source(loader, progress)
        self._open.append(source)
        if self._fresh and not self._loops_begun and not nested:
            self._early.append(source)
        return source

    def _source(self, loader: Any, progress: PassProgress) -> BatchSource:
        """A source for the pass; or, for an iterator that was left early, the source that it had."""
        left = self._left_early.get(progress.label)
        if left and left.loader is loader:
            if left.progress is progress:
                return left
            if left.progress.trained:
                raise StateError(
                    f"state.batches has been given the same {progress.label} for a second pass, which a resume could "
                    "not begin where the first stopped. Before the loop, write batches = state.batches(...), and take "
                    "from it with next(batches)"
                )
        return source_of(loader, progress)

    def _new(self, label: str, detail: str, number: int, turn: int, lane: int, **fields: Any) -> PassProgress:
        fields.setdefault("slot", max(self._passes, default=-1) + 1)
        return PassProgress(label, detail, number, derive_seed(self._seed, label, turn, lane), turn, **fields)

    def _pass_of_epoch(self, label: str, detail: str) -> PassProgress:
        """A new pass that ends with this epoch."""
        alike = [each for each in self._passes.values() if each.in_epoch and each.label == label]
        turn = derive_seed(self._loop, self._epoch, sum(each.finished for each in alike))
        unsaved = {"slot": _UNSAVED_SLOT} if self._undo else {}
        return self._new(label, detail, self._epoch, turn, len(alike), in_epoch=True, **unsaved)

    def _pass_of_loader(self, loader: Any, label: str, detail: str, nested: bool) -> PassProgress:
        """The loader's unfinished pass, or else its next one."""
        alike = [each for each in self._passes.values() if not each.in_epoch and _matches(each, label, detail)]
        owners = {each.slot: self._owners.get(each.slot, lambda: None)() for each in alike if not self._is_open(each)}
        slots = [slot for slot, owner in owners.items() if owner is loader]
        slots += [slot for slot, owner in owners.items() if owner is None]
        if not slots:
            return self._new(label, detail, self._first, derive_seed(self._first), len(alike), nested=nested)
        last = self._passes[slots[0]]
        if not last.finished:
            return last
        number = last.number + 1
        return self._new(label, detail, number, derive_seed(number), alike.index(last), nested=nested, slot=last.slot)

    def enter(self, source: BatchSource) -> None:
        """Prepare for the pass's first batch: complete a resume that waits for it, and restore its samplers' state."""
        progress = source.progress
        if any(each is progress for each in self._pending):
            self._finish_resume()
        if progress.slot != _UNSAVED_SLOT and not progress.finished and source.attributes is None:
            if progress.inherited is None:
                progress.inherited = self._sampler_changes.get(progress.label + progress.detail, {})
            source.follows_another = progress.label + progress.detail in self._sampler_changes and not progress.done
            source.attributes = SamplerAttributes(source.holders(), progress.inherited)

    def close(self, source: BatchSource, exhausted: bool) -> None:
        """Close a pass, which has run out of batches if `exhausted`, and else was dropped by the script."""
        progress = source.progress
        if source not in self._open:
            return
        self._open.remove(source)
        if isinstance(source.loader, Iterator) and not exhausted:
            self._left_early[progress.label] = source
        else:
            source.loader = None  # once it is freed, a loader that is built anew takes its place
        if source.attributes:
            self._sampler_changes[progress.label + progress.detail] = source.attributes.changes()
        if exhausted or progress.in_epoch or (self.in_epoch and not progress.trained):
            progress.finished = True
        elif progress.done:
            progress.state = source.state() or progress.state
        if exhausted and not self.in_epoch:  # a deferred snapshot now follows the code after the pass
            self._committed = [each for each in self._committed if each[0] is not source]
        if (
            exhausted
            and progress.trained
            and not (progress.nested or self._loops_begun or progress.slot == _UNSAVED_SLOT)
        ):
            self._epoch = max(self._epoch, progress.number + 1)

    def length(self, loader: Any) -> int | None:
        """The number of batches in the loader's open or next pass, if that is known."""
        for source in self._open:
            if source.loader is loader:
                return source.length()
        label, detail = describe(loader)
        under_way = self._pending if self.in_epoch else [p for p in self._passes.values() if not p.in_epoch]
        progress = next((each for each in under_way if _matches(each, label, detail) and not each.finished), None)
        return source_of(loader, progress or self._new(label, detail, 0, 0, 0)).length()

    # Resuming

    def _saved_pass(self, label: str, detail: str, in_epoch: bool) -> PassProgress | None:
        """The checkpoint's record of the pass that a resumed script is beginning, if it has one."""
        if label in self._prelude_left:
            self._prelude_left.remove(label)
            return self._new(label, detail, self._first, derive_seed(self._first), 0, slot=_UNSAVED_SLOT)
        earlier = [each for each in self._earlier if each.in_epoch == in_epoch and _matches(each, label, detail)]
        pending = [each for each in self._pending if _matches(each, label, detail) and not self._is_open(each)]
        pending = [each for each in pending if each.in_epoch == in_epoch or (in_epoch and not each.in_epoch)]
        if not in_epoch:
            on_the_way = self._pending or self._in_epochs
            earlier = [each for each in earlier if each.trained and each.finished and on_the_way and not pending]
        if earlier and not (pending and pending[0].slot < earlier[0].slot):
            self._earlier.remove(earlier[0])
            if earlier[0].trained:
                return dataclasses.replace(earlier[0], slot=_UNSAVED_SLOT, finished=True)
            return dataclasses.replace(earlier[0], slot=_UNSAVED_SLOT, finished=False, done=0, state=None)
        return pending[0] if pending else None

    def _end_prelude(self) -> None:
        self._prelude += [source.progress.label for source in self._early if source not in self._open]
        self._early = []

    def _finish_resume(self) -> None:
        """The script has reached the point of the checkpoint: undo the effects of the code that it has repeated."""
        undo, self._undo = self._undo, None
        self._resumed, self._earlier, self._pending, self._prelude_left = None, [], [], []
        if undo:
            undo()

    def _first_commit(self) -> None:
        """End the prelude of a new run; or end a resume, and refuse a script that has not returned to its pass."""
        if self._fresh:
            if self._open:  # else each step opens and drops its own pass, and none is a prelude
                self._end_prelude()
            self._early = []
            self._fresh = self._only_step_was_set = False
            return
        missed = [each for each in self._pending if each.done and not self._is_open(each)]
        replayed = any(source.progress.slot == _UNSAVED_SLOT and not source.progress.finished for source in self._open)
        if missed and (missed[0].in_epoch or missed[0].resized or replayed):
            why = "Give state.batches the same loaders, in the same order, whether or not the script has resumed"
            if missed[0].resized:
                why += ", and whatever its size: share the data out with a DistributedSampler, not by slicing it"
            raise StateError(
                f"the checkpoint was made after {missed[0].done} batches of a pass over {missed[0].label}, but the "
                f"script has taken a step without going back to that pass. {why}"
            )
        self._finish_resume()


def _matches(progress: PassProgress, label: str, detail: str) -> bool:
    return progress.label == label and (progress.resized or progress.detail == detail)


def _reference(loader: Any) -> Callable[[], object]:
    """A weak reference to the loader. A list or an iterator gets a dead one, and is matched by its label."""
    with contextlib.suppress(TypeError):
        if not isinstance(loader, Iterator):
            return weakref.ref(loader)
    return lambda: None


def _saved(source: BatchSource, done: int) -> dict[str, Any]:
    """The pass as it was after `done` batches. If it has gone on since, a resume skips from an earlier state."""
    progress = source.progress
    state = source.state() if done and progress.done == done and not progress.finished else None
    earlier = progress.state if progress.state and progress.state["done"] <= done else None
    return vars(progress) | {"done": done, "state": state or earlier}
