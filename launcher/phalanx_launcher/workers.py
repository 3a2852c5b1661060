"""One epoch's workers on this node: their environment, their logs, and how they are stopped."""

import asyncio
import contextlib
import logging
import os
import signal
import sys
from collections.abc import Callable
from string import Template

from torch.distributed.elastic.multiprocessing.errors import ProcessFailure
from torch.distributed.elastic.multiprocessing.tail_log import TailLog
from torch.distributed.elastic.utils import macros

from phalanx_launcher.options import Options
from phalanx_launcher.zygote.client import Zygote
from phalanx_launcher.zygote.messages import Launch
from phalanx_train.aio import Bell
from phalanx_train.engine.rendezvous import Epoch
from phalanx_train.errors import InfrastructureError, UsageError
from phalanx_train.worker.link import EPOCH_VARIABLE

_RESTART_COUNT = "TORCHELASTIC_RESTART_COUNT"
_MAX_DETAIL = 500  # characters of a worker's error that go into the job's record


def environment(options: Options, epoch: Epoch, local_rank: int) -> dict[str, str]:
    """What torchrun gives a worker, and the epoch."""
    job, config, rank = epoch.job, options.torchrun, epoch.ranks[local_rank]
    variables = {
        "RANK": rank,
        "LOCAL_RANK": local_rank,
        "GROUP_RANK": epoch.rank,
        "ROLE_RANK": rank,
        "ROLE_NAME": config.role,
        "WORLD_SIZE": job.world_size,
        "LOCAL_WORLD_SIZE": len(epoch.ranks),
        "GROUP_WORLD_SIZE": epoch.world_size,
        "ROLE_WORLD_SIZE": job.world_size,
        "MASTER_ADDR": epoch.master.master_addr,
        "MASTER_PORT": epoch.master.master_port,
        _RESTART_COUNT: job.restarts.count,
        "TORCHELASTIC_MAX_RESTARTS": config.max_restarts,
        "TORCHELASTIC_RUN_ID": options.settings.job_id,
        "TORCHELASTIC_USE_AGENT_STORE": True,
        "TORCHELASTIC_SIGNALS_TO_HANDLE": config.signals_to_handle,
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING", 1),
        EPOCH_VARIABLE: job.epoch,
    }
    if config.virtual_local_rank:
        variables |= {"LOCAL_RANK": 0, "CUDA_VISIBLE_DEVICES": _visible_device(local_rank)}
    return {name: str(value) for name, value in variables.items()}


def _visible_device(local_rank: int) -> str:
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return str(local_rank)
    if local_rank >= len(devices := visible.split(",")):
        raise UsageError(f"--virtual-local-rank: CUDA_VISIBLE_DEVICES={visible} has no GPU for local rank {local_rank}")
    return devices[local_rank].strip()


class Workers:
    def __init__(self, options: Options, epoch: Epoch, zygote: Zygote, bell: Bell) -> None:
        self._options = options
        self._epoch = epoch
        self._zygote = zygote
        self._bell = bell
        self._tails: list[TailLog] = []
        self._error_files: dict[int, str] = {}

    async def start(self, attempt: int) -> None:
        """`attempt` names the log folder. Torch empties it, and the restart count does not rise with every epoch."""
        options, local_ranks = self._options, range(len(self._epoch.ranks))
        envs = {local_rank: environment(options, self._epoch, local_rank) for local_rank in local_ranks}
        assert options.torchrun.logs_specs
        for env in envs.values():
            env[_RESTART_COUNT] = str(attempt)
        try:
            logs = options.torchrun.logs_specs.reify(envs)
        except OSError as error:
            raise InfrastructureError(f"cannot make the workers' log folder: {error}") from None
        for env in envs.values():
            env[_RESTART_COUNT] = str(self._epoch.job.restarts.count)
        self._error_files = logs.error_files
        for files, stream in ((logs.tee_stdouts, sys.stdout), (logs.tee_stderrs, sys.stderr)):
            self._tails.append(TailLog(options.torchrun.role, files, stream, self._prefixes()).start())
        launches = [
            Launch(macros.substitute(list(options.command), str(i)), envs[i], logs.stdouts[i], logs.stderrs[i])
            for i in local_ranks
        ]
        await self._zygote.spawn(self._epoch.job.epoch, launches)

    @property
    def succeeded(self) -> bool:
        return len(self._zygote.exits) == len(self._epoch.ranks) and not self.failed

    @property
    def failed(self) -> bool:
        return any(self._zygote.exits.values())

    def first_failure(self) -> str:
        local_rank, code = next((local_rank, code) for local_rank, code in self._zygote.exits.items() if code)
        how = f"was killed by {_signal_name(-code)}" if code < 0 else f"exited with code {code}"
        recorded = self._recorded_error(local_rank, code)
        return f"rank {self._epoch.ranks[local_rank]} {how}" + (f" ({recorded})" if recorded else "")

    async def stop(self, first: int | None, hurry: Callable[[], object]) -> None:
        """Send the signal `first`, if any, and allow the shutdown timeout unless in a `hurry`. Then kill."""
        if first is not None and self._zygote.running:
            self._zygote.signal(first)
            await self._bell.until(lambda: not self._zygote.running or hurry(), self._options.torchrun.shutdown_timeout)
        await self._zygote.sweep()
        for tail in self._tails:
            await asyncio.to_thread(tail.stop)

    def _prefixes(self) -> dict[int, str] | None:
        config = self._options.torchrun
        if not config.log_line_prefix_template:
            return None
        template = Template(config.log_line_prefix_template)
        ranks = enumerate(self._epoch.ranks)
        return {i: template.safe_substitute(role_name=config.role, rank=rank, local_rank=i) for i, rank in ranks}

    def _recorded_error(self, local_rank: int, code: int) -> str:
        """What `@record` wrote, if the script uses it and the file is whole."""
        logging.getLogger(ProcessFailure.__module__).disabled = True  # it logs a traceback for a torn file
        with contextlib.suppress(ValueError, LookupError, TypeError, OSError):
            failure = ProcessFailure(local_rank, 0, code, self._error_files[local_rank])
            message = failure.error_file_data["message"]
            if isinstance(message, dict):
                return str(message["message"])[:_MAX_DETAIL].encode(errors="replace").decode()
        return ""


def _signal_name(number: int) -> str:
    return next((each.name for each in signal.Signals if each == number), f"signal {number}")
