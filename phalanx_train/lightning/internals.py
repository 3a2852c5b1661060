"""Reaches the places in Lightning's loops for which a callback gets no event, and the state that its checkpoints lack.

This is the one module that uses the private names of Lightning and torchmetrics.
"""

import builtins
import contextlib
import dataclasses
import functools
import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import lightning
import torch
from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.trainer.connectors.logger_connector import result
from lightning.pytorch.utilities import CombinedLoader

from phalanx_train.errors import StateError
from phalanx_train.worker.loaders.kinds import replaced

Hooked = contextlib.AbstractContextManager[None]

# ModelCheckpoint's `load_state_dict` decides whether to take the first seven, and the last is a reading of the clock.
LEFT_TO_MODEL_CHECKPOINT = frozenset(
    {"dirpath", "best_k_models", "best_model_path", "best_model_score", "kth_best_model_path", "kth_value"}
    | {"last_model_path", "_last_time_checked"}
)

_CONNECTOR = ("_callback_metrics", "_logged_metrics", "_progress_bar_metrics", "_current_fx", "_first_loop_iter")
_RESULT = ("value", "cumulated_batch_size", "has_reset", "_forward_cache", "_computed", "_update_count")
_NEEDED = {
    "_checkpoint_connector": ("resume_start", "_ckpt_path"),
    "_logger_connector": _CONNECTOR,
    "fit_loop": ("on_run_start", "on_advance_start", "on_run_end", "_should_accumulate", "_combined_loader"),
    "fit_loop.epoch_loop": ("advance", "_results", "_batches_that_stepped", "_restarting"),
    "fit_loop.epoch_loop.val_loop._data_source": ("instance",),
    "fit_loop.epoch_loop.val_loop": ("setup_data", "_combined_loader", "_has_run", "_seen_batches_per_dataloader"),
}


def check_names(trainer: Trainer) -> None:
    """Refuse a release of Lightning that lacks a name which this module uses."""
    for path, names in _NEEDED.items():
        owner: object = trainer
        for part in path.split("."):
            owner = getattr(owner, part, None)
        if missing := [name for name in names if not hasattr(owner, name)]:
            raise StateError(
                f"PhalanxCallback does not work with lightning {lightning.__version__}, "
                f"whose Trainer has no {path}.{missing[0]}; it is tested with 2.6.6"
            )


# Places in the loops


def _around(owner: object, name: str, wrapper: Callable[[Callable[[], Any]], Any]) -> Hooked:
    """A context in which `wrapper` is called in place of a method, and is given the call that it stands in for."""
    method = getattr(owner, name)
    return replaced(owner, name, lambda *args, **kwargs: wrapper(functools.partial(method, *args, **kwargs)))


@contextlib.contextmanager
def in_the_loop(
    trainer: Trainer,
    *,
    after_start: Callable[[], None],
    around_epoch_start: Callable[[Callable[[], None]], None],
    around_batch: Callable[[Callable[[], None]], None],
    before_end: Callable[[], None],
) -> Iterator[None]:
    """Hook the places at which no step, validation or save is half done.

    `on_train_batch_end` comes before the batch's validation, and `on_train_batch_start` after the next is fetched.

    Args:
        after_start: called after all `on_train_start` hooks.
        around_epoch_start: given the call that runs the `on_train_epoch_start` hooks.
        around_batch: given the call that fetches a batch and trains on it.
        before_end: called before the `on_train_end` hooks, which may replace the weights.
    """

    def start(call: Callable[[], None]) -> None:
        call()
        after_start()

    def end(call: Callable[[], None]) -> None:
        before_end()
        call()

    loop = trainer.fit_loop
    with (
        _around(loop, "on_run_start", start),
        _around(loop, "on_advance_start", around_epoch_start),
        _around(loop.epoch_loop, "advance", around_batch),
        _around(loop, "on_run_end", end),
    ):
        yield


def loading_nothing(trainer: Trainer) -> Hooked:
    """Have `fit` read no checkpoint file, whatever it is given."""
    return _around(trainer._checkpoint_connector, "resume_start", lambda _: set_ckpt_path(trainer, None))


def set_ckpt_path(trainer: Trainer, path: str | None) -> None:
    """Set `trainer.ckpt_path` for this call alone. The public setter would have a later `test` load it."""
    trainer._checkpoint_connector._ckpt_path = path


def is_accumulating(trainer: Trainer) -> bool:
    """Whether the last batch left gradients for a later optimizer step."""
    return trainer.lightning_module.automatic_optimization and trainer.fit_loop._should_accumulate()


def hparams_name(module: LightningModule) -> str | None:
    """The argument of `__init__` that takes all the hyperparameters, if one does."""
    return getattr(module, "_hparams_name", None)


# The loops' counters


def _loops(trainer: Trainer) -> dict[str, Any]:
    epoch = trainer.fit_loop.epoch_loop
    steps = {"automatic": epoch.automatic_optimization, "manual": epoch.manual_optimization}
    return {"fit": trainer.fit_loop, "epoch": epoch, "validation": epoch.val_loop, **steps}


def counters(trainer: Trainer) -> dict[str, Any]:
    """The loops' counts of epochs, batches and steps.

    The loops' own `load_state_dict` would mark them as restarting, upon which they skip hooks and schedulers.
    """
    loops = _loops(trainer)
    return {
        "progress": {
            (name, key): each.state_dict()
            for name, loop in loops.items()
            for key, each in vars(loop).items()
            if key.endswith("_progress")
        },
        "stepped": loops["epoch"]._batches_that_stepped,
        "has_validated": loops["validation"]._has_run,
        "validated": dict(loops["validation"]._seen_batches_per_dataloader),
        "from_file": (loops["fit"]._restarting, loops["fit"]._resuming_from_checkpoint),  # in a run's first epoch
    }


def set_counters(trainer: Trainer, saved: Mapping[str, Any]) -> None:
    """Put back what `counters` returned."""
    loops = _loops(trainer)
    for (name, key), state in saved["progress"].items():
        getattr(loops[name], key).load_state_dict(state)
    loops["epoch"]._batches_that_stepped = saved["stepped"]
    loops["validation"]._has_run = saved["has_validated"]
    loops["validation"]._seen_batches_per_dataloader = defaultdict(int, saved["validated"])
    loops["fit"]._restarting, loops["fit"]._resuming_from_checkpoint = saved["from_file"]


def move_to_batch(trainer: Trainer, index: int) -> None:
    """Have the epoch go on with the batch of this index."""
    current = trainer.fit_loop.epoch_loop.batch_progress.current
    current.load_state_dict(dict.fromkeys(current.state_dict(), index))


# What `self.log` has been given


def logged(trainer: Trainer, metrics: Mapping[str, torch.nn.Module]) -> dict[str, Any]:
    """The latest logged values, and the sums behind the training epoch's. `metrics` names the torchmetrics objects.

    Validation's sums are left out: a snapshot never falls within a validation.
    """
    names = {id(each): name for name, each in metrics.items()}
    results = {}
    for key, each in trainer.fit_loop.epoch_loop._results.items():
        meta = {field.name: getattr(each.meta, field.name) for field in dataclasses.fields(each.meta)}
        sync, reduce = meta.pop("_sync"), meta.pop("reduce_fx")
        values = {name: vars(each)[name] for name in _RESULT if name in vars(each)}
        if sync.group not in (None, torch.distributed.group.WORLD):
            raise StateError(f"PhalanxCallback cannot save self.log({meta['name']!r}, sync_dist_group=...); drop that")
        if not each.is_tensor and id(each.value) not in names:
            raise StateError(
                f"PhalanxCallback cannot find the metric that is logged as {meta['name']!r}; make it an attribute of "
                "the LightningModule before fit"
            )
        results[key] = {
            "meta": meta,
            "reduce": (reduce.__name__, reduce is getattr(torch, reduce.__name__)),
            "sync": (sync.should, sync.rank_zero_only, sync.group is not None),
            "metric": None if each.is_tensor else names[id(values.pop("value"))],
            "values": values,
        }
    return {"results": results, "latest": {name: getattr(trainer._logger_connector, name) for name in _CONNECTOR}}


def set_logged(trainer: Trainer, saved: Mapping[str, Any], metrics: Mapping[str, torch.nn.Module]) -> None:
    """Put back what `logged` returned."""
    results = trainer.fit_loop.epoch_loop._results
    results.clear()
    for key, each in saved["results"].items():
        (reduce, is_torchs), (should, rank_zero_only, has_group) = each["reduce"], each["sync"]
        meta = result._Metadata(**each["meta"], reduce_fx=getattr(torch if is_torchs else builtins, reduce))
        group = torch.distributed.group.WORLD if has_group else None
        meta.sync = result._Sync(trainer.strategy.reduce, should, rank_zero_only, _group=group)
        results[key] = result._ResultMetric(meta, is_tensor=each["metric"] is None)
        vars(results[key]).update(each["values"], **({"value": metrics[each["metric"]]} if each["metric"] else {}))
    for name in _CONNECTOR:
        setattr(trainer._logger_connector, name, saved["latest"][name])


# Loaders


def training_loader(trainer: Trainer) -> CombinedLoader | None:
    """The training loaders, as Lightning has combined them and given them distributed samplers."""
    return trainer.fit_loop._combined_loader


def validation_loader(trainer: Trainer, make: bool = False) -> CombinedLoader | None:
    """The same for validation. With `make`, they are made now if no validation has made them yet."""
    loop = trainer.fit_loop.epoch_loop.val_loop
    if make and loop._combined_loader is None:
        trainer.validating = True
        loop.setup_data()
        trainer.training = True
    return loop._combined_loader


def validation_loaders(trainer: Trainer) -> list[Any]:
    """The validation loaders that have been made, by Lightning or else by the script."""
    given = trainer.fit_loop.epoch_loop.val_loop._data_source.instance
    combined = validation_loader(trainer)
    if combined is None:
        combined = given if isinstance(given, CombinedLoader) else CombinedLoader([] if given is None else given)
    return combined.flattened


def fetcher(trainer: Trainer) -> Any:
    """The iterator from which the loop takes its batches. If the loader has no length, it is one batch ahead."""
    return trainer.fit_loop._data_fetcher


def wrapped_sampler(sampler: object) -> object:
    """The script's sampler, if Lightning has wrapped it to share its indices among the ranks; or else None."""
    return sampler.dataset._sampler if isinstance(sampler, DistributedSamplerWrapper) else None  # type: ignore[attr-defined]


# Strategies and ModelCheckpoint


def starts_processes(trainer: Trainer) -> bool:
    """Whether the strategy is `ddp_spawn` or one of its kin."""
    return getattr(trainer.strategy, "_start_method", "popen") != "popen"


def averages_models(trainer: Trainer) -> bool:
    """Whether DDP runs post-local SGD."""
    return getattr(trainer.strategy, "_model_averaging_period", None) is not None


def has_static_graph(trainer: Trainer) -> bool:
    """Whether DDP is given `static_graph`."""
    return bool(getattr(trainer.strategy, "_ddp_kwargs", {}).get("static_graph"))


@contextlib.contextmanager
def before_writing(checkpoint: ModelCheckpoint, tell: Callable[[str], None]) -> Iterator[None]:
    """Call `tell` with the path of each file or link that the callback is about to write."""

    def told(method: Callable[..., None], place: int) -> Callable[..., None]:
        def write(*args: Any, **kwargs: Any) -> None:
            tell(str(list(inspect.signature(method).bind(*args, **kwargs).arguments.values())[place]))
            method(*args, **kwargs)

        return write

    with (
        replaced(checkpoint, "_save_checkpoint", told(checkpoint._save_checkpoint, 1)),
        replaced(checkpoint, "_link_checkpoint", told(checkpoint._link_checkpoint, 2)),
    ):
        yield
