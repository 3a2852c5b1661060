"""A storage for `torch.distributed.checkpoint` that keeps checkpoints in the job's RAM and in its cold tier."""

from phalanx_train.dcp.storage import Reader, Writer, latest_step

__all__ = ["Reader", "Writer", "latest_step"]
