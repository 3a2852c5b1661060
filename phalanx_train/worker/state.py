"""`phalanx.State`: the three lines that make a script resume exactly."""

import os
from typing import Any

import torch

from phalanx_train.errors import StateError
from phalanx_train.worker import digests, drill, session


class State:
    """The training state of one rank.

    Making it restores, in place, the checkpoint of the job's current epoch, if there is one. Each rank's
    random state is always part of it. Every rank makes one, last thing before its loop, and calls
    `commit()` after each step. Outside `phalanx-run` it is only a step counter.

    Args:
        objects: tensors, and anything with `state_dict` and `load_state_dict`.

    Attributes:
        step: how many steps have been committed, in this epoch and those before it.
    """

    def __init__(self, /, **objects: Any) -> None:
        self._session = session.current()
        for name, each in objects.items():
            _check(name, each)
        self.step = self._session.open(objects) if self._session else 0
        drilled = self._session and drill.DRILL_VARIABLE in os.environ
        self._drill = drill.Hook(self.step, lambda: digests.digest(objects)) if drilled else None

    def commit(self, *, snapshot: bool = False) -> None:
        """Count a finished step, and take a snapshot if one is due.

        Args:
            snapshot: take one whether or not it is due, as after the last step. All ranks must agree.
        """
        self.step += 1
        if self._drill:
            self._drill.commit(self.step)
        if self._session:
            self._session.commit(self.step, snapshot)


def _check(name: str, candidate: object) -> None:
    if name.startswith("__"):
        raise StateError(f"State cannot save {name}: names that begin with two underscores are reserved")
    stateful = all(callable(getattr(candidate, method, None)) for method in ("state_dict", "load_state_dict"))
    if not isinstance(candidate, torch.Tensor) and (not stateful or isinstance(candidate, type)):
        is_loader = isinstance(candidate, torch.utils.data.DataLoader)
        advice = "use torchdata's StatefulDataLoader" if is_loader else "give it both, or make it a tensor"
        raise StateError(
            f"State cannot save {name}, which is a {type(candidate).__name__} "
            f"with no state_dict and load_state_dict; {advice}"
        )
