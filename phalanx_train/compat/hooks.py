"""Wraps private functions of torch where it offers no hook. Each does nothing on a torch that lacks the name."""

import importlib
from collections.abc import Callable
from typing import Any

import torch

from phalanx_train.compat import features


def wrap_zipfile_writer(wrap: Callable[[Callable[..., Any]], Any]) -> None:
    """Wrap the function that `torch.save` gives its path to."""
    if not features.SAVED_FILES.missing:
        torch.serialization._open_zipfile_writer = wrap(torch.serialization._open_zipfile_writer)


def is_loader_worker(target: Any) -> bool:
    """Whether a process with this target is a worker of torch's or torchdata's loader, whose signals can be set."""
    is_loop = getattr(target, "__name__", "") == "_worker_loop" and target.__module__.startswith("torch")
    return is_loop and not features.LOADER_SIGNALS.missing


def after_loader_signal_handlers(then: Callable[[], None]) -> None:
    """Have a loader's worker call `then` once it has set its own handlers."""
    module: Any = importlib.import_module("torch.utils.data._utils.signal_handling")
    set_handlers = module._set_worker_signal_handlers

    def set_handlers_and_call() -> None:
        set_handlers()
        then()

    module._set_worker_signal_handlers = set_handlers_and_call
