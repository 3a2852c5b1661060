"""Checkpoints for Lightning's `Trainer`. It needs the `lightning` extra."""

from phalanx_train.lightning.callback import PhalanxCallback

__all__ = ["PhalanxCallback"]
