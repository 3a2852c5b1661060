"""Puts Phalanx's code where torch offers no hook: in front of the `c10d` operators, and around private functions.

The operators get a kernel on the BackendSelect dispatch key. A wrapper does nothing on a torch that lacks the name.
"""

import importlib
from collections.abc import Callable
from typing import Any

import torch

from phalanx_train.compat import features

Kernel = Callable[..., Any]  # is given the dispatch keys, and then the operator's arguments


def c10d_operators() -> list[str]:
    """The names of all `c10d` operators and their overloads, without the namespace."""
    names = (name.partition("::") for name in torch._C._dispatch_get_all_op_names())
    return sorted(name for space, _, name in names if space == "c10d")


def keys_below() -> Any:
    """The dispatch keys below BackendSelect, with which a kernel masks its own before it redispatches."""
    return torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)


def register_kernel(library: torch.library.Library, name: str, kernel: Kernel) -> None:
    """Put `kernel` in front of the operator `name`."""
    library.impl(name, _never_compiled(kernel), "BackendSelect", with_keyset=True)


def _never_compiled(kernel: Kernel) -> Kernel:
    """Hide a kernel from `torch.compile`, since compiled code's collectives reach it too.

    The public way to do that adds half to the cost of each call.
    """
    try:
        frames: Any = torch._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(kernel.__code__, frames._FrameExecStrategy(skip, skip))
    except AttributeError:  # as in torch 2.6, whose `skip_code` would leave the kernel's callees to be compiled
        return torch.compiler.disable(kernel)  # type: ignore[no-any-return]
    return kernel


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
