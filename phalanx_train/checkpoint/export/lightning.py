"""Writes the weights of a Lightning job as a `.ckpt` file, for `LightningModule.load_from_checkpoint`."""

import logging
import re
from collections.abc import Iterable
from pathlib import Path

import torch

from phalanx_train.checkpoint.export.weights import Weights, plain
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
    tensors = weights.tensors.renamed(_names(weights, shard.outline().get(weights.name, ())))
    with path.open("wb") as file:
        try:
            torch.save(header | {"state_dict": tensors.read(tensors.wholes)}, file)
        except RuntimeError as error:  # as `torch.save` reports a full disk
            raise OSError(str(error.__context__ or error)) from None


def _names(weights: Weights, saved: Iterable[str]) -> dict[str, str]:
    """The plain names by those in Lightning's own files, which keep what a wrapper within the module adds."""
    wrappers = weights.description.get("wrappers", ())
    is_ddp = any(not plain(each) for each in wrappers)
    outer = re.compile(rf"^(_orig_mod\.)?{'(module[.])' * is_ddp}(_orig_mod\.)?")
    names = {plain(key, wrappers): outer.sub("", key) for key in map(str, saved)}
    return {names.get(key, key): key for key in weights.tensors.wholes}
