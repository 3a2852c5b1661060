"""Reaches the places in Trainer's loop for which a callback gets no event.

This is the one module that uses Trainer's private names. Whatever it replaces, it puts back.
"""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import transformers
from transformers import Trainer

from phalanx_train.errors import StateError

_METHODS = ("_load_from_checkpoint", "_load_rng_state", "_run_epoch", "_finalize_training", "get_batch_samples")
_LOSS_TOTALS = ("_tr_loss", "_total_loss_scalar", "_globalstep_last_logged", "current_flos")
_LATER_LOSS_TOTALS = ("_initial_global_step",)  # which transformers 5.17 lacks


def calling_trainer() -> Trainer:
    """The Trainer up the stack. A callback is not given it, though this one needs its scaler and its callbacks."""
    frame = inspect.currentframe()
    while frame and not isinstance(frame.f_locals.get("self"), Trainer):
        frame = frame.f_back
    if frame is None:
        raise StateError("PhalanxCallback works only in a transformers.Trainer; in a loop of your own, use State")
    trainer: Trainer = frame.f_locals["self"]
    if missing := [name for name in (*_METHODS, *_LOSS_TOTALS) if not hasattr(trainer, name)]:
        raise StateError(
            f"PhalanxCallback does not work with transformers {transformers.__version__}, "
            f"whose Trainer has no {missing[0]}; it is tested with 5.17 and 5.27"
        )
    return trainer


def loss_totals(trainer: Trainer) -> dict[str, Any]:
    """The sums behind the losses that are logged. Trainer's own resume begins them again."""
    return {name: getattr(trainer, name) for name in (*_LOSS_TOTALS, *_LATER_LOSS_TOTALS) if hasattr(trainer, name)}


def set_loss_totals(trainer: Trainer, saved: dict[str, Any]) -> None:
    """Put back what `loss_totals` returned."""
    for name in saved.keys() & loss_totals(trainer).keys():
        setattr(trainer, name, saved[name].to(trainer.args.device) if name == "_tr_loss" else saved[name])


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


def between_steps(trainer: Trainer, act: Callable[[], None]) -> contextlib.AbstractContextManager[None]:
    """Call `act` once a step's logging, evaluation and saving are done, and before the next step's data is read.

    `on_step_end` comes before those, and a job that resumed from there would leave them out.
    """
    fetch = trainer.get_batch_samples
    run_epoch: Callable[..., None] = trainer._run_epoch

    def act_and_fetch(*args: Any, **kwargs: Any) -> Any:
        act()
        return fetch(*args, **kwargs)

    def run_epoch_and_act(*args: Any, **kwargs: Any) -> None:
        run_epoch(*args, **kwargs)
        act()

    return _replaced(trainer, get_batch_samples=act_and_fetch, _run_epoch=run_epoch_and_act)


def after_the_loop(trainer: Trainer, act: Callable[[], None]) -> contextlib.AbstractContextManager[None]:
    """Call `act` when the last epoch is over, and before Trainer loads its best model."""
    finalize: Callable[..., Any] = trainer._finalize_training

    def act_and_finalize(*args: Any, **kwargs: Any) -> Any:
        act()
        return finalize(*args, **kwargs)

    return _replaced(trainer, _finalize_training=act_and_finalize)


@contextlib.contextmanager
def resumed(trainer: Trainer, reinstate_random: Callable[[], None], earlier_seconds: float) -> Iterator[None]:
    """Have the loop go on as if it had not been interrupted."""
    finalize: Callable[..., Any] = trainer._finalize_training

    def finalize_whole_run(trial: Any, num_train_samples: int, start_time: float) -> Any:
        return finalize(trial, num_train_samples, start_time - earlier_seconds)

    with (
        _replaced(trainer, _load_rng_state=lambda _: reinstate_random(), _finalize_training=finalize_whole_run),
        _replaced(trainer.args, eval_on_start=False),
    ):
        yield


def without_steps(trainer: Trainer) -> contextlib.AbstractContextManager[None]:
    """Have the loop end without taking a step."""

    def stop(*_: Any, **__: Any) -> None:
        trainer.control.should_training_stop = True

    return _replaced(trainer, _run_epoch=stop)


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
