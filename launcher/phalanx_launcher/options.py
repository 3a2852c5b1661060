"""From flags to what the agent is to do. Whatever cannot work is refused here, before anything starts."""

import logging
import os
import re
import shutil
import signal
import sys
import uuid
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch.distributed.launcher.api import LaunchConfig
from torch.distributed.run import config_from_args

from phalanx_launcher.flags import parse_flags
from phalanx_train import __version__
from phalanx_train.engine.settings import Settings, parse_conf
from phalanx_train.errors import UsageError
from phalanx_train.net.address import Address
from phalanx_train.protocol.records import Spec
from phalanx_train.store.endpoint import Endpoint

log = logging.getLogger(__name__)

MAX_NODES = 4096
MAX_WORKERS_PER_NODE = 1024
_STATIC_PORT = 29500
_BACKENDS = ("static", "c10d", "rrp", "etcd", "etcd-v2")
_UNSUPPORTED: dict[str, object] = {
    "numa_binding": None,
    "duplicate_stdout_filters": [],
    "duplicate_stderr_filters": [],
    "event_log_handler": "null",
}


@dataclass(frozen=True)
class Options:
    settings: Settings
    torchrun: LaunchConfig  # logs, role, signals and the shutdown timeout, as torchrun reads them
    command: tuple[str, ...]
    signals: tuple[signal.Signals, ...]
    warm_start: bool
    fence: bool


def parse_options(argv: Sequence[str]) -> Options:
    flags = parse_flags(argv)
    _check(flags)
    least, most = _node_counts(flags.nnodes)
    command = _command(flags)
    signals = _signals(flags.signals_to_handle)
    endpoint, job_id = _meeting_place(flags, most)
    config = _torchrun_config(flags)
    if not 0 < config.nproc_per_node <= MAX_WORKERS_PER_NODE:
        raise UsageError(f"--nproc-per-node must be from 1 to {MAX_WORKERS_PER_NODE}, not {config.nproc_per_node}")
    for_spec, for_settings = _conf(flags, config)
    if flags.node_id is not None:
        for_settings |= {"node": flags.node_id, "shared": True}
    spec = Spec(
        __version__, least, most, flags.replicas, flags.snapshot_every, flags.max_restarts, flags.lease_ttl, **for_spec
    )
    settings = Settings(
        endpoint,
        job_id,
        spec,
        config.nproc_per_node,
        position=flags.node_rank,
        local_addr=flags.local_addr,
        **for_settings,
    )
    return Options(settings, config, command, signals, not flags.no_warm_start, not flags.no_fence)


def _check(flags: Namespace) -> None:
    for name, default in _UNSUPPORTED.items():
        if getattr(flags, name) != default:
            raise UsageError(f"--{name.replace('_', '-')} is not supported yet")
    for name in ("max_restarts", "node_rank", "shutdown_timeout", "monitor_interval", "master_port"):
        if not 0 <= (value := getattr(flags, name) or 0) < (65536 if name == "master_port" else 2**31):
            raise UsageError(f"--{name.replace('_', '-')} cannot be {value}")
    if flags.rdzv_backend not in _BACKENDS:
        raise UsageError(f"--rdzv-backend must be one of {', '.join(_BACKENDS)}, not {flags.rdzv_backend!r}")
    if flags.local_addr is not None:
        Address.parse(str(Address(flags.local_addr, 0)), 0)


def _node_counts(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"\s*([0-9]{1,9})(?::([0-9]{1,9}))?\s*", text)
    if not match or not 0 < (least := int(match[1])) <= (most := int(match[2] or least)) <= MAX_NODES:
        raise UsageError(f"--nnodes must be N or MIN:MAX, with 1 <= MIN <= MAX <= {MAX_NODES}, not {text!r}")
    return least, most


def _command(flags: Namespace) -> tuple[str, ...]:
    script, arguments = flags.training_script, flags.training_script_args
    if flags.no_python and not flags.run_path:
        if flags.module:
            raise UsageError("--no-python and --module cannot be used together")
        if not shutil.which(script):
            raise UsageError(f"cannot run {script}: there is no such program, or it is not executable")
        return (script, *arguments)
    python = os.environ.get("PYTHON_EXEC", sys.executable)
    if not shutil.which(python):
        raise UsageError(f"cannot run {python}, which PYTHON_EXEC names: there is no such program")
    if flags.module and not flags.run_path:
        return (python, "-u", "-m", script, *arguments)
    if not os.access(script, os.R_OK):
        raise UsageError(
            f"cannot run {script}: " + ("it is not readable" if os.path.exists(script) else "no such file")
        )
    return (python, "-u", script, *arguments)


def _signals(names: str) -> tuple[signal.Signals, ...]:
    catchable = {
        name: number for name, number in signal.Signals.__members__.items() if name not in ("SIGKILL", "SIGSTOP")
    }
    try:
        return tuple(catchable[name.strip()] for name in names.split(",") if name.strip())
    except KeyError as error:
        raise UsageError(f"--signals-to-handle: {error} is not a signal that can be caught") from None


def _meeting_place(flags: Namespace, most_nodes: int) -> tuple[Endpoint, str]:
    """The store and the job's id, by torchrun's rules."""
    static, text = flags.rdzv_backend == "static", flags.rdzv_endpoint
    if flags.standalone or (static and not text and flags.master_port is None and most_nodes == 1):
        return Endpoint.parse("localhost:0"), str(uuid.uuid4())
    if static and not text:
        port = _STATIC_PORT if flags.master_port is None else flags.master_port
        text = str(Address(flags.master_addr.strip("[]"), port))
    if flags.rdzv_backend.startswith("etcd") and "://" not in text:
        text = f"etcd://{text or 'localhost'}"
    endpoint = Endpoint.parse(text or "localhost")
    if not endpoint.embedded and flags.rdzv_id == "none":
        raise UsageError("an etcd endpoint needs --rdzv-id, since jobs share the cluster")
    return endpoint, flags.rdzv_id


def _torchrun_config(flags: Namespace) -> LaunchConfig:
    # torchrun warns of flags that it would ignore and we do not, so it is shown none of those.
    settled = {"rdzv_backend": "static", "node_rank": 0, "max_restarts": flags.max_restarts or 0}
    try:
        return config_from_args(Namespace(**vars(flags) | settled))[0]
    except (ValueError, TypeError, OSError) as error:
        raise UsageError(str(error)) from None


def _conf(flags: Namespace, config: LaunchConfig) -> tuple[dict[str, Any], dict[str, Any]]:
    conf = dict(config.rdzv_configs)
    del conf["rank"]
    timeout = conf.pop("timeout")
    if flags.rdzv_backend == "static" and not flags.rdzv_endpoint:  # there, one timeout covers both waits
        conf = {"join_timeout": timeout, "read_timeout": timeout} | conf
    if flags.rdzv_backend == "static" and flags.node_rank:
        conf.setdefault("is_host", False)
    for_spec, for_settings, idle = parse_conf(conf)
    if idle:
        log.warning("--rdzv-conf %s: no effect here; --lease-ttl sets how long a silent node is kept", ", ".join(idle))
    return for_spec, for_settings
