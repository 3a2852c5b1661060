"""The iterables that `state.epochs` and `state.batches` return."""

import operator
from collections.abc import Iterator
from typing import Any

import torch

from phalanx_train.errors import StateError
from phalanx_train.worker.batches.position import Position
from phalanx_train.worker.batches.sources import BatchSource, adopt, describe
from phalanx_train.worker.loaders import frames, kinds


class Epochs:
    """The epochs that are still to run."""

    def __init__(self, position: Position, count: int) -> None:
        self._position, self._count = position, operator.index(count)

    def __iter__(self) -> Iterator[int]:
        return self._position.run_epochs(self._count)

    def __len__(self) -> int:
        position = self._position
        return max(0, self._count - (position.epoch if position.in_epoch else position.next_epoch(self._count)))


class Pass:
    """The iterator of one pass. Dropping it, as a `break` does, closes the pass."""

    def __init__(self, position: Position, source: BatchSource) -> None:
        self._position, self._source, self.progress = position, source, source.progress
        self._feed = source.running
        # The search for a cycle is slow, so it is made only where the script names one.
        self._may_be_cycled = any("cycle" in each.f_code.co_names for each in frames.callers()[:2])

    def __iter__(self) -> "Pass":
        return self

    def __next__(self) -> Any:
        try:
            batch = next(self._feed) if self._feed else self._first()
        except StopIteration:
            self._position.close(self._source, exhausted=True)
            raise
        except Exception as error:
            # A script may catch a sample's error and go on to the next batch, as it can with a DataLoader.
            if self._feed and self._source.seeks and not isinstance(error, StateError):
                self._feed, self.progress.done = None, self.progress.done + 1
            raise
        self.progress.done += 1
        return batch

    def _first(self) -> Any:
        progress, source = self.progress, self._source
        if self._may_be_cycled and torch.is_grad_enabled() and kinds.is_cycled(self):
            raise StateError(
                f"itertools.cycle stores the batches of one pass over {progress.label}, which a resume would lose. "
                f"In its place write {kinds.ENDLESS_LOOP}"
            )
        self._position.enter(source)
        if progress.finished or (progress.resized and progress.done == progress.length):
            raise StopIteration
        progress.length = source.length()
        self._feed = source.running = source.feed()
        batch = next(self._feed)
        if source.attributes and (progress.length is not None or source.follows_another):  # else it may be endless
            source.attributes.check()
        source.has_yielded = True
        progress.resized, progress.detail = False, describe(source.loader)[1]
        return batch

    def __del__(self) -> None:
        self._position.close(self._source, exhausted=False)
        if self._feed and not isinstance(self._source.loader, Iterator):
            self._feed.close()


class Batches:
    """A loader's batches, from where its pass has got to. Like a loader, it can be iterated again for the next pass."""

    def __init__(self, position: Position, loader: Any) -> None:
        adopt(loader)
        self._position, self._loader = position, loader
        self._outside = not position.in_epoch
        self._held: Pass | None = None  # the pass that `next()` takes from

    def __iter__(self) -> Pass:
        held, self._held = self._held, None
        if held and not held.progress.finished:
            return held
        return Pass(self._position, self._position.begin(self._loader, outside=False))

    def __next__(self) -> Any:
        self._held = self._held or Pass(self._position, self._position.begin(self._loader, self._outside))
        return next(self._held)

    def __len__(self) -> int:
        """The number of batches in the whole pass, including those from before a resume."""
        length = self._position.length(self._loader)
        if length is None:
            raise TypeError(f"{describe(self._loader)[0]} has no len()")
        return length

    def __bool__(self) -> bool:
        return True

    def enumerate(self, start: int = 0) -> "Enumerated":
        """Each batch with its index in the pass. The index continues across a resume."""
        return Enumerated(self, start)


class Enumerated:
    """The iterator of one pass, with each batch's index. It has the pass's length, for a progress bar around it."""

    def __init__(self, batches: Batches, start: int) -> None:
        self._batches, self._pass, self._start = batches, iter(batches), start

    def __iter__(self) -> "Enumerated":
        return self

    def __next__(self) -> tuple[int, Any]:
        batch = next(self._pass)
        return self._start + self._pass.progress.done - 1, batch

    def __len__(self) -> int:
        return len(self._batches)

    def __bool__(self) -> bool:
        return True
