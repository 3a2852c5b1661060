"""`PhalanxCallback`: a `State` for an unmodified `transformers.Trainer`."""

import contextlib
import functools
import json
import logging
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from transformers import EarlyStoppingCallback, Trainer, TrainerCallback
from transformers.trainer import TRAINER_STATE_NAME

from phalanx_train.errors import StateError
from phalanx_train.hf import internals
from phalanx_train.hf.progress import TrainerProgress
from phalanx_train.hf.saves import Saves
from phalanx_train.worker import session
from phalanx_train.worker.contents import random_state
from phalanx_train.worker.state import State

log = logging.getLogger(__name__)

_PROGRESS = "trainer"  # the name under which `TrainerProgress` is saved


class _TrainerState(State):
    """A `State` whose loop is Trainer's, which also resumes it."""

    _runs_own_loop = False


class _ResumeFolder:
    """The folder that Trainer is told to resume from.

    Only `resume_from_checkpoint` can tell Trainer which epoch to begin with and how many batches to skip. The folder
    holds just `trainer_state.json`: the tensors go straight from the checkpoint into the model and the optimizer.
    """

    def __init__(self, trainer_state: str, callback: TrainerCallback) -> None:
        self.step: int = json.loads(trainer_state)["global_step"]
        self.is_used = False  # Trainer has resumed from it
        self._callback = callback
        self._stack = contextlib.ExitStack()
        self.path = self._stack.enter_context(tempfile.TemporaryDirectory(prefix="resume-", dir=_attempt_folder()))
        Path(self.path, TRAINER_STATE_NAME).write_text(trainer_state, encoding="utf-8")
        self._stack.enter_context(internals.loading_nothing_from(self.path, self._on_load))

    def close(self) -> None:
        """Delete the folder, and let Trainer load checkpoints as usual again."""
        self._stack.close()

    def _on_load(self, trainer: Trainer) -> None:
        if self._callback not in trainer.callback_handler.callbacks:
            raise StateError("the PhalanxCallback that gave resume_path() must be among the Trainer's callbacks")
        self.is_used = True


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
        return self._folder.path if self._folder else None

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        """Make the `State`, which restores the checkpoint if there is one, and commit between Trainer's steps."""
        if (current := session.current()) is None:
            return
        self._check_first_run()
        self._begun = True
        trainer = internals.calling_trainer()
        _check_supported(trainer)
        if folder := self._folder:
            folder.close()
            if not folder.is_used:
                raise StateError(
                    f"there is a checkpoint of step {folder.step}, and Trainer was not told to resume from it; "
                    "call trainer.train(resume_from_checkpoint=callback.resume_path())"
                )
        progress = TrainerProgress(trainer, self._saved)
        state = _TrainerState(**_objects_of(trainer, progress, self._objects))
        state.step = trainer.state.global_step  # the job may have begun from a checkpoint of Trainer's own
        self._hooks.enter_context(internals.between_steps(trainer, functools.partial(_commit, trainer, state)))
        self._hooks.enter_context(internals.after_the_loop(trainer, lambda: current.end_loop(state.step)))
        if folder:
            self._resume(trainer, progress)

    def on_save(self, *_: Any, **__: Any) -> None:
        """After a resume, delete the stand-in for the best checkpoint once there is a new best."""
        if self._saves:
            self._saves.tidy()

    def on_train_end(self, *_: Any, **__: Any) -> None:
        """Bring the best score in line with the best checkpoint, and take the hooks off the Trainer."""
        if self._saves:
            self._saves.finish()
        self._hooks.close()

    @functools.cached_property
    def _saved(self) -> Any:
        current = session.current()
        return current.preview(_PROGRESS) if current else None

    @functools.cached_property
    def _folder(self) -> _ResumeFolder | None:
        return _ResumeFolder(self._saved["state"], self) if self._saved else None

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
    """Whether training had ended at the checkpoint. A resumed Trainer would take a step before it asks that."""
    return trainer.state.global_step >= trainer.state.max_steps or any(
        each.early_stopping_patience_counter >= max(each.early_stopping_patience, 1)
        for each in trainer.callback_handler.callbacks
        if isinstance(each, EarlyStoppingCallback)
    )


def _check_supported(trainer: Trainer) -> None:
    """Refuse at the first step what would otherwise resume wrongly much later."""
    reasons = {
        "DeepSpeed, which keeps the optimizer's state to itself; use DDP or FSDP2": trainer.is_deepspeed_enabled,
        "FSDP1, whose state dict gathers the whole model; set the FSDP version to 2": (
            trainer.is_fsdp_enabled and not trainer.accelerator.is_fsdp2
        ),
        "a layer-wise optimizer, which has no state dict; choose another optim": "layerwise" in trainer.args.optim,
        "auto_find_batch_size, which begins training again; set a batch size": trainer.args.auto_find_batch_size,
        "hyperparameter_search; run each trial as a job of its own": trainer.state.is_hyper_param_search,
    }
    for reason, applies in reasons.items():
        if applies:
            raise StateError(f"PhalanxCallback does not work with {reason}")


def _objects_of(trainer: Trainer, progress: TrainerProgress, others: Mapping[str, Any]) -> dict[str, Any]:
    """The objects for the `State`: the Trainer's own, and the user's `others`."""
    own = {
        "model": progress.adapters or trainer.model,
        "optimizer": trainer.optimizer,
        "scheduler": trainer.lr_scheduler,
        "scaler": trainer.accelerator.scaler,
        _PROGRESS: progress,
    }
    if taken := own.keys() & others.keys():
        raise StateError(f"PhalanxCallback saves the Trainer's own {min(taken)}; give yours another name")
    return {name: each for name, each in own.items() if each is not None} | dict(others)


def _attempt_folder() -> str | None:
    """This worker's folder among the agent's logs, so that a kill leaves nothing anywhere else."""
    folder = os.path.dirname(os.environ.get("TORCHELASTIC_ERROR_FILE", ""))
    return folder if os.access(folder, os.W_OK) else None
