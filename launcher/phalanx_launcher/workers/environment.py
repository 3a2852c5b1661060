"""A worker's environment: what torchrun gives it, and what it needs besides."""

import contextlib
import os
import socket

import psutil

from phalanx_launcher.config.options import Options
from phalanx_train.compat.cuda import ERROR_HANDLING, hides_aborts
from phalanx_train.engine.rendezvous import Epoch
from phalanx_train.ipc.link import EPOCH_VARIABLE, PP_VARIABLE, TP_VARIABLE
from phalanx_train.net.address import Address, is_local, is_loopback, resolve, route_to
from phalanx_train.protocol.records import Job, Peer

RESTART_COUNT = "TORCHELASTIC_RESTART_COUNT"
_GLOO_INTERFACE = "GLOO_SOCKET_IFNAME"


def environment(options: Options, epoch: Epoch, local_rank: int) -> dict[str, str]:
    """The variables that give one worker its ranks and its group."""
    job, config, rank = epoch.job, options.torchrun, epoch.ranks[local_rank]
    in_role = [member.workers if member.role == config.role else 0 for member in job.members]
    variables = {
        "RANK": rank,
        "LOCAL_RANK": local_rank,
        "GROUP_RANK": epoch.rank,
        "ROLE_RANK": sum(in_role[: epoch.rank]) + local_rank,
        "ROLE_NAME": config.role,
        "WORLD_SIZE": job.world_size,
        "LOCAL_WORLD_SIZE": len(epoch.ranks),
        "GROUP_WORLD_SIZE": epoch.world_size,
        "ROLE_WORLD_SIZE": sum(in_role),
        "MASTER_ADDR": epoch.master.master_addr,
        "MASTER_PORT": epoch.master.master_port,
        RESTART_COUNT: job.restarts.count,
        "TORCHELASTIC_MAX_RESTARTS": config.max_restarts,
        "TORCHELASTIC_RUN_ID": options.settings.job_id,
        "TORCHELASTIC_USE_AGENT_STORE": True,
        "TORCHELASTIC_SIGNALS_TO_HANDLE": config.signals_to_handle,
        EPOCH_VARIABLE: job.epoch,
    }
    if job.spec.tp * job.spec.pp > 1:
        variables |= {TP_VARIABLE: job.spec.tp, PP_VARIABLE: job.spec.pp}
    if options.devices:
        variables |= {"LOCAL_RANK": 0, "CUDA_VISIBLE_DEVICES": options.devices[local_rank]}
    return {name: str(value) for name, value in variables.items()}


def nccl_error_handling(may_save: bool) -> dict[str, str]:
    """Set TORCH_NCCL_ASYNC_ERROR_HANDLING, unless the user has: to 3 for a script that may save, and otherwise to 1.

    With torchrun's 1, the watchdog aborts a collective, and the GPU goes on with partial sums until the worker dies.
    With 3 it only kills. torch reads this before there is a State, so until the job is known to save, the script's
    source decides. On a torch that hides aborts a State refuses 1, so there every script gets 3.
    """
    if ERROR_HANDLING in os.environ:
        return {ERROR_HANDLING: os.environ[ERROR_HANDLING]}
    return {ERROR_HANDLING: "3" if may_save or hides_aborts() else "1"}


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
