"""Trainer's epochs: which to run, from which batch, and where a step is committed."""

import math
import sys
from collections.abc import Callable, Mapping
from typing import Any

from transformers import EarlyStoppingCallback, Trainer

from phalanx_train.hf import internals
from phalanx_train.hf.data import StandIn, TrainData


class EpochLoop:
    """Runs each of Trainer's epochs from where the data has got to.

    Trainer works its position out from its step, which is wrong after a resize, a short epoch or a stream's first
    pass. So a resumed Trainer is told that it is at step 0, and gets each epoch's number and batches from here.

    Args:
        saved: the checkpoint's `TrainerProgress`, if this call of `train` resumes.

    Attributes:
        has_ended: the last epoch is over.
    """

    def __init__(self, trainer: Trainer, saved: Mapping[str, Any] | None) -> None:
        self._trainer = trainer
        self._saved: Mapping[str, Any] = (saved or {}).get("data", {})
        self.data = TrainData(trainer, trainer.callback_handler.train_dataloader, self._saved)
        self.has_ended = False
        self._extra_steps: int | None = self._saved.get("extra_steps")  # that resizes have added; None if none was
        self._before_first_step: Callable[[], None] | None = None
        self._offset, self._length = 0, 1  # the epoch's batches that Trainer is not told of, and all of them
        self._has_stepped = False

    def state_dict(self) -> dict[str, Any]:
        """The position in the data, and whether training had stopped."""
        return self.data.state_dict() | {
            "extra_steps": self._extra_steps,
            "accumulation": self._trainer.args.gradient_accumulation_steps,
            "stopped": self._trainer.control.should_training_stop,
        }

    def fit_steps(self) -> None:
        """If a step now takes more or fewer samples, give a run of `num_train_epochs` the steps that the rest take.

        That may replace the Trainer's scheduler.
        """
        args, state, data = self._trainer.args, self._trainer.state, self.data
        accumulation = args.gradient_accumulation_steps
        if data.is_resized or self._saved.get("accumulation", accumulation) != accumulation:
            self._extra_steps = 0
            if args.max_steps < 0:
                per_epoch, record = self._trainer.set_initial_training_values(args, data.loader)[1], data.record
                reached = (data.epoch or 0) * per_epoch
                if record:
                    length = len(data.loader) if record.length is None else record.length
                    reached += per_epoch - math.ceil((length - record.done) / accumulation)
                self._extra_steps = state.global_step - reached
        if self._extra_steps and args.max_steps < 0:
            state.max_steps += self._extra_steps
            internals.remake_scheduler(self._trainer)

    def is_over(self, is_same_launch: bool) -> bool:
        """Whether training had ended at the checkpoint. A relaunch trains on if just any callback had stopped it."""
        trainer = self._trainer
        stoppers = (each for each in trainer.callback_handler.callbacks if isinstance(each, EarlyStoppingCallback))
        return (
            trainer.state.global_step >= trainer.state.max_steps
            or (self.data.epoch or 0) >= self._epochs
            or (is_same_launch and self._saved.get("stopped", False))
            or any(each.early_stopping_patience_counter >= max(each.early_stopping_patience, 1) for each in stoppers)
        )

    def run(self, epoch: internals.Epoch, commit: Callable[[bool], None], undo: Callable[[], None] | None) -> None:
        """Run the next epoch in place of Trainer's `epoch`, and any more that Trainer would leave out.

        Args:
            commit: commits the last step, if that has not been done, and takes a snapshot if it is given True.
            undo: at a resume, undoes all draws and callbacks' changes since the restore.
        """
        trainer = self._trainer
        skipped = self._locate(epoch, undo) if self.data.epoch is None else 0
        while True:
            self._run(epoch, skipped, lambda: commit(False))
            self.has_ended = trainer.control.should_training_stop or (self.data.epoch or 0) >= self._epochs
            commit(self.has_ended)
            if self.has_ended or epoch.number + 1 < trainer.state.num_train_epochs:
                return
            trainer.control = trainer.callback_handler.on_epoch_begin(trainer.args, trainer.state, trainer.control)
            skipped = 0

    def on_step_begin(self) -> None:
        """Set the generators for the first step, if the pass was begun by skipping."""
        if self._before_first_step:
            self._before_first_step()
            self._before_first_step = None

    def on_step_end(self) -> None:
        """Correct the fraction of the epoch, which Trainer counts from the batch at which it was resumed."""
        self._has_stepped = True
        if self._offset and (record := self.data.record):
            self._trainer.state.epoch = record.epoch + record.done / self._length

    def on_epoch_end(self) -> None:
        """Train on after a resumed epoch that had no batch left. Trainer takes that for an empty data set."""
        if self._offset and not self._has_stepped:
            self._trainer.control.should_training_stop = False

    @property
    def _epochs(self) -> int:
        is_unbounded = self._extra_steps is not None and self._trainer.args.max_steps > 0
        return sys.maxsize if is_unbounded else self._trainer.state.num_train_epochs

    def _locate(self, epoch: internals.Epoch, undo: Callable[[], None] | None) -> int:
        """Set the first epoch as Trainer would, and return the batches to skip in it.

        That is for a new run, a checkpoint of Trainer's own, and one of Phalanx 0.2.0, which has only the step.
        """
        args = self._trainer.args
        self.data.epoch, steps = divmod(self._trainer.state.global_step, epoch.steps)
        skipped = 0 if args.ignore_data_skip else steps * args.gradient_accumulation_steps
        if skipped:
            self._before_first_step = undo or epoch.load_generators
        elif not undo:
            epoch.load_generators()
        return skipped

    def _run(self, epoch: internals.Epoch, skipped: int, commit: Callable[[], None]) -> None:
        data = self.data
        record = data.begin(data.epoch or 0, skipped)
        self._offset, self._has_stepped = record.done, False
        self._length = epoch.batches if record.length is None else record.length
        left = self._length - record.done if epoch.is_sized else epoch.batches
        epoch.run(record.epoch, StandIn(data.loader, lambda: data.batches(commit)), left)
        control = self._trainer.control
        has_more = record.done < self._length or not epoch.is_sized
        data.end(may_go_on=has_more and control.should_training_stop and not control.should_epoch_stop)
