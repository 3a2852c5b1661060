"""The strategies and features of Lightning that a resume could not repeat exactly."""

import inspect

from lightning.pytorch import Trainer, callbacks, strategies
from lightning.pytorch.plugins.io import AsyncCheckpointIO
from lightning.pytorch.strategies.single_xla import SingleDeviceXLAStrategy
from lightning.pytorch.strategies.xla import XLAStrategy

from phalanx_train.errors import StateError
from phalanx_train.lightning import internals

_CALLBACKS = {
    callbacks.StochasticWeightAveraging: "which replaces the scheduler in mid-run; use WeightAveraging",
    callbacks.ModelPruning: "which changes the model's structure in mid-run; prune before or after fit",
    callbacks.LearningRateFinder: "which trains within fit; run the Tuner as a job of its own",
    callbacks.BatchSizeFinder: "which trains within fit; run the Tuner as a job of its own",
}


def check_supported(trainer: Trainer) -> None:
    """Refuse before the first step what would otherwise resume wrongly much later."""
    if not isinstance(trainer, Trainer):
        raise StateError("PhalanxCallback does not work with pytorch_lightning; import lightning.pytorch in its place")
    strategy, module = trainer.strategy, trainer.lightning_module
    is_known = isinstance(strategy, strategies.DDPStrategy | strategies.SingleDeviceStrategy)
    is_known &= not isinstance(strategy, strategies.DeepSpeedStrategy | XLAStrategy | SingleDeviceXLAStrategy)
    reasons = {
        f'{type(strategy).__name__}; use strategy="ddp"': not is_known,
        'ddp_spawn or ddp_fork, which start processes of their own; use strategy="ddp"': (
            internals.starts_processes(trainer)
        ),
        "post-local SGD, whose averager has no state dict; drop model_averaging_period": (
            internals.averages_models(trainer)
        ),
        "static_graph under manual optimization; drop static_graph": (
            internals.has_static_graph(trainer) and not module.automatic_optimization
        ),
        "reload_dataloaders_every_n_epochs; keep one loader, and change its data set in on_train_epoch_start": (
            trainer.reload_dataloaders_every_n_epochs > 0  # type: ignore[attr-defined]
        ),
        "training_step(dataloader_iter), which fetches batches itself; take a batch instead": (
            "dataloader_iter" in inspect.signature(module.training_step).parameters
        ),
        "AsyncCheckpointIO, since a fault could lose a file that ModelCheckpoint names; drop that plugin": isinstance(
            strategy.checkpoint_io, AsyncCheckpointIO
        ),
    }
    for kind, why in _CALLBACKS.items():
        reasons[f"{kind.__name__}, {why}"] = any(isinstance(each, kind) for each in trainer.callbacks)  # type: ignore[attr-defined]
    for reason, applies in reasons.items():
        if applies:
            raise StateError(f"PhalanxCallback does not work with {reason}")
