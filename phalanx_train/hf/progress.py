"""What a Trainer knows of its run, apart from its model, optimizer, scheduler and scaler."""

import copy
import json
import os
import time
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from transformers import Trainer
from transformers.trainer_callback import ExportableState

from phalanx_train.hf import deepspeed, internals
from phalanx_train.hf.adapters import Adapters
from phalanx_train.hf.loop import EpochLoop
from phalanx_train.hf.script_attributes import ScriptAttributes
from phalanx_train.worker.contents.holdings import holdings

_SET_BY_ARGUMENTS = ("max_steps", "num_train_epochs", "is_local_process_zero", "is_world_process_zero")


class TrainerProgress:
    """The object in the `State` that holds a Trainer's own state, its callbacks', its totals and its data's position.

    Args:
        saved: the checkpoint's. It is needed before the `State` is made: for the scheduler's length after a resize,
            and so that a resume over other frozen weights stops before it changes anything.
        call: which call of `train` this is, from 0.
        others: the script's objects that the `State` saves.
    """

    def __init__(self, trainer: Trainer, saved: Mapping[str, Any] | None, call: int, others: Mapping[str, Any]) -> None:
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
        self.attributes = self._find_attributes(others)
        self._saved = saved or {}
        self._replaced = self._saved.get("data", {}).get("replaced")  # until a resume's first step has been checked

    def state_dict(self) -> dict[str, Any]:
        """Trainer's state as JSON, the callbacks' attributes, the totals, the position, the time and the world size."""
        replaced = self._replaced or [each.replaced() for each in (self.attributes, self.loop.data.attributes)]
        return {
            "state": json.dumps(vars(self._trainer.state), default=_plain),
            "callbacks": self.callback_attributes(),
            "tallies": internals.loss_totals(self._trainer),
            "metrics": internals.running_metrics(self._trainer),
            # The drill does not compare this entry, and callbacks keep timings in their attributes.
            "data": self.loop.state_dict() | {"script": self.attributes.capture(), "replaced": replaced},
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

    def restore_attributes(self, goes_past_stop: bool) -> None:
        """Give the script's callbacks, Trainer and data their saved attributes. It may be called again."""
        self.loop.data.restore_generators()
        if script := self._saved.get("data", {}).get("script"):
            then, trainer = json.loads(self._saved["state"]), self._trainer
            is_alike = (then["max_steps"], self._saved["ranks"]) == (trainer.state.max_steps, trainer.args.world_size)
            self.attributes.reinstate(script, is_alike, goes_past_stop and self._saved["data"]["stopped"])

    def check_replaced(self) -> None:
        """After a step: if it is a resume's first, refuse a script that took it with other functions than before."""
        replaced, self._replaced = self._replaced or (), None
        for attributes, keys in zip((self.attributes, self.loop.data.attributes), replaced, strict=False):
            attributes.check_replaced(keys)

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

    def _callbacks(self, base: type = ExportableState) -> dict[str, Any]:
        found, counts = {}, Counter[str]()
        for callback in self._trainer.callback_handler.callbacks:
            if isinstance(callback, base):
                kind = type(callback).__name__
                found[f"{kind}.{counts[kind]}"] = callback
                counts[kind] += 1
        return found

    def _find_attributes(self, others: Mapping[str, Any]) -> ScriptAttributes:
        trainer, callbacks = self._trainer, self._callbacks(object)
        ours = ("transformers.", "phalanx_train.")
        owners = {name: each for name, each in callbacks.items() if not type(each).__module__.startswith(ours)}
        functions = {name: getattr(trainer, name, None) for name in ("compute_loss_func", "compute_metrics")}
        left = [*holdings(others).values(), trainer.model_wrapped, getattr(trainer, "ref_model", None)]
        left += [inner for each in left if isinstance(each, torch.nn.Module) for inner in each.modules()]
        left += trainer.state, trainer.control, trainer.accelerator, trainer.accelerator.scaler
        left += *callbacks.values(), *self.loop.data.attributes.found
        given = set(map(id, others.values()))
        owners |= {"Trainer": trainer, "args": trainer.args}
        owners = {name: each for name, each in owners.items() if id(each) not in given}
        return ScriptAttributes(owners, functions, [each for each in left if each is not None], trainer.args.device)


def set_trainer_state(trainer: Trainer, saved: Mapping[str, Any]) -> None:
    """Give the Trainer the `TrainerState` that a `TrainerProgress` saved."""
    state = {key: value for key, value in json.loads(saved["state"]).items() if key not in _SET_BY_ARGUMENTS}
    if not os.path.isdir(state.get("best_model_checkpoint") or ""):
        state["best_model_checkpoint"] = None
    vars(trainer.state).update({key: state[key] for key in state.keys() & vars(trainer.state).keys()})


def _plain(value: Any) -> Any:
    """A form of the value that JSON can hold. Scripts log arrays, tensors and plots, which must not end the job."""
    return value.tolist() if hasattr(value, "tolist") else repr(value)
