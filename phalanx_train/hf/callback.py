"""`PhalanxCallback`: a `State` for an unmodified `transformers.Trainer`."""

import contextlib
import functools
import json
import logging
from typing import Any

from transformers import EarlyStoppingCallback, Trainer, TrainerCallback

from phalanx_train.errors import StateError
from phalanx_train.hf import internals
from phalanx_train.hf.objects import PROGRESS, check_supported, objects_of
from phalanx_train.hf.progress import TrainerProgress
from phalanx_train.hf.saves import Saves
from phalanx_train.hf.stub import Stub
from phalanx_train.worker import session
from phalanx_train.worker.contents import random_state
from phalanx_train.worker.state import State

log = logging.getLogger(__name__)


class _TrainerState(State):
    _runs_own_loop = False


class PhalanxCallback(TrainerCallback):
    """Saves and restores all that a Trainer needs to resume exactly. Outside `phalanx-run` it does nothing.

        callback = PhalanxCallback()
        Trainer(..., callbacks=[callback]).train(resume_from_checkpoint=callback.resume_path())

    Args:
        objects: whatever else is to be saved, as for `State`.
    """

    def __init__(self, /, **objects: Any) -> None:
        self._objects = objects
        self._begun = False
        self._saves: Saves | None = None
        self._hooks = contextlib.ExitStack()

    def resume_path(self) -> str | None:
        """What to give `train` as `resume_from_checkpoint`. It is None when there is no checkpoint."""
        self._check_first_run()
        return self._stub.path if self._stub else None

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        if (current := session.current()) is None:
            return
        self._check_first_run()
        self._begun = True
        trainer = internals.calling_trainer()
        check_supported(trainer)
        if stub := self._stub:
            stub.close()
            if not stub.taken:
                raise StateError(
                    f"there is a checkpoint of step {stub.step}, and Trainer was not told to resume from it; "
                    "call trainer.train(resume_from_checkpoint=callback.resume_path())"
                )
        progress = TrainerProgress(trainer, self._saved)
        state = _TrainerState(**objects_of(trainer, progress, self._objects))
        state.step = trainer.state.global_step  # the job may have begun from a checkpoint of Trainer's own
        self._hooks.enter_context(internals.between_steps(trainer, functools.partial(_commit, trainer, state)))
        self._hooks.enter_context(internals.after_the_loop(trainer, lambda: current.end_loop(state.step)))
        if stub:
            self._resume(trainer, progress)

    def on_save(self, *_: Any, **__: Any) -> None:
        if self._saves:
            self._saves.tidy()

    def on_train_end(self, *_: Any, **__: Any) -> None:
        if self._saves:
            self._saves.finish()
        self._hooks.close()

    @functools.cached_property
    def _saved(self) -> Any:
        current = session.current()
        return current.preview(PROGRESS) if current else None

    @functools.cached_property
    def _stub(self) -> Stub | None:
        return Stub(self._saved["state"], self) if self._saved else None

    def _check_first_run(self) -> None:
        if self._begun:
            raise StateError(
                "PhalanxCallback serves one call of train(), since a restart could not tell which call to resume; "
                "run each as a job of its own"
            )

    def _resume(self, trainer: Trainer, progress: TrainerProgress) -> None:
        reinstate = functools.partial(random_state.reinstate, random_state.capture())
        self._hooks.enter_context(internals.resumed(trainer, reinstate, progress.earlier_seconds))
        self._saves = Saves(trainer)
        self._saves.resume(json.loads(self._saved["state"]))
        if _is_over(trainer):
            self._hooks.enter_context(internals.without_steps(trainer))
            reinstate()
        elif progress.saved_ranks != trainer.args.world_size and trainer.is_world_process_zero():
            log.warning(
                "phalanx: the world size has gone from %d to %d. Trainer goes on from step %d of %d, "
                "with another global batch size and at another place in the data",
                *(progress.saved_ranks, trainer.args.world_size, trainer.state.global_step, trainer.state.max_steps),
            )


def _commit(trainer: Trainer, state: State) -> None:
    if state.step < trainer.state.global_step:
        state.commit(snapshot=trainer.control.should_training_stop)


def _is_over(trainer: Trainer) -> bool:
    """Left to itself, a resumed Trainer takes a step before it asks."""
    return trainer.state.global_step >= trainer.state.max_steps or any(
        each.early_stopping_patience_counter >= max(each.early_stopping_patience, 1)
        for each in trainer.callback_handler.callbacks
        if isinstance(each, EarlyStoppingCallback)
    )
