"""What `PhalanxCallback` does differently for a Trainer that uses DeepSpeed. `State` saves the engine itself."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers.trainer
from transformers import Trainer
from transformers.trainer import SCHEDULER_NAME

from phalanx_train.errors import StateError
from phalanx_train.hf import internals

_LOADER = "deepspeed_load_checkpoint"  # the function with which Trainer loads an engine, as its module knows it


def engine_of(trainer: Trainer) -> Any:
    """The engine of a Trainer that has begun to train; None if it does not use DeepSpeed."""
    return trainer.model_wrapped if trainer.is_deepspeed_enabled else None


def partitions_weights(trainer: Trainer) -> bool:
    """Whether it uses ZeRO 3. The engine's state then has this rank's part of every weight, frozen or not."""
    return (engine := engine_of(trainer)) is not None and engine.zero_optimization_partition_weights()


def check_schedule(trainer: Trainer) -> None:
    """Refuse a schedule that could not be fitted to the steps that the run has left after a resize."""
    if (engine := engine_of(trainer)) is not None and engine.lr_scheduler is not None and trainer.args.max_steps < 0:
        raise StateError(
            "PhalanxCallback cannot go on at another world size or batch size, since num_train_epochs then takes "
            "another number of steps, and DeepSpeed has the learning-rate schedule. Set max_steps; or take the "
            "optimizer and the scheduler out of DeepSpeed's configuration"
        )


@contextlib.contextmanager
def loading_nothing_from(path: str, instead: Callable[[Trainer], None]) -> Iterator[None]:
    """Have a Trainer call `instead`, and not look for DeepSpeed's files in `path`."""
    names = vars(transformers.trainer)
    if (load := names.get(_LOADER)) is None:  # `check_names` refuses a Trainer that would need it
        yield
        return

    def guarded(engine: object, checkpoint: object, *args: Any, **kwargs: Any) -> None:
        if str(checkpoint) != path:
            load(engine, checkpoint, *args, **kwargs)
            return
        instead(trainer := internals.calling_trainer())
        if trainer.lr_scheduler is not None:  # Trainer insists on this file, so it gets back what it has
            torch.save(trainer.lr_scheduler.state_dict(), os.path.join(path, SCHEDULER_NAME))

    names[_LOADER] = guarded
    try:
        yield
    finally:
        names[_LOADER] = load


def check_names(trainer: Trainer) -> None:
    """Refuse a release of transformers in which a resume could not keep Trainer from loading an engine."""
    if trainer.is_deepspeed_enabled and _LOADER not in vars(transformers.trainer):
        raise StateError(
            f"PhalanxCallback does not work with DeepSpeed in transformers {transformers.__version__}, "
            f"whose Trainer does not call {_LOADER}; it is tested with 5.27"
        )
