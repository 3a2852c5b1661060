"""What a snapshot from a GPU needs of torch's private names: whether NCCL was aborted."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist

from phalanx_train.compat import groups

ERROR_HANDLING = "TORCH_NCCL_ASYNC_ERROR_HANDLING"
# A group's destructor waits for two threads. For each failed collective, the watchdog sleeps for four times the wait
# for a dump; after a dump, the heartbeat monitor sleeps for eight minutes.
FOR_ABORTS = {
    ERROR_HANDLING: "0",
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "0",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0",
}
_ABORTING = ("1", "2")  # the values with which the watchdog aborts communicators


def nccl_backends() -> list[Any]:
    """The NCCL backends of all the process groups that there are now."""
    live = groups.existing() if dist.is_initialized() else []
    found = (each._get_backend(torch.device("cuda")) for each in live if "cuda:nccl" in dist.get_backend_config(each))
    return [getattr(each, "wrapped_pg", each) for each in found]  # as under TORCH_DISTRIBUTED_DEBUG=DETAIL


def has_failed(backend: Any) -> bool:
    """Whether the backend has failed or been aborted, on the calling thread's current GPU.

    It is true from before the backend's kernels are made to quit.
    """
    if hasattr(backend, "get_error") and backend.get_error().name != "SUCCESS":  # set by the watchdog
        return True
    try:
        if hasattr(backend, "_comm_ptr"):
            backend._comm_ptr()
    except dist.DistBackendError:  # the script has aborted it
        return True
    return False


def watchdog_error() -> str:
    """What NCCL's watchdog has found in any group, in the words of the error that it would raise; "" if nothing."""
    found = {each.get_error().name for each in nccl_backends() if hasattr(each, "get_error")} - {"SUCCESS"}
    if found == {"TIMEOUT"}:
        return "DistBackendError: an NCCL collective has timed out"
    return "DistBackendError: NCCL has lost another rank or its network, as in ncclRemoteError" if found else ""


def abort_obstacle() -> str:
    """Why this torch's NCCL groups cannot be aborted safely; "" if they can."""
    return groups.abort_obstacle(torch.__version__, torch.cuda.nccl.version())


def can_abort() -> bool:
    """Whether this torch has NCCL, and can abort its groups safely."""
    return dist.is_nccl_available() and not abort_obstacle()


def hides_aborts() -> bool:
    """Whether this torch has NCCL, and no way to ask if its watchdog has aborted a group."""
    return dist.is_nccl_available() and not hasattr(dist.ProcessGroupNCCL, "get_error")


def aborts_unseen(backends: Iterable[Any], error_handling: str | None) -> bool:
    """Whether a watchdog may abort a backend without `has_failed` knowing, as in torch 2.6, which hides the error."""
    return (error_handling or "").strip() in _ABORTING and not all(hasattr(each, "get_error") for each in backends)
