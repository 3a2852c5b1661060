"""What a Trainer knows of its run, apart from its model, optimizer, scheduler and scaler."""

import json
import time
from collections import Counter
from collections.abc import Mapping
from typing import Any

from transformers import Trainer
from transformers.trainer_callback import ExportableState

from phalanx_train.hf import internals
from phalanx_train.hf.adapters import Adapters


class TrainerProgress:
    """The object in the `State` that holds a Trainer's own state, its callbacks' and its running totals."""

    def __init__(self, trainer: Trainer, saved: Mapping[str, Any] | None) -> None:
        """`saved` is the checkpoint's, so that a resume over other frozen weights stops before it changes anything."""
        model: Any = trainer.model
        self.adapters = Adapters(model, saved) if getattr(model, "peft_config", None) else None
        if self.adapters and saved:
            self.adapters.check(saved.get("frozen", {}), resized=saved["ranks"] != trainer.args.world_size)
        self.earlier_seconds = 0.0  # that training took up to the checkpoint
        self.saved_ranks: int = trainer.args.world_size
        self._trainer = trainer
        self._began = time.monotonic()

    def state_dict(self) -> dict[str, Any]:
        """Trainer's state as JSON, the callbacks' attributes, the totals, the time so far and the world size."""
        return {
            "state": json.dumps(vars(self._trainer.state), default=_plain),
            "callbacks": {name: each.state().get("attributes", {}) for name, each in self._callbacks().items()},
            "tallies": internals.loss_totals(self._trainer),
            "seconds": self.earlier_seconds + time.monotonic() - self._began,
            "ranks": self._trainer.args.world_size,
            **({"frozen": self.adapters.checksums()} if self.adapters else {}),
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """Restore all but Trainer's own state, which it has already read from the resume folder."""
        self.earlier_seconds, self.saved_ranks = saved["seconds"], saved["ranks"]
        internals.set_loss_totals(self._trainer, saved["tallies"])
        for name, callback in self._callbacks().items():
            for attribute, value in saved["callbacks"].get(name, {}).items():
                setattr(callback, attribute, value)

    def _callbacks(self) -> dict[str, ExportableState]:
        found, counts = {}, Counter[str]()
        for callback in self._trainer.callback_handler.callbacks:
            if isinstance(callback, ExportableState):
                kind = type(callback).__name__
                found[f"{kind}.{counts[kind]}"] = callback
                counts[kind] += 1
        return found


def _plain(value: Any) -> Any:
    """A form of the value that JSON can hold. Scripts log arrays, tensors and plots, which must not end the job."""
    return value.tolist() if hasattr(value, "tolist") else repr(value)
