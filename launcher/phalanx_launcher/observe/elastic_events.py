"""torchelastic's status events, for `--event-log-handler`."""

import json
import socket

from torch.distributed.elastic.events import Event, EventMetadataValue, EventSource, record

from phalanx_launcher.config.options import Options
from phalanx_train.engine.rendezvous import BACKEND
from phalanx_train.protocol.records import Job


def emit(options: Options, job: Job, state: str, rank: int | None = None, exit_code: int | None = None) -> None:
    """Record the state of the worker `rank`, or without one of the agent."""
    metadata: dict[str, EventMetadataValue] = {
        "run_id": options.settings.job_id,
        "global_rank": rank,
        "role": options.torchrun.role,
        "hostname": socket.gethostname(),
        "state": state,
        "rdzv_backend": BACKEND,
        "agent_restarts": job.restarts.count,
        "metadata": json.dumps({"group_world_size": len(job.members), "epoch": job.epoch, "exit_code": exit_code}),
    }
    source = EventSource.AGENT if rank is None else EventSource.WORKER
    record(Event(f"torchelastic.worker.status.{state}", source, metadata=metadata), options.torchrun.event_log_handler)
