"""`phalanx.State`: the lines that make a script resume exactly."""

import hashlib
import operator
import os
import secrets
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from phalanx_train.compat import features
from phalanx_train.errors import StateError
from phalanx_train.worker import session
from phalanx_train.worker.batches.iterables import Batches, Epochs
from phalanx_train.worker.batches.position import Position
from phalanx_train.worker.checkpointer import WorkerIdentity
from phalanx_train.worker.contents import engines
from phalanx_train.worker.contents.tracked import check_saveable
from phalanx_train.worker.drill import digests, hook

_READ_BY = 3  # the commit by which a loop has asked where it is


class State:
    """The training state of one rank.

    Making it restores, in place, the job's checkpoint, if there is one. Each rank's random state is always part of
    it. Every rank makes one, last thing before its loop, and calls `commit()` after each step. Outside `phalanx-run`
    it saves and checks nothing, and counts steps, epochs and batches just the same.

    Args:
        objects: tensors, dicts, lists, random generators, and anything with `state_dict` and `load_state_dict`.
    """

    _runs_own_loop = True  # or else a framework does, and resumes it

    def __init__(self, /, **objects: Any) -> None:
        self._session = session.current()
        if self._session:
            features.MODULES.require()
            objects = engines.expand(objects)
        for name, each in objects.items():
            check_saveable(name, each)
        self._position = Position(self._end_epoch, self._rewind)
        self._identity = self._session.identity if self._session else WorkerIdentity(_torchrun_id())
        step = None
        if self._session:
            step = self._session.open(self, objects, self._position, sys._getframe(1), self._runs_own_loop)
        self._restored = step is not None
        self._step, self._was_read = step or 0, False
        drilled = self._session and hook.DRILL_VARIABLE in os.environ
        self._drill = hook.attach(self._step, lambda: digests.digest(objects)) if drilled else None

    @property
    def restored(self) -> bool:
        """Whether there was a checkpoint."""
        self._was_read = True
        return self._restored

    @property
    def step(self) -> int:
        """How many steps have been committed. A script that loads a file of its own may set it."""
        self._ask()
        return self._step

    @step.setter
    def step(self, step: int) -> None:
        if self._session and self._runs_own_loop and not self._was_read:
            raise StateError(
                "the script sets state.step without asking whether there was a checkpoint, so after a restart it would "
                "go back over newer weights. Load your own file, and set state.step, under `if not state.restored:`"
            )
        self._step = operator.index(step)
        if not self._restored:
            self._position.step_was_set(self._step)
            if self._session:
                self._session.step_was_set()

    @property
    def epoch(self) -> int:
        """The epoch under way, or the next. A script that loads a file of its own may set it before its loop."""
        return self._position.epoch

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        self._position.epoch = epoch

    @property
    def run_id(self) -> str:
        """Sixteen hex digits that are the same in every restart and relaunch of one run, for a logger."""
        return self._identity.run_id

    def epochs(self, count: int) -> Epochs:
        """The numbers of the epochs that are still to run, of `count` in all."""
        self._ask()
        return Epochs(self._position, count)

    def batches(self, loader: Any) -> Batches:
        """The batches of one pass over `loader`, from where the checkpoint left off. It sets the sampler's epoch."""
        self._ask()
        return Batches(self._position, loader)

    def commit(self, *, snapshot: bool = False) -> None:
        """Count a finished step, and take a snapshot if one is due.

        Args:
            snapshot: take one whether or not it is due, as after the last step. All ranks must agree.
        """
        self._step += 1
        self._position.commit()
        if (current := self._session) is None:
            return
        current.schedule.count(sys._getframe(1))
        if not self._was_read and self._step == _READ_BY:
            current.check_unread(sys._getframe(1))
        due = False
        if self._drill:
            ends_pass, accumulating = current.schedule.ends_pass, current.gradients.accumulating
            due = self._drill.commit(self._step, ends_pass=ends_pass, accumulating=accumulating)
        current.commit(sys._getframe(1), self._step, due, snapshot)

    def _ask(self) -> None:
        """Note that the script has asked where it is, which it does at the top of a loop."""
        self._was_read = True
        if self._position.phases.is_awaited:
            self._position.phases.ask(sys._getframe(2))

    def _end_epoch(self, is_last: bool) -> None:
        if self._session:
            self._session.schedule.end_epoch(is_last)

    def _rewind(self) -> Callable[[], None]:
        return self._session.rewind() if self._session else lambda: None


def _torchrun_id() -> str:
    """A run id outside `phalanx-run`: from the name of torchrun's log folder, or else random.

    torchrun makes that folder with a random name for each launch on a node, and keeps it through restarts.
    """
    folders = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", "")).parents
    return hashlib.sha256(os.fsencode(folders[2])).hexdigest()[:16] if len(folders) > 3 else secrets.token_hex(8)
