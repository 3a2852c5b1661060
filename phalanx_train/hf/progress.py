"""What a Trainer knows of its run, apart from its model, optimizer, scheduler and scaler."""

import copy
import json
import os
import time
from collections import Counter
from collections.abc import Mapping
from typing import Any

from transformers import Trainer
from transformers.trainer_callback import ExportableState

from phalanx_train.hf import deepspeed, internals
from phalanx_train.hf.adapters import Adapters
from phalanx_train.hf.loop import EpochLoop

_SET_BY_ARGUMENTS = ("max_steps", "num_train_epochs", "is_local_process_zero", "is_world_process_zero")


class TrainerProgress:
    """The object in the `State` that holds a Trainer's own state, its callbacks', its totals and its data's position.

    Args:
        saved: the checkpoint's. It is needed before the `State` is made: for the scheduler's length after a resize,
            and so that a resume over other frozen weights stops before it changes anything.
        call: which call of `train` this is, from 0.
    """

    def __init__(self, trainer: Trainer, saved: Mapping[str, Any] | None, call: int) -> None:
        model: Any = trainer.model
        omits_base = getattr(model, "peft_config", None) and not deepspeed.partitions_weights(trainer)
        self.adapters = Adapters(model, saved) if omits_base else None
        if self.adapters and saved:
            self.adapters.check(saved.get("frozen", {}), resized=saved["ranks"] != trainer.args.world_size)
        if saved:
            set_trainer_state(trainer, saved)
        self.loop = EpochLoop(trainer, saved)
        self.earlier_seconds = 0.0  # that training took up to the checkpoint
        self.saved_ranks: int = trainer.args.world_size
        self._trainer, self._call = trainer, call
        self._began = time.monotonic()

    def state_dict(self) -> dict[str, Any]:
        """Trainer's state as JSON, the callbacks' attributes, the totals, the position, the time and the world size."""
        return {
            "state": json.dumps(vars(self._trainer.state), default=_plain),
            "callbacks": self.callback_attributes(),
            "tallies": internals.loss_totals(self._trainer),
            "metrics": internals.running_metrics(self._trainer),
            "data": self.loop.state_dict(),
            "call": self._call,
            "prepared": internals.is_marked_prepared(self._trainer),
            "seconds": self.earlier_seconds + time.monotonic() - self._began,
            "ranks": self._trainer.args.world_size,
            **({"frozen": self.adapters.checksums()} if self.adapters else {}),
        }

    def final_state_dict(self) -> dict[str, Any]:
        """A copy of `state_dict()` for a call that is over, and so has no pass to continue at any world size."""
        state = self.state_dict()
        return copy.deepcopy(state | {"data": state["data"] | {"pass": None, "earlier": []}})

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Restore all but Trainer's own state and the position, which were taken up as this object was made."""
        self.earlier_seconds, self.saved_ranks = saved["seconds"], saved["ranks"]
        internals.set_loss_totals(self._trainer, saved["tallies"])
        internals.set_running_metrics(self._trainer, saved.get("metrics", {}))
        self.set_callback_attributes(saved["callbacks"])
        if saved.get("prepared"):
            internals.mark_prepared(self._trainer)

    def callback_attributes(self) -> dict[str, Any]:
        """The state of each callback that exports one."""
        return {name: each.state().get("attributes", {}) for name, each in self._callbacks().items()}

    def set_callback_attributes(self, saved: Mapping[str, Any]) -> None:
        """Put back what `callback_attributes` returned."""
        for name, callback in self._callbacks().items():
            for attribute, value in saved.get(name, {}).items():
                setattr(callback, attribute, value)

    def count_earlier_time(self, metrics: dict[str, float]) -> None:
        """Have the speeds at the end of training count the time before the checkpoint, as they count its steps."""
        if not self.earlier_seconds or "train_runtime" not in metrics:
            return
        seconds = metrics["train_runtime"] + self.earlier_seconds
        whole = {"train_runtime": round(seconds, 4)}
        if before := metrics.get("train_steps_per_second"):
            speed = internals.steps_of_this_call(self._trainer) / seconds
            whole["train_steps_per_second"] = round(speed, 3)
            whole["train_samples_per_second"] = round(speed * metrics["train_samples_per_second"] / before, 3)
        metrics.update(whole)
        self._trainer.state.log_history[-1].update(whole)

    def _callbacks(self) -> dict[str, ExportableState]:
        found, counts = {}, Counter[str]()
        for callback in self._trainer.callback_handler.callbacks:
            if isinstance(callback, ExportableState):
                kind = type(callback).__name__
                found[f"{kind}.{counts[kind]}"] = callback
                counts[kind] += 1
        return found


def set_trainer_state(trainer: Trainer, saved: Mapping[str, Any]) -> None:
    """Give the Trainer the `TrainerState` that a `TrainerProgress` saved."""
    state = {key: value for key, value in json.loads(saved["state"]).items() if key not in _SET_BY_ARGUMENTS}
    if not os.path.isdir(state.get("best_model_checkpoint") or ""):
        state["best_model_checkpoint"] = None
    vars(trainer.state).update({key: state[key] for key in state.keys() & vars(trainer.state).keys()})


def _plain(value: Any) -> Any:
    """A form of the value that JSON can hold. Scripts log arrays, tensors and plots, which must not end the job."""
    return value.tolist() if hasattr(value, "tolist") else repr(value)
