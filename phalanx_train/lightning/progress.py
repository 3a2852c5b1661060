"""What a Trainer knows of its run, apart from its model, optimizers, schedulers and precision plugin."""

import contextlib
from collections import Counter
from collections.abc import Mapping
from typing import Any

import lightning
import torch
from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger

from phalanx_train.lightning import internals
from phalanx_train.lightning.attributes import Attributes
from phalanx_train.lightning.data import TrainingData
from phalanx_train.shards.tree import flatten, unflatten
from phalanx_train.worker.contents.holdings import SCALARS
from phalanx_train.worker.exemptions import untracked

_SMALL_BYTES = 16 << 10


class _CsvLog:
    """A CSVLogger's rows. Each start deletes its file or takes another folder, and a kill loses its unwritten rows."""

    def __init__(self, writer: Any) -> None:
        self._writer, self._path = writer, writer.metrics_file_path
        self._files, self._written = get_filesystem(self._path), b""

    def capture(self) -> tuple[bytes, list[str], list[dict[str, Any]]]:
        with contextlib.suppress(FileNotFoundError):
            if self._files.size(self._path) != len(self._written):
                self._written = self._files.cat_file(self._path)
        rows = [
            {name: each if _is_plain(each) else str(each) for name, each in row.items()} for row in self._writer.metrics
        ]
        return self._written, list(self._writer.metrics_keys), rows

    def reinstate(self, written: bytes, keys: list[str], rows: list[dict[str, Any]]) -> None:
        self._written, self._writer.metrics_keys, self._writer.metrics = written, keys, rows
        if written:
            self._files.pipe_file(self._path, written)
        elif self._files.exists(self._path):
            self._files.rm_file(self._path)


class TrainerProgress:
    """The object in the `State` that holds the loops' counters, the logged metrics, the callbacks and the position."""

    # With no `__dict__`, State does not take all that the Trainer refers to for something that this object saves.
    __slots__ = ("_callbacks", "_data", "_logs", "_trainer", "_without_folder", "attributes", "loaded")

    def __init__(
        self, trainer: Trainer, callbacks: list[Callback], data: TrainingData, without_folder: list[ModelCheckpoint]
    ) -> None:
        """The callbacks `without_folder` were given no `dirpath`, so Lightning picks another at each start."""
        self._trainer, self._data, self._without_folder = trainer, data, without_folder
        self._callbacks: dict[str, Callback] = {}
        counts = Counter[str]()
        for callback in callbacks:
            kind = type(callback).__name__
            self._callbacks[f"{kind}{counts[kind] or ''}"] = callback
            counts[kind] += 1
        self.attributes = Attributes(trainer, self._callbacks, data.loaders, data.orders)
        data.attributes = self.attributes
        writers = (each.experiment for each in trainer.loggers if isinstance(each, CSVLogger))
        self._logs = list(map(_CsvLog, writers)) if trainer.is_global_zero else []
        self.loaded: Mapping[str, Any] = {}  # until the resume is complete
        for each in filter(None, (*callbacks, getattr(trainer, "datamodule", None))):
            untracked(each)  # they are saved here, and must not be refused as left out

    def state_dict(self) -> dict[str, Any]:
        """All of it. The user's `on_save_checkpoint` hooks are not called, since they may be slow or collective."""
        trainer, datamodule = self._trainer, getattr(self._trainer, "datamodule", None)
        return {
            "ranks": trainer.world_size,
            "began_from": trainer.ckpt_path and str(trainer.ckpt_path),
            "counters": internals.counters(trainer),
            "should_stop": bool(trainer.should_stop),
            "logged": _pack(internals.logged(trainer, self.attributes.metrics)),
            "callbacks": {name: state for name, each in self._callbacks.items() if (state := each.state_dict())},
            "datamodule": datamodule.state_dict() if datamodule else None,
            "attributes": _pack(self.attributes.capture()),
            "data": _pack(self._data.capture()),
            "logs": [each.capture() for each in self._logs],
            "export": _header(trainer),
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """Restore all but the position in the data, which `TrainingData` has already been given."""
        device = self._trainer.strategy.root_device
        self.loaded = {"counters": saved["counters"], "attributes": unpack(saved["attributes"], device)}
        for name, callback in self._callbacks.items():
            if state := saved["callbacks"].get(name):
                if isinstance(callback, ModelCheckpoint) and callback in self._without_folder:
                    callback.dirpath = state["dirpath"]
                callback.load_state_dict(state)
        if saved["datamodule"] and (datamodule := getattr(self._trainer, "datamodule", None)):
            datamodule.load_state_dict(saved["datamodule"])
        for log, state in zip(self._logs, saved["logs"], strict=False):
            log.reinstate(*state)
        self._trainer.should_stop = saved["should_stop"]
        internals.set_logged(self._trainer, unpack(saved["logged"], device), self.attributes.metrics)
        self.reload()

    def reload(self) -> None:
        """Restore again what beginning an epoch and skipping its batches changes."""
        internals.set_counters(self._trainer, self.loaded["counters"])
        self.attributes.reinstate(self.loaded["attributes"])


def _header(trainer: Trainer) -> tuple[dict[str, Any], list[str]]:
    """What a `.ckpt` file has besides the weights, and the hyperparameters that are left out for not being plain."""
    module = trainer.lightning_module
    header = {
        "epoch": trainer.current_epoch,
        "global_step": trainer.global_step,
        "pytorch-lightning_version": lightning.__version__,
    }
    hparams = module.hparams if isinstance(module.hparams, Mapping) else vars(module.hparams)
    plain = {name: each for name, each in hparams.items() if _is_plain([name, each])}
    if hparams:
        header[module.CHECKPOINT_HYPER_PARAMS_KEY] = plain
        header[module.CHECKPOINT_HYPER_PARAMS_NAME] = internals.hparams_name(module)
    return header, [str(name) for name in hparams if name not in plain]


def _is_plain(value: Any) -> bool:
    if type(value) in (list, tuple, dict):
        return all(map(_is_plain, value.items() if type(value) is dict else value))
    return type(value) in SCALARS


def _pack(state: object) -> tuple[bytes, dict[str, Any]]:
    """The state, with its small tensors as bytes.

    Which of them there are changes from step to step. As tensors, each change would give the shard a new layout, and so
    new buffers.
    """
    tensors, rest = flatten({"trainer": state})
    return rest, {path: each if each.nbytes > _SMALL_BYTES else _inline(each) for path, each in tensors.items()}


def _inline(tensor: torch.Tensor) -> tuple[torch.dtype, torch.Size, bool, bytes]:
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu").copy_(tensor.detach().reshape(-1))
    return tensor.dtype, tensor.shape, tensor.is_cpu, flat.view(torch.uint8).numpy().tobytes()


def unpack(packed: tuple[bytes, dict[str, Any]], device: torch.device) -> Any:
    """The inverse of `_pack`. Small tensors that were on an accelerator go to `device`."""

    def tensor(saved: Any) -> torch.Tensor:
        if isinstance(saved, torch.Tensor):
            return saved
        dtype, shape, on_cpu, data = saved
        flat = torch.frombuffer(bytearray(data), dtype=dtype) if data else torch.empty(0, dtype=dtype)
        return flat.reshape(shape).to("cpu" if on_cpu else device, copy=True)

    tensors = {path: tensor(each) for path, each in packed[1].items()}
    return unflatten(packed[0], tensors.__getitem__, lambda path, name: None)["trainer"]
