"""Puts Python code in front of torch's `c10d` operators, on the BackendSelect dispatch key."""

from collections.abc import Callable
from typing import Any

import torch

Kernel = Callable[..., Any]  # is given the dispatch keys, and then the operator's arguments


def c10d_operators() -> list[str]:
    """The names of all `c10d` operators and their overloads, without the namespace."""
    names = (name.partition("::") for name in torch._C._dispatch_get_all_op_names())
    return sorted(name for space, _, name in names if space == "c10d")


def keys_below() -> Any:
    """The dispatch keys below BackendSelect, with which a kernel masks its own before it redispatches."""
    return torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)


def register(library: torch.library.Library, name: str, kernel: Kernel) -> None:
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
