"""The fence on every collective, those that DDP and FSDP issue from C++ included.

Each `c10d` operator gets a kernel on the BackendSelect dispatch key, which reads one word of shared
memory and passes the call on. This is the one module that uses the dispatcher's private names.
"""

from collections.abc import Callable
from typing import Any

import torch

from phalanx_train.errors import StaleEpochError
from phalanx_train.worker.control import ControlPage

_NOT_COLLECTIVES = {"check_for_nan"}

_library: torch.library.Library | None = None
_armed: tuple[ControlPage, int] | None = None


def stale(epoch: int) -> StaleEpochError:
    return StaleEpochError(f"epoch {epoch} is over, and the job goes on without this worker")


def collectives() -> list[str]:
    names = (name.partition("::") for name in torch._C._dispatch_get_all_op_names())
    return sorted(name for space, _, name in names if space == "c10d" and name not in _NOT_COLLECTIVES)


def install() -> None:
    """Put the kernels in place. They do nothing until `arm`, so a zygote can do this before it forks."""
    global _library
    if _library is None:
        _library = torch.library.Library("c10d", "IMPL")
        for name in collectives():
            _library.impl(name, _kernel(getattr(torch.ops.c10d, name).default), "BackendSelect", with_keyset=True)


def arm(page: ControlPage, epoch: int) -> None:
    """From now on, this process's collectives raise `StaleEpochError` once `epoch` is over."""
    global _armed
    install()
    _armed = page, epoch


def _kernel(operator: Any) -> Callable[..., Any]:
    below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)

    def check_then_run(keyset: Any, *args: Any, **kwargs: Any) -> Any:
        if _armed and _armed[0].over >= _armed[1]:
            raise stale(_armed[1])
        return operator.redispatch(keyset & below, *args, **kwargs)

    # The lazy form of `torch._dynamo.disable`: a compiled graph's collectives come through here too.
    return torch._disable_dynamo(check_then_run)
