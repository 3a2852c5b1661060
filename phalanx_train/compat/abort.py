"""Aborting NCCL's process groups, for which torch has only a private call."""

from phalanx_train.compat.versions import release

_LEAST_TORCH = 2, 8
_LEAST_NCCL = 2, 26, 2


def obstacle(torch_version: str, nccl_version: tuple[int, ...]) -> str:
    """Why an abort cannot be relied on, or "" if it can. Before torch 2.8 and NCCL 2.26.2 it may hang."""
    from torch.distributed import distributed_c10d

    if release(torch_version) < _LEAST_TORCH or nccl_version[:3] < _LEAST_NCCL:
        nccl = ".".join(map(str, nccl_version))
        return f"an abort needs torch 2.8 and NCCL 2.26.2, and these are {torch_version} and {nccl}"
    if not hasattr(distributed_c10d, "_abort_process_group"):
        return "this torch lacks torch.distributed.distributed_c10d._abort_process_group"
    return ""


def abort_groups() -> None:
    """End the collectives of every group, and forget the groups. It may block, so the caller needs a deadline.

    TORCH_NCCL_ASYNC_ERROR_HANDLING must have been 0 when they were made.
    """
    from torch.distributed import distributed_c10d

    distributed_c10d._abort_process_group(distributed_c10d.GroupMember.WORLD)  # to torch 2.6, None is that group alone
