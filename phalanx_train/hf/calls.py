"""The calls of `train` in one process: which the checkpoint is in, and which it has behind it."""

import functools
import weakref
from collections.abc import Mapping
from typing import Any

from phalanx_train.errors import StateError
from phalanx_train.hf.outcomes import EARLIER, EarlierCalls
from phalanx_train.worker import resets
from phalanx_train.worker.session import Session

PROGRESS = "trainer"  # the name under which `TrainerProgress` is saved


class Calls:
    """Counts the calls of `train` that have a `PhalanxCallback`, whichever Trainer and callback each has.

    The job's steps are counted through all of them.

    Attributes:
        number: of the call under way, or the next, from 0.
        steps: that the finished calls took.
        obstacle: why there can be no further call, if there cannot.
    """

    def __init__(self, session: Session) -> None:
        self._session = weakref.proxy(session)
        self.number = self.steps = 0
        self.earlier = EarlierCalls()
        self.obstacle: str | None = None
        self._last_used: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()  # by which call

    @property
    def is_skipped(self) -> bool:
        """Whether the checkpoint is of a later call than this one."""
        return self.number < len(self._saved) - 1

    @property
    def saved(self) -> Mapping[str, Any] | None:
        """The `TrainerProgress` that the checkpoint has of this call; None if it has none."""
        return self._saved[self.number] if self.number < len(self._saved) else None

    def check(self) -> None:
        """Refuse a call that a resume could not come back to."""
        if self.obstacle:
            raise StateError(
                f"PhalanxCallback cannot take another call of train(), since {self.obstacle}; "
                "run each as a job of its own"
            )

    def take_over(self, objects: Mapping[str, object]) -> None:
        """Note the objects that this call trains with, by name. Refuse one that a resume would have lost.

        The checkpoints of a call have only its own Trainer and optimizer.
        """
        for name, each in objects.items():
            if self._last_used.get(each, self.number) < self.number - 1:
                raise StateError(
                    f"this call of train() goes back to the {name} of an earlier one, whose state the checkpoints in "
                    f"between do not have; make a new {name} for it"
                )
        self._last_used.update(dict.fromkeys(objects.values(), self.number))

    def finish(self, steps: int, progress: Mapping[str, Any], outcome: Mapping[str, Any]) -> None:
        """Record the end of a call."""
        self.earlier.progress.append(progress)
        self.earlier.outcomes.append(outcome)
        self.number, self.steps, self.obstacle = self.number + 1, self.steps + steps, None

    @functools.cached_property
    def _saved(self) -> list[Mapping[str, Any]]:
        last = self._session.preview(PROGRESS)
        if last and last.get("call"):
            return [*self._session.preview(EARLIER)["progress"], last]
        return [last] if last else []


_by_session: "weakref.WeakKeyDictionary[Session, Calls]" = weakref.WeakKeyDictionary()
resets.register(_by_session.clear)


def of(session: Session) -> Calls:
    """The calls of this session's process."""
    return _by_session.setdefault(session, Calls(session))
