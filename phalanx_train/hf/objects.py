"""Which of a Trainer's objects are saved, and which Trainers cannot be."""

from collections.abc import Mapping
from typing import Any

from transformers import Trainer

from phalanx_train.errors import StateError
from phalanx_train.hf.progress import TrainerProgress

PROGRESS = "trainer"


def check_supported(trainer: Trainer) -> None:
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


def objects_of(trainer: Trainer, progress: TrainerProgress, others: Mapping[str, Any]) -> dict[str, Any]:
    own = {
        "model": progress.adapters or trainer.model,
        "optimizer": trainer.optimizer,
        "scheduler": trainer.lr_scheduler,
        "scaler": trainer.accelerator.scaler,
        PROGRESS: progress,
    }
    if taken := own.keys() & others.keys():
        raise StateError(f"PhalanxCallback saves the Trainer's own {min(taken)}; give yours another name")
    return {name: each for name, each in own.items() if each is not None} | dict(others)
