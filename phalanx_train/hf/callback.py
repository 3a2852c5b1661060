"""`PhalanxCallback`: a `State` for an unmodified `transformers.Trainer`."""

import copy
import functools
import json
import logging
import os
import tempfile
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torch.nn.parallel import DistributedDataParallel
from transformers import Trainer, TrainerCallback
from transformers.trainer import TRAINER_STATE_NAME

from phalanx_train.compat import ddp
from phalanx_train.errors import StateError
from phalanx_train.hf import calls, deepspeed, internals, loggers
from phalanx_train.hf.calls import PROGRESS
from phalanx_train.hf.outcomes import EARLIER, Outcome
from phalanx_train.hf.progress import TrainerProgress, set_trainer_state
from phalanx_train.hf.saves import Saves
from phalanx_train.worker import resets, session
from phalanx_train.worker.contents import random_state
from phalanx_train.worker.contents.optimizers import unwrapped
from phalanx_train.worker.exemptions import untracked
from phalanx_train.worker.session import Session
from phalanx_train.worker.state import State

log = logging.getLogger(__name__)


class _TrainerState(State):
    """A `State` whose loop is Trainer's, which also resumes it."""

    _runs_own_loop = False


class _ResumeFolder:
    """The folder that Trainer is told to resume from.

    It holds just `trainer_state.json`, and that says step 0, since `EpochLoop` finds the place in the data. The tensors
    go straight from the checkpoint into the model and the optimizer.
    """

    def __init__(self, trainer_state: str, callback: TrainerCallback) -> None:
        self.is_used = False  # Trainer has resumed from it
        self._callback = callback
        self._stack = resets.exit_stack()
        self.path = self._stack.enter_context(tempfile.TemporaryDirectory(prefix="resume-", dir=_attempt_folder()))
        at_start = json.loads(trainer_state) | {"global_step": 0}
        Path(self.path, TRAINER_STATE_NAME).write_text(json.dumps(at_start), encoding="utf-8")
        self._stack.enter_context(internals.loading_nothing_from(self.path, self._on_load))
        self._stack.enter_context(deepspeed.loading_nothing_from(self.path, self._on_load))

    def close(self) -> None:
        """Delete the folder, and let Trainer load checkpoints as usual again."""
        self._stack.close()

    def _on_load(self, trainer: Trainer) -> None:
        if self._callback not in trainer.callback_handler.callbacks:
            raise StateError("the PhalanxCallback that gave resume_path() must be among the Trainer's callbacks")
        _FirstCallback.of(trainer)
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
        self._folder: _ResumeFolder | None = None

    @functools.cached_property
    def run_id(self) -> str:
        """`State.run_id`: a name that is the same in every restart and relaunch of one run, for a logger."""
        return current.run_id if (current := session.current()) else State().run_id

    def resume_path(self) -> str | None:
        """What to give the next `train` as `resume_from_checkpoint`. None when the checkpoint has nothing of it."""
        if (current := session.current()) is None:
            return None
        if self._folder is None and (saved := calls.of(current).saved):
            self._folder = _ResumeFolder(saved["state"], self)
        return self._folder.path if self._folder else None

    def on_init_end(self, *_: Any, **__: Any) -> None:
        """Get ahead of the Trainer's loggers."""
        if current := session.current():
            trainer = internals.calling_trainer()
            _FirstCallback.of(trainer)
            loggers.name_tensorboard_run(trainer, current.run_id)

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        """Make the `State`, which restores the checkpoint if there is one, and commit between Trainer's steps."""
        if (current := session.current()) is None:
            return
        trainer, these = internals.calling_trainer(), calls.of(current)
        folder, self._folder = self._folder, None
        if folder:
            folder.close()
        these.check()
        internals.check_names(trainer)
        deepspeed.check_names(trainer)
        _check_supported(trainer)
        if these.saved and not these.number and not (folder and folder.is_used):
            raise _not_resumed(these.saved)
        these.take_over(
            {"Trainer": trainer} | ({"optimizer": unwrapped(trainer.optimizer)} if trainer.optimizer else {})
        )
        these.obstacle = "the last one did not come to its end"
        _FirstCallback.of(trainer).call = _TrainCall(trainer, current, self._objects)


class _FirstCallback(TrainerCallback):
    """Stands before all of a Trainer's callbacks, for what must be done before the others hear of an event.

    `PhalanxCallback` keeps its own place, so that its restore overrides what the callbacks before it have set up.
    """

    def __init__(self, trainer: Trainer) -> None:
        self.call: _TrainCall | None = None
        self._trainer = weakref.proxy(trainer)  # or a Trainer that the script deletes would keep its memory

    @classmethod
    def of(cls, trainer: Trainer) -> "_FirstCallback":
        """The Trainer's, which is added if need be."""
        handler = trainer.callback_handler
        if (found := next((each for each in handler.callbacks if isinstance(each, cls)), None)) is None:
            found = cls(trainer)
            handler.callbacks = [found, *handler.callbacks]  # a new list, since an event may be going through the old
        return found

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        trainer = self._trainer
        if (current := session.current()) and _has_callback(trainer):
            these = calls.of(current)
            if these.saved:
                if trainer.state.global_step:  # of a folder of Trainer's own, by which it has chosen its epochs
                    raise _not_resumed(these.saved)
                set_trainer_state(trainer, these.saved)
            loggers.open_wandb(trainer, current.run_id)
            if not these.is_skipped:
                loggers.open_tensorboard(trainer, current.run_id, these.number, bool(these.saved))

    def on_epoch_begin(self, *_: Any, **__: Any) -> None:
        if self.call:
            self.call.on_epoch_begin()

    def on_prediction_step(self, *_: Any, **__: Any) -> None:
        if self.call:  # of `eval_on_start`, which a resume leaves out
            self.call.progress.attributes.begin()

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        if self.call:
            self.call.progress.loop.on_step_begin()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if self.call:
            self.call.progress.check_replaced()
            self.call.progress.loop.on_step_end()

    def on_epoch_end(self, *_: Any, **__: Any) -> None:
        if self.call:
            self.call.progress.loop.on_epoch_end()

    def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:  # type: ignore[override]
        if self.call:
            self.call.progress.count_earlier_time(logs)
        elif current := session.current():  # of an evaluation before training, at which W&B would begin a run
            loggers.open_wandb(self._trainer, current.run_id)

    def on_save(self, *_: Any, **__: Any) -> None:
        if self.call and self.call.saves:
            self.call.saves.tidy()

    def on_train_end(self, *_: Any, **__: Any) -> None:
        call, self.call = self.call, None
        if call:
            call.end()


class _TrainCall:
    """One call of `train`. It starts, resumes, or is skipped since the checkpoint is of a later call."""

    def __init__(self, trainer: Trainer, current: Session, others: Mapping[str, Any]) -> None:
        self._trainer, self._session, self._calls = trainer, current, calls.of(current)
        saved, is_skipped = self._calls.saved, self._calls.is_skipped
        self.progress = progress = TrainerProgress(trainer, saved, self._calls.number, others)
        self.saves = Saves(trainer) if saved else None
        self._state: State | None = None
        self._at_end = saved  # the progress as the loop ended
        self._best: str | None = None  # a skipped call's best checkpoint
        self._undo: Callable[[], None] | None = None  # reverts what callbacks have done since the restore
        self._hooks = resets.exit_stack()
        self._wrappers = [each for each in trainer.model_wrapped.modules() if isinstance(each, DistributedDataParallel)]
        ddp.retired.difference_update(self._wrappers)
        if saved and not is_skipped:
            progress.loop.fit_steps()
        objects = _objects_of(trainer, progress, others)
        lasting = {name: each for name, each in objects.items() if name in others or name in ("model", "reference")}
        self._outcome = None if trainer.is_deepspeed_enabled else Outcome(lasting, self._wrappers)
        if saved and is_skipped:
            self._skip(saved)
        else:
            self._open(objects, others, saved)
        self._is_over = is_skipped or bool(saved and progress.loop.is_over(current.identity.is_same_launch))
        if saved:
            self._resume(saved)
        self._hooks.enter_context(internals.running_epochs(trainer, self._run_epoch))

    def on_epoch_begin(self) -> None:
        """At a resume, undo what the later callbacks have drawn as training began."""
        self.progress.attributes.begin()
        if self._undo:
            self._undo()

    def end(self) -> None:
        """Take the hooks off the Trainer, and keep what a later call's checkpoint needs of this one."""
        trainer = self._trainer
        self._hooks.close()
        if self._calls.is_skipped:
            trainer.state.best_model_checkpoint = self._best
        if self.saves:
            self.saves.finish()
        if self._state:
            self._session.close()
        ddp.retired.update(self._wrappers)
        optimizers = (trainer.optimizer, unwrapped(trainer.optimizer)) if trainer.optimizer else ()
        for each in filter(None, (*optimizers, trainer.lr_scheduler, trainer.accelerator.scaler, *self._wrappers)):
            untracked(each)  # or the next call's State would find them left out
        if self._outcome is None:
            self._calls.obstacle = "DeepSpeed has the weights of the last one"
            return
        try:
            self._calls.finish(trainer.state.global_step, self._at_end or {}, self._outcome.capture())
        except StateError as error:  # most scripts make no other call
            self._calls.obstacle = f"what the last one left cannot be saved ({error})"

    def _open(self, objects: dict[str, Any], others: Mapping[str, Any], saved: Mapping[str, Any] | None) -> None:
        trainer = self._trainer
        self.progress.loop.data.check(others, self._session.resizable)
        if self._session.resizable or self.progress.loop.data.is_resized:
            deepspeed.check_schedule(trainer)
        if saved:
            _make_kept_evaluation_loaders(trainer)
        self._state = _TrainerState(**objects, **({EARLIER: self._calls.earlier} if self._calls.number else {}))
        # The job may have begun from a checkpoint of Trainer's own.
        self._state.step = self._calls.steps + trainer.state.global_step

    def _skip(self, saved: Mapping[str, Any]) -> None:
        trainer, checkpoint = self._trainer, self._session.checkpoint
        if self._outcome is None or checkpoint is None:
            raise StateError("the checkpoint does not match the script: it is of a later call of train()")
        self._outcome.reinstate(checkpoint, self._calls.number, trainer.args.device)
        self.progress.load_state_dict(copy.deepcopy(saved))
        # Or Trainer would load it again, and might delete the later call's checkpoints.
        self._best, trainer.state.best_model_checkpoint = trainer.state.best_model_checkpoint, None

    def _resume(self, saved: Mapping[str, Any]) -> None:
        trainer, progress = self._trainer, self.progress
        self._hooks.enter_context(internals.without_first_evaluation(trainer))
        progress.loop.data.restore_generators()
        generators, attributes = random_state.capture(), copy.deepcopy(progress.callback_attributes())

        def undo() -> None:
            progress.restore_attributes(goes_past_stop=not (self._is_over or self._session.identity.is_same_launch))
            random_state.reinstate(generators)
            progress.set_callback_attributes(copy.deepcopy(attributes))

        self._undo = undo
        if self._calls.is_skipped or not self.saves:
            return
        self.saves.resume(json.loads(saved["state"]))
        if not self._is_over and progress.saved_ranks != trainer.args.world_size and trainer.is_world_process_zero():
            log.warning(
                "phalanx: the world size has gone from %d to %d. Trainer goes on from step %d of %d, %s",
                *(progress.saved_ranks, trainer.args.world_size, trainer.state.global_step, trainer.state.max_steps),
                "with the samples that it has not seen"
                if "data" in saved and not trainer.args.ignore_data_skip
                else "with another global batch size and at another place in the data",
            )

    def _run_epoch(self, epoch: internals.Epoch) -> None:
        loop, undo, self._undo = self.progress.loop, self._undo, None
        if undo and (self._is_over or loop.data.record):  # the run had `on_epoch_begin` behind it, or did not have it
            undo()
        if self._is_over:
            loop.data.restore_attributes()
        else:
            loop.run(epoch, self._commit, undo)
            if not loop.has_ended:
                return
        if self._state:
            self._session.end_loop(self._state.step)
            self._at_end = self.progress.final_state_dict()
        self._trainer.control.should_training_stop = True

    def _commit(self, is_last: bool) -> None:
        if self._state and self._state.step < self._calls.steps + self._trainer.state.global_step:
            # From its first save on, a later call may replace the folders that the last one's end would load again.
            self._state.commit(snapshot=is_last or 0 < self._calls.steps == self._state.step)


def _not_resumed(saved: Mapping[str, Any]) -> StateError:
    return StateError(
        f"there is a checkpoint of step {json.loads(saved['state'])['global_step']}, and Trainer was not told to "
        "resume from it; call trainer.train(resume_from_checkpoint=callback.resume_path())"
    )


def _has_callback(trainer: Trainer) -> bool:
    return any(isinstance(each, PhalanxCallback) for each in trainer.callback_handler.callbacks)


def _make_kept_evaluation_loaders(trainer: Trainer) -> None:
    """Make the loaders with persistent workers before the State, which knows whether those had drawn their seed."""
    if trainer.args.dataloader_persistent_workers and (data := trainer.eval_dataset) is not None:
        for name in data if isinstance(data, dict) else [None]:
            trainer.get_eval_dataloader(name)


def _check_supported(trainer: Trainer) -> None:
    """Refuse at the first step what would otherwise resume wrongly much later."""
    reasons = {
        "FSDP1, whose state dict gathers the whole model; set the FSDP version to 2": (
            trainer.is_fsdp_enabled and not trainer.accelerator.is_fsdp2
        ),
        "a layer-wise optimizer, which has no state dict; choose another optim": "layerwise" in trainer.args.optim,
        "auto_find_batch_size, which begins training again; set a batch size": trainer.args.auto_find_batch_size,
        "hyperparameter_search; run each trial as a job of its own": trainer.state.is_hyper_param_search,
        "completions that last for several steps; have steps_per_generation times num_iterations divide "
        "gradient_accumulation_steps": internals.keeps_generations(trainer),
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
        **({"engine": engine} if (engine := deepspeed.engine_of(trainer)) is not None else {}),
        PROGRESS: progress,
    }
    if getattr(trainer.args, "sync_ref_model", False):  # TRL then moves its reference model towards the trained one
        own["reference"] = getattr(trainer, "ref_model", None)
    if taken := {*own, EARLIER} & others.keys():
        raise StateError(f"PhalanxCallback saves the Trainer's own {min(taken)}; give yours another name")
    return {name: each for name, each in own.items() if each is not None} | dict(others)


def _attempt_folder() -> str | None:
    """This worker's folder among the agent's logs, so that a kill leaves nothing anywhere else."""
    folder = os.path.dirname(os.environ.get("TORCHELASTIC_ERROR_FILE", ""))
    return folder if os.access(folder, os.W_OK) else None
