"""Checkpoints for `transformers.Trainer`. It needs the `hf` extra."""

from phalanx_train.hf.callback import PhalanxCallback

__all__ = ["PhalanxCallback"]
