"""Writes the weights of a Lightning job as a `.ckpt` file, for `LightningModule.load_from_checkpoint`."""

import logging
from pathlib import Path

import torch

from phalanx_train.checkpoint.export.weights import Weights
from phalanx_train.errors import UsageError
from phalanx_train.shards.gather import Shard

log = logging.getLogger(__name__)


def write(path: Path, weights: Weights, shard: Shard) -> None:
    """Write the weights, with what `lightning/progress.py` has saved in the shard for this."""
    progress = shard.outline().get("trainer")
    if not isinstance(progress, dict) or "export" not in progress:
        raise UsageError("only a checkpoint of the Lightning callback makes a .ckpt file; end OUT in .safetensors")
    header, left_out = progress["export"]
    if left_out:
        log.warning("left out, so give these hyperparameters to load_from_checkpoint: %s", ", ".join(left_out))
    with path.open("wb") as file:
        try:
            torch.save(header | {"state_dict": weights.tensors.read(weights.tensors.wholes)}, file)
        except RuntimeError as error:  # as `torch.save` reports a full disk
            raise OSError(str(error.__context__ or error)) from None
