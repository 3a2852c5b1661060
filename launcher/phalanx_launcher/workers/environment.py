"""A worker's environment: what torchrun gives it, and what it needs besides."""

import contextlib
import os
import socket

import psutil
from torch.distributed.elastic.utils import macros

from phalanx_launcher.config.options import Options
from phalanx_launcher.zygote.messages import WorkerLaunch
from phalanx_launcher.zygote.preloaded import FORK_SAFE
from phalanx_launcher.zygote.source import GENERATION_VARIABLE
from phalanx_train.compat.cuda import ERROR_HANDLING, FOR_ABORTS, can_abort, hides_aborts
from phalanx_train.ipc.link import EPOCH_VARIABLE, PP_VARIABLE, RECOVERABLE_VARIABLE, TP_VARIABLE
from phalanx_train.net.address import Address, is_local, is_loopback, resolve, route_to
from phalanx_train.protocol.records import Job, Peer

RESTART_COUNT = "TORCHELASTIC_RESTART_COUNT"
_GLOO_INTERFACE = "GLOO_SOCKET_IFNAME"


def environment(options: Options, job: Job, place: int, local_rank: int, workers: int) -> dict[str, str]:
    """The variables that give one of a node's `workers` its ranks and its group. `place` is among the members."""
    config, rank = options.torchrun, job.ranks(job.members[place]).start + local_rank
    in_role = [member.workers if member.role == config.role else 0 for member in job.members]
    variables = {
        "RANK": rank,
        "LOCAL_RANK": local_rank,
        "GROUP_RANK": place,
        "ROLE_RANK": sum(in_role[:place]) + local_rank,
        "ROLE_NAME": config.role,
        "WORLD_SIZE": job.world_size,
        "LOCAL_WORLD_SIZE": workers,
        "GROUP_WORLD_SIZE": len(job.members),
        "ROLE_WORLD_SIZE": sum(in_role),
        "MASTER_ADDR": job.members[0].host,
        "MASTER_PORT": job.worker_port,
        RESTART_COUNT: job.restarts.count,
        "TORCHELASTIC_MAX_RESTARTS": config.max_restarts,
        "TORCHELASTIC_RUN_ID": options.settings.job_id,
        "TORCHELASTIC_USE_AGENT_STORE": True,
        "TORCHELASTIC_SIGNALS_TO_HANDLE": config.signals_to_handle,
        EPOCH_VARIABLE: job.epoch,
    }
    if job.spec.tp * job.spec.pp > 1:
        variables |= {TP_VARIABLE: job.spec.tp, PP_VARIABLE: job.spec.pp}
    if options.is_recoverable:
        variables[RECOVERABLE_VARIABLE] = 1
        variables |= {name: os.environ.get(name, value) for name, value in FORK_SAFE.items()}  # for its standbys
    if job.generation:
        variables[GENERATION_VARIABLE] = job.generation
    if options.devices:
        variables |= {"LOCAL_RANK": 0, "CUDA_VISIBLE_DEVICES": options.devices[local_rank]}
    return {name: str(value) for name, value in variables.items()}


def launch_of(options: Options, job: Job, local_rank: int, env: dict[str, str], *streams: str) -> WorkerLaunch:
    """How to start a process for this local rank. `streams` are the files for its stdout and stderr."""
    stdout, stderr = streams
    command = macros.substitute(list(options.command), str(local_rank))
    cpus = options.cpus[local_rank] if options.cpus else []
    return WorkerLaunch(command, env, stdout, stderr, list(options.signals), cpus, bool(job.spec.hang_timeout))


def nccl_error_handling(may_save: bool) -> dict[str, str]:
    """Set TORCH_NCCL_ASYNC_ERROR_HANDLING, unless the user has: to 3 for a script that may save, and otherwise to 1.

    With torchrun's 1, the watchdog aborts a collective, and the GPU goes on with partial sums until the worker dies.
    With 3 it only kills. torch reads this before there is a State, so until the job is known to save, the script's
    source decides. On a torch that hides aborts a State refuses 1, so there every script gets 3.
    """
    if ERROR_HANDLING in os.environ:
        return {ERROR_HANDLING: os.environ[ERROR_HANDLING]}
    return {ERROR_HANDLING: "3" if may_save or hides_aborts() else "1"}


def nccl_for_aborts() -> dict[str, str]:
    """The same for a worker that may outlive its epoch. It aborts its groups itself, and the watchdog must not kill."""
    return {name: os.environ.get(name, value) for name, value in FOR_ABORTS.items()} if can_abort() else {}


def gloo_interface(job: Job, me: Peer) -> dict[str, str]:
    """Set GLOO_SOCKET_IFNAME if the host's name, which Gloo listens at, resolves to no address of use to others."""
    others = [member for member in job.members if member.host != me.host and not is_loopback(member.host)]
    if _GLOO_INTERFACE in os.environ or not others:
        return {}
    with contextlib.suppress(OSError):
        if not is_loopback(ip := resolve(socket.gethostname())) and is_local(ip):
            return {}
    with contextlib.suppress(OSError):
        ip = route_to(Address(others[0].host, others[0].port))
        for name, addresses in psutil.net_if_addrs().items():
            if any(address.address == ip for address in addresses):
                return {_GLOO_INTERFACE: name}
    return {}
