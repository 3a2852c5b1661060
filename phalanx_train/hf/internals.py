"""Reaches the places in Trainer's loop for which a callback gets no event.

This is the one module that uses the private names of Trainer, accelerate and TRL's trainers. It wraps two methods,
`_load_from_checkpoint` and `_run_epoch`, and puts both back.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import transformers
from transformers import Trainer
from transformers.trainer_utils import has_length

from phalanx_train.errors import StateError
from phalanx_train.worker.exemptions import untracked

_METHODS = ("_load_from_checkpoint", "_load_rng_state", "_run_epoch")
_LOSS_TOTALS = ("_tr_loss", "_total_loss_scalar", "_globalstep_last_logged", "current_flos")
_LATER_LOSS_TOTALS = ("_initial_global_step",)  # which transformers 5.17 lacks
_EPOCH_ARGUMENTS = {
    "epoch",
    "train_dataloader",
    "steps_in_epoch",
    "num_update_steps_per_epoch",
    "resume_from_checkpoint",
}
_TRL_COUNTS = ("_total_train_tokens", "_total_completion_tokens", "_step")
_TRL_METRICS = ("_metrics", "_stored_metrics")  # by mode and name, the values since they were last logged


class Epoch(NamedTuple):
    """An epoch that Trainer is about to run.

    Attributes:
        batches: its length, or an upper bound unless it `is_sized`.
        run: runs an epoch in its place, given a number, a loader, and the batches to take from that.
        load_generators: loads the random state from a checkpoint of Trainer's own, if it was given one.
    """

    number: int
    batches: int
    steps: int
    is_sized: bool
    run: Callable[[int, Any, int], None]
    load_generators: Callable[[], None]


def calling_trainer() -> Trainer:
    """The Trainer up the stack. A callback is not given it, though this one needs its scaler and its callbacks."""
    frame = inspect.currentframe()
    while frame and not isinstance(frame.f_locals.get("self"), Trainer):
        frame = frame.f_back
    if frame is None:
        raise StateError("PhalanxCallback works only in a transformers.Trainer; in a loop of your own, use State")
    trainer: Trainer = frame.f_locals["self"]
    return trainer


def check_names(trainer: Trainer) -> None:
    """Refuse a release of transformers that lacks a name that is used here. It is called as training begins."""
    missing = [name for name in (*_METHODS, *_LOSS_TOTALS) if not hasattr(trainer, name)]
    if not missing:
        lacking = _EPOCH_ARGUMENTS - inspect.signature(Trainer._run_epoch).parameters.keys()
        missing = [f"{name} among the arguments of _run_epoch" for name in sorted(lacking)]
    if missing:
        raise StateError(
            f"PhalanxCallback does not work with transformers {transformers.__version__}, "
            f"whose Trainer has no {missing[0]}; it is tested with 5.17 and 5.27"
        )


def loss_totals(trainer: Trainer) -> dict[str, Any]:
    """The sums behind the losses that are logged. Trainer's own resume begins them again."""
    return {name: getattr(trainer, name) for name in (*_LOSS_TOTALS, *_LATER_LOSS_TOTALS) if hasattr(trainer, name)}


def set_loss_totals(trainer: Trainer, saved: Mapping[str, Any]) -> None:
    """Put back what `loss_totals` returned."""
    for name in saved.keys() & loss_totals(trainer).keys():
        setattr(trainer, name, saved[name].to(trainer.args.device, copy=True) if name == "_tr_loss" else saved[name])


def steps_of_this_call(trainer: Trainer) -> int:
    """The steps that Trainer's speed metrics count."""
    state = trainer.state
    return int(state.global_step - getattr(trainer, "_initial_global_step", state.global_step - state.max_steps))


def running_metrics(trainer: Trainer) -> dict[str, Any]:
    """What one of TRL's trainers has counted, such as `num_tokens`, and has yet to log. Nothing for any other."""
    if not any(kind.__module__.startswith("trl.") for kind in type(trainer).__mro__):
        return {}
    values = vars(trainer)
    return {name: values[name] for name in _TRL_COUNTS if name in values} | {
        name: {mode: dict(metrics) for mode, metrics in values[name].items()} for name in _TRL_METRICS if name in values
    }


def set_running_metrics(trainer: Trainer, saved: Mapping[str, Any]) -> None:
    """Put back what `running_metrics` returned."""
    values = vars(trainer)
    for name in saved.keys() & values.keys():
        if name in _TRL_COUNTS:
            values[name] = saved[name]
            continue
        for mode, metrics in saved[name].items():
            values[name][mode].clear()
            values[name][mode].update({key: list(each) for key, each in metrics.items()})


def is_marked_prepared(trainer: Trainer) -> bool:
    """Whether accelerate has marked the bare model, as an evaluation may. A later Trainer then does not wrap it."""
    return bool(vars(trainer.model).get("_is_accelerate_prepared"))


def mark_prepared(trainer: Trainer) -> None:
    """Set the mark that `is_marked_prepared` reads."""
    vars(trainer.model)["_is_accelerate_prepared"] = True


def keeps_generations(trainer: Trainer) -> bool:
    """Whether one of TRL's online trainers, such as GRPO's, trains on the same completions in several steps."""
    uses = (getattr(trainer.args, "steps_per_generation", None) or 1) * getattr(trainer, "num_iterations", 1)
    return hasattr(trainer, "_buffered_inputs") and trainer.args.gradient_accumulation_steps % uses != 0


def remake_scheduler(trainer: Trainer) -> None:
    """Make the scheduler again for `state.max_steps`, unless it is the script's or DeepSpeed's."""
    if getattr(trainer, "_created_lr_scheduler", False):
        untracked(trainer.lr_scheduler)
        trainer.lr_scheduler = None
        trainer.create_scheduler(num_training_steps=trainer.state.max_steps)
        trainer.callback_handler.lr_scheduler = trainer.lr_scheduler


@contextlib.contextmanager
def loading_nothing_from(path: str, instead: Callable[[Trainer], None]) -> Iterator[None]:
    """Have every subclass of Trainer call `instead`, and not look for weights in `path`.

    The classes are patched, since the Trainer that will resume may not exist yet.
    """

    def guard(load: Callable[..., None]) -> Callable[..., None]:
        def guarded(trainer: Trainer, resume_from_checkpoint: object, *args: Any, **kwargs: Any) -> None:
            if str(resume_from_checkpoint) == path:
                instead(trainer)
            else:
                load(trainer, resume_from_checkpoint, *args, **kwargs)

        return guarded

    with contextlib.ExitStack() as stack:
        for kind in _with_subclasses(Trainer):
            if load := vars(kind).get("_load_from_checkpoint"):
                stack.enter_context(_replaced(kind, _load_from_checkpoint=guard(load)))
        yield


def running_epochs(trainer: Trainer, instead: Callable[[Epoch], None]) -> contextlib.AbstractContextManager[None]:
    """Have Trainer call `instead` for each epoch.

    No event lets a callback give Trainer other batches, or comes after an epoch's last evaluation and save.
    """
    run_epoch: Callable[..., None] = trainer._run_epoch
    signature = inspect.signature(Trainer._run_epoch)

    def wrapper(*args: Any, **kwargs: Any) -> None:
        given = signature.bind(trainer, *args, **kwargs).arguments
        del given["self"]

        def run(number: int, loader: Any, batches: int) -> None:
            steps = max(-(-batches // trainer.args.gradient_accumulation_steps), 1)
            counts = {"epoch": number, "steps_in_epoch": batches, "num_update_steps_per_epoch": steps}
            run_epoch(**given | counts | {"train_dataloader": loader, "resume_from_checkpoint": None})

        load = functools.partial(trainer._load_rng_state, given["resume_from_checkpoint"])
        sizes = given["steps_in_epoch"], given["num_update_steps_per_epoch"]
        instead(Epoch(given["epoch"], *sizes, has_length(given["train_dataloader"]), run, load))

    return _replaced(trainer, _run_epoch=wrapper)


def without_first_evaluation(trainer: Trainer) -> contextlib.AbstractContextManager[None]:
    """Have a resumed Trainer leave out the evaluation that the run began with."""
    return _replaced(trainer.args, eval_on_start=False)


def _with_subclasses(kind: type) -> set[type]:
    return {kind}.union(*map(_with_subclasses, kind.__subclasses__()))


@contextlib.contextmanager
def _replaced(owner: object, **attributes: object) -> Iterator[None]:
    before = {name: vars(owner)[name] for name in attributes if name in vars(owner)}
    for name, value in attributes.items():
        setattr(owner, name, value)
    try:
        yield
    finally:
        for name in attributes:
            if name in before:
                setattr(owner, name, before[name])
            else:
                delattr(owner, name)
