"""Has Trainer's TensorBoard and W&B callbacks continue one run after a restart."""

import os
from typing import Any

from transformers import Trainer
from transformers.integrations.integration_utils import TensorBoardCallback, WandbCallback

from phalanx_train.worker import resets

_tensorboards: set[Any] = set()  # the callbacks of this epoch


@resets.register
def _close_tensorboards() -> None:
    """End the writers' threads, as Trainer does only if training comes to its end."""
    while _tensorboards:
        if (writer := _tensorboards.pop().tb_writer) is not None:
            writer.close()


def name_tensorboard_run(trainer: Trainer, run_id: str) -> None:
    """Have TensorBoard log to `runs/RUN_ID`, unless the script has chosen a folder or a writer."""
    for callback in _callbacks(trainer, TensorBoardCallback):
        _tensorboards.add(callback)
        if callback.logging_dir is None and callback.tb_writer is None:
            callback.logging_dir = _folder(trainer, run_id)


def open_tensorboard(trainer: Trainer, run_id: str, call: int, is_resumed: bool) -> None:
    """Open the writer for a call of `train`, and hide the steps after the Trainer's own, which are to be run again.

    Each call counts its steps from 0, so the second has the folder `RUN_ID-2`. In a folder of the script's choice it
    hides nothing unless it `is_resumed`, as those steps may be the first call's.
    """
    name_tensorboard_run(trainer, run_id)
    for callback in _callbacks(trainer, TensorBoardCallback):
        if (callback.logging_dir or "").startswith(folder := _folder(trainer, run_id)):
            callback.logging_dir = f"{folder}-{call + 1}" if call else folder
            if callback.tb_writer is not None:  # of an evaluation
                callback.tb_writer.close()
        elif callback.tb_writer is not None or (call and not is_resumed):
            continue
        callback.tb_writer = _summary_writer()(callback.logging_dir, purge_step=trainer.state.global_step + 1)


def open_wandb(trainer: Trainer, run_id: str) -> None:
    """Begin or continue the W&B run `run_id`, unless the script has begun or named one. Trainer then logs to it."""
    # A subclass may begin the run in a way of its own.
    if any(type(each) is WandbCallback for each in _callbacks(trainer, WandbCallback)):
        import wandb

        if wandb.run is None and not os.environ.get("WANDB_RUN_ID"):
            project = os.environ.get("WANDB_PROJECT", "huggingface")  # as Trainer has it
            wandb.init(project=project, name=trainer.args.run_name, id=run_id, resume="allow")


def _callbacks(trainer: Trainer, kind: type) -> list[Any]:
    """The Trainer's callbacks of a kind, on the one rank that logs."""
    callbacks = trainer.callback_handler.callbacks if trainer.is_world_process_zero() else []
    return [each for each in callbacks if isinstance(each, kind)]


def _folder(trainer: Trainer, run_id: str) -> str:
    return os.path.join(trainer.args.output_dir or ".", "runs", run_id)


def _summary_writer() -> Any:
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError:  # Trainer takes either
        from tensorboardX import SummaryWriter  # type: ignore[no-redef,import-not-found]
    return SummaryWriter
