"""`PhalanxCallback`: a `State` for Lightning's unmodified `Trainer`."""

import contextlib
import functools
import logging
import signal
import threading
from collections.abc import Callable, Mapping
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint, Timer

from phalanx_train.errors import StateError
from phalanx_train.lightning import internals
from phalanx_train.lightning.data import RESIZABLE_LOADER, TrainingData
from phalanx_train.lightning.progress import TrainerProgress, unpack
from phalanx_train.lightning.refusals import check_supported
from phalanx_train.lightning.saves import Saves
from phalanx_train.worker import resets, session
from phalanx_train.worker.contents import rng
from phalanx_train.worker.state import State

log = logging.getLogger(__name__)

_PROGRESS = "trainer"  # the name under which `TrainerProgress` is saved
_RESUME_PATH = "a checkpoint of Phalanx, which only fit() of a Trainer with the PhalanxCallback can load"


class _TrainerState(State):
    """A `State` whose loop is Lightning's."""

    _runs_own_loop = False


class PhalanxCallback(Callback):
    """Saves and restores all that a Lightning Trainer needs to resume exactly. Outside `phalanx-run` it does nothing.

        callback = PhalanxCallback()
        Trainer(callbacks=[callback]).fit(module, ckpt_path=callback.resume_path())

    Args:
        objects: whatever else is to be saved, as for `State`.
    """

    def __init__(self, /, **objects: Any) -> None:
        self._objects = objects
        self._has_fitted = False
        self._without_folder: list[ModelCheckpoint] = []
        self._hooks = resets.exit_stack()

    def resume_path(self) -> str | None:
        """What to give `fit` as `ckpt_path`. It is None when there is no checkpoint, and else names no real file."""
        return _RESUME_PATH if self._saved else None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Refuse what would not resume exactly, and hook the loop of `fit`."""
        if (current := session.current()) is None:
            return
        # Lightning sets up its checkpoint callbacks last.
        self._without_folder += [each for each in _checkpoints(trainer) if each.dirpath is None]
        if stage != "fit":
            return
        if self._has_fitted:
            raise StateError(
                "PhalanxCallback serves one call of fit(), since a restart could not tell which call to resume; "
                "run each as a job of its own"
            )
        self._has_fitted = True
        check_supported(trainer)
        internals.check_names(trainer)
        callbacks = [each for each in trainer.callbacks if each is not self]  # type: ignore[attr-defined]
        fit = _Fit(trainer, current, self._saved, self._hooks)
        start = functools.partial(fit.start, callbacks, self._without_folder, self._objects)
        self._hooks.enter_context(
            internals.in_the_loop(
                trainer, after_start=start, around_epoch_start=fit.epoch, around_batch=fit.batch, before_end=fit.end
            )
        )

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Take the hooks off."""
        if stage == "fit":
            self._hooks.close()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        """Take the hooks off, since Lightning calls no `teardown` then."""
        self._hooks.close()

    @functools.cached_property
    def _saved(self) -> Any:
        """The little of the checkpoint that is needed before there is a State; None if there is no checkpoint."""
        current = session.current()
        saved = current.preview(_PROGRESS) if current else None
        return saved and {key: saved[key] for key in ("ranks", "began_from", "data")}


class _Fit:
    """One call of `fit` under `phalanx-run`.

    Lightning starts afresh even if there is a checkpoint, up to and with its `on_train_start` hooks. So all that they
    make is there when the State is restored. In mid-epoch, the epoch's start is run again too, and its effects undone.
    """

    _state: State
    _progress: TrainerProgress

    def __init__(
        self, trainer: Trainer, current: session.Session, saved: Mapping[str, Any] | None, hooks: contextlib.ExitStack
    ) -> None:
        self._trainer, self._session, self._hooks = trainer, current, hooks
        self._saved_ranks = saved["ranks"] if saved else trainer.world_size
        position = unpack(saved["data"], trainer.strategy.root_device) if saved else None
        self._data = TrainingData(trainer, position, self._saved_ranks != trainer.world_size)
        self._saves: list[Saves] = []
        self._stepping: list[object] = []
        self._has_uncommitted_batch = self._has_begun_epoch = False
        self._sigterm = signal.getsignal(signal.SIGTERM)
        hooks.enter_context(self._data.following())
        if saved:
            hooks.enter_context(internals.loading_nothing(trainer))
        self._began_from = saved["began_from"] if saved else None

    def start(
        self, callbacks: list[Callback], without_folder: list[ModelCheckpoint], others: Mapping[str, Any]
    ) -> None:
        """Make the `State`, which restores the checkpoint if there is one."""
        trainer = self._trainer
        if self._session.resizable and not self._data.is_resizable:
            raise StateError(f"this job may be resized in mid-epoch, so it must train on {RESIZABLE_LOADER}")
        if self._sigterm is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, self._sigterm)  # Lightning's own handler issues a collective out of turn
        self._data.start()
        self._progress = TrainerProgress(trainer, callbacks, self._data, without_folder)
        self._stepping = _stepping(trainer)
        self._state = state = _TrainerState(**_objects_of(trainer, self._progress, others))
        if state.restored:
            self._resume()
        else:
            state.step = trainer.global_step  # the job may have begun from a checkpoint of Lightning's own
        for number, checkpoint in enumerate(_checkpoints(trainer)):
            self._saves.append(
                Saves(trainer, checkpoint, f"{state.run_id}-{number}", lambda: state.step, state.restored)
            )
            self._hooks.enter_context(self._saves[-1].following())

    def epoch(self, run_hooks: Callable[[], None]) -> None:
        """Commit the last step of the epoch before, and begin the next; or begin the checkpoint's epoch again."""
        if self._data.resumes_in_epoch:
            undo = self._session.rewind()
            self._data.begin_epoch()
            run_hooks()
            undo()
        else:
            self._between_epochs()
            run_hooks()
        self._has_begun_epoch = True

    def batch(self, train: Callable[[], None]) -> None:
        """Commit the step before, whose validation and saves are now done, and train on the next batch."""
        if self._data.resumes_in_epoch:
            moved = self._data.catch_up()
            self._progress.reload()
            self._reinstate_random()
            if moved is not None:
                internals.move_to_batch(self._trainer, moved)
        elif not internals.is_accumulating(self._trainer):
            self._commit()
        self._progress.loaded = {}
        train()
        self._has_uncommitted_batch = True

    def end(self) -> None:
        """Commit and save the last step."""
        for each in self._saves:
            each.finish()
        self._between_epochs(snapshot=True)
        self._session.end_loop(self._state.step)

    def _between_epochs(self, snapshot: bool = False) -> None:
        if self._has_begun_epoch:
            self._data.end_pass()
        self._data.begin_epoch()
        self._commit(snapshot)

    def _commit(self, snapshot: bool = False) -> None:
        if not self._has_uncommitted_batch:
            return
        self._has_uncommitted_batch = False
        if list(map(id, _stepping(self._trainer))) != list(map(id, self._stepping)):
            raise StateError(
                "the Trainer's optimizers or schedulers have been replaced since fit began, and a resume could not "
                "repeat that; make all of them in configure_optimizers"
            )
        self._data.warn_of_draws()
        self._progress.attributes.check_functions()
        self._state.commit(snapshot=snapshot)

    def _resume(self) -> None:
        trainer = self._trainer
        self._data.restored()
        self._reinstate_random = functools.partial(rng.reinstate, [], rng.capture([]))
        internals.set_ckpt_path(trainer, self._began_from)  # which ModelCheckpoint never deletes
        if not self._session.identity.is_same_launch and not _stays_stopped(trainer):
            trainer.should_stop = False
        if self._saved_ranks != trainer.world_size and trainer.is_global_zero:
            log.warning(
                "phalanx: the world size has gone from %d to %d. Lightning goes on from step %d, "
                "with another global batch size",
                *(self._saved_ranks, trainer.world_size, trainer.global_step),
            )


def _checkpoints(trainer: Trainer) -> list[ModelCheckpoint]:
    return [each for each in trainer.checkpoint_callbacks if isinstance(each, ModelCheckpoint)]


def _stepping(trainer: Trainer) -> list[object]:
    return [*trainer.optimizers, *(each.scheduler for each in trainer.lr_scheduler_configs)]


def _stays_stopped(trainer: Trainer) -> bool:
    """Whether a relaunch has the same reason to stop. Any other callback may have stopped it for a time limit."""
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    left = [each.time_remaining() for each in callbacks if isinstance(each, Timer)]
    return any(seconds is not None and seconds <= 0 for seconds in left) or any(
        each.stopping_reason_message for each in callbacks if isinstance(each, EarlyStopping)
    )


def _objects_of(trainer: Trainer, progress: TrainerProgress, others: Mapping[str, Any]) -> dict[str, Any]:
    """The objects for the `State`: the Trainer's own, and the user's `others`."""
    given = set(map(id, others.values()))
    own = {
        "model": trainer.strategy.model,
        "optimizers": list(trainer.optimizers),
        "schedulers": [each.scheduler for each in trainer.lr_scheduler_configs],
        "precision": trainer.precision_plugin,
        "held": {name: each for name, each in progress.attributes.objects.items() if id(each) not in given},
        _PROGRESS: progress,
    }
    if taken := own.keys() & others.keys():
        raise StateError(f"PhalanxCallback saves the Trainer's own {min(taken)}; give yours another name")
    return own | dict(others)
