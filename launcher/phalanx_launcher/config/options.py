"""Turns the parsed flags into the agent's `Options`, and refuses whatever cannot work before anything starts."""

import errno
import functools
import logging
import os
import re
import shutil
import signal
import sys
import uuid
from argparse import Namespace
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch.distributed.elastic.events.handlers import get_logging_handler
from torch.distributed.run import determine_local_world_size

from phalanx_launcher.config.flags import COLD_EVERY, parse_flags
from phalanx_launcher.config.pod import AgentPod
from phalanx_launcher.config.pod_identity import identify
from phalanx_launcher.util.arguments import BACKENDS, PRIVATE_STORE, shared_store
from phalanx_launcher.zygote.source import RUN_PATH, ScriptSource, makes_state
from phalanx_launcher.zygote.worker import can_interpret
from phalanx_train import __version__
from phalanx_train.checkpoint.cold.backend import Folder
from phalanx_train.checkpoint.cold.launch import Request
from phalanx_train.checkpoint.cold.store import ColdStore, open_cold_dir
from phalanx_train.compat import features
from phalanx_train.compat.torchrun import SIGNALS, Config, config_of, cpus_near
from phalanx_train.engine.settings import RendezvousConf, Settings, check_timeout, parse_conf, split_conf, unquote_conf
from phalanx_train.errors import UnfitError, UsageError
from phalanx_train.ipc.control import MAX_WORKERS_PER_NODE
from phalanx_train.net.address import Address
from phalanx_train.planner import Layout
from phalanx_train.protocol.keys import UNNAMED
from phalanx_train.protocol.records import Spec
from phalanx_train.store.endpoint import Endpoint
from phalanx_train.topology.locate import locate
from phalanx_train.topology.tree import Node

log = logging.getLogger(__name__)

MAX_NODES = 4096
WITHOUT_LOG_FILES = "cannot write to the workers' log folder (%s); their output goes to the console, and to no file"


@dataclass(frozen=True, kw_only=True)
class Options:
    """Everything that one agent has been told to do."""

    settings: Settings
    torchrun: Config  # logs, role, signals and the shutdown timeout, as torchrun reads them
    command: tuple[str, ...]
    signals: tuple[signal.Signals, ...]
    devices: tuple[str, ...]  # by local rank, if each sees only its own
    cpus: tuple[list[int], ...]  # by local rank, if they are bound
    warm_start: bool
    fence: bool
    cold_store: ColdStore | None  # the cold tier
    cold: Request  # what is asked of it
    cold_timeout: float
    health_check: str | None
    health_interval: float
    events_file: str | None
    metrics_port: str | None
    pod: AgentPod | None  # None unless the agent runs in a JobSet

    @functools.cached_property
    def expects_state(self) -> bool:
        """Whether the script's source shows a State."""
        return makes_state(self.command)

    @functools.cached_property
    def script(self) -> ScriptSource | None:
        """The script's source; None if the command is not a script or module of this Python."""
        return ScriptSource(self.command[2:]) if can_interpret(self.command) else None

    @functools.cached_property
    def is_recoverable(self) -> bool:
        """Whether the script's source shows a `recoverable` function, and a State."""
        return bool(self.script and self.expects_state and self.script.is_recoverable())


def parse_options(argv: Sequence[str]) -> Options:
    """Parse and check `phalanx-run`'s arguments. This logs their warnings, and may set OMP_NUM_THREADS."""
    flags = parse_flags(argv)
    _check(flags)
    quoted_conf, flags.rdzv_conf = flags.rdzv_conf, unquote_conf(flags.rdzv_conf)
    least, most = _node_counts(flags)
    command = _command(flags)
    signals = _handled_signals(flags)
    pod = _pod()
    endpoint, job_id = _store_and_job_id(flags, most, pod)
    config = _torchrun_config(flags)
    conf, workers = _conf(flags, config), config.nproc_per_node
    _check_layout(flags, workers, least, most)
    cold_store = _cold_store(flags)
    here, notices = _locate(flags, workers, pod)
    spec = Spec(
        version=__version__,
        min_nodes=least,
        max_nodes=most,
        replicas=flags.replicas,
        snapshot_every=flags.snapshot_every,
        max_restarts=flags.max_restarts,
        lease_ttl=flags.lease_ttl,
        tp=flags.tp,
        pp=flags.pp,
        workers=workers if flags.tp * flags.pp > 1 else 1,
        cold_every=COLD_EVERY if cold_store and flags.cold_every is None else flags.cold_every,
        hang_timeout=flags.hang_timeout,
        replace_stragglers=bool(flags.replace_stragglers),
        replenished=pod is not None,
        launch=pod.identity.job_id if pod else "",
        **conf.for_spec,
    )
    settings = Settings(
        endpoint=endpoint,
        job_id=job_id,
        spec=spec,
        workers=workers,
        role=flags.role,
        path=here.path,
        nvlink=here.nvlink,
        rails=here.rails,
        # A platform that numbers its pods does not choose the spares, or the job would wait for one pod beside a spare.
        position=None if pod and flags.spares_in_nnodes else flags.node_rank,
        local_addr=flags.local_addr,
        replica_interface=flags.replica_interface,
        script=(flags.training_script, *flags.training_script_args),
        **conf.for_settings,
    )
    if flags.node_id is not None:
        settings = replace(settings, node=flags.node_id, shared=True)
    elif pod and pod.identity.agent:
        settings = replace(settings, node=pod.identity.agent)
    options = Options(
        settings=settings,
        torchrun=config,
        command=command,
        signals=signals,
        devices=_visible_devices(config),
        cpus=_bound_cpus(config),
        warm_start=not flags.no_warm_start,
        fence=not flags.no_fence,
        cold_store=cold_store,
        cold=_cold_request(flags, pod.identity.jobset if pod else ""),
        cold_timeout=flags.cold_timeout,
        health_check=flags.health_check,
        health_interval=flags.health_interval,
        events_file=flags.events_file,
        metrics_port=flags.metrics_port,
        pod=pod,
    )
    if quoted_conf != flags.rdzv_conf:
        log.warning("--rdzv-conf has quotes that no shell has removed; they are ignored")
    for notice in (*notices, *_without_effect(flags, conf.without_effect), *features.notices()):
        log.warning("%s", notice)
    if pod:
        pod.log_location()
    if "OMP_NUM_THREADS" not in os.environ and workers > 1:
        os.environ["OMP_NUM_THREADS"] = "1"
        log.info("OMP_NUM_THREADS is not set, so each worker gets 1, as under torchrun")
    return options


def _handled_signals(flags: Namespace) -> tuple[signal.Signals, ...]:
    """The signals that the agent handles. Without the flag, one inherited as ignored, as under nohup, stays so."""
    if flags.signals_to_handle is not None:
        return _signals(flags.signals_to_handle)
    flags.signals_to_handle = SIGNALS  # for torchrun's config
    return tuple(each for each in _signals(SIGNALS) if signal.getsignal(each) != signal.SIG_IGN)


def _locate(flags: Namespace, workers: int, pod: AgentPod | None) -> tuple[Node, Sequence[str]]:
    """This node's place in the topology, and the warnings that came of finding it."""
    files = flags.topology or list(filter(None, os.environ.get("PET_TOPOLOGY", "").split(os.pathsep)))
    here, notices = locate(files, flags.topology_path, flags.node_id)
    if pod:
        here = pod.locate(here)
    if Layout(workers, flags.tp).block > 1 and here.nvlink is None:
        if pod:
            pod.require(f"its NVLink domain for --tp {flags.tp}")
        raise (UnfitError if pod and pod.here else UsageError)(
            f"--tp {flags.tp} would span nodes of {workers} workers, and this node is in no NVLink "
            "domain of several; name one with `nvlink` in a --topology file"
        )
    return here, notices


def _pod() -> AgentPod | None:
    if not (me := identify()):
        return None
    from phalanx_launcher.config.pod_discovery import discover_pod  # it imports lightkube

    if (pod := discover_pod(me)) and pod.warning:
        log.warning("%s", pod.warning)
    return pod


def _cold_store(flags: Namespace) -> ColdStore | None:
    if flags.cold_dir is None:
        for name in ("every", "resume", "keep"):
            if getattr(flags, f"cold_{name}") is not None:
                raise UsageError(f"--cold-{name} needs --cold-dir")
        return None
    backend = open_cold_dir(flags.cold_dir)
    if isinstance(backend, Folder):
        nearest = backend.nearest()
        if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
            raise UsageError(f"--cold-dir {backend}: {nearest} is not a folder that can be written to")
    return ColdStore(backend)


def _cold_request(flags: Namespace, jobset: str) -> Request:
    requeued = bool(jobset) or os.environ.get("SLURM_RESTART_COUNT", "0") != "0"
    submission = jobset or os.environ.get("SLURM_JOB_ID", "")
    return Request(resume=flags.cold_resume, keep=flags.cold_keep, submission=submission, requeued=requeued)


def _check_layout(flags: Namespace, workers: int, least: int, most: int) -> None:
    if flags.tp * flags.pp > 1 and not Layout(workers, flags.tp, flags.pp).templates(least, most):
        grid = f"--tp {flags.tp} x --pp {flags.pp}"
        nodes = flags.nnodes + (f", less {flags.spares_in_nnodes} as spares," if flags.spares_in_nnodes else "")
        raise UsageError(f"--nnodes {nodes} with {workers} workers on each is not a whole multiple of {grid}")


def _without_effect(flags: Namespace, idle_keys: list[str]) -> Iterator[str]:
    """A warning for each flag that was given and has no effect."""
    if flags.monitor_interval is not None:
        yield "--monitor-interval has no effect: a worker's exit is noticed at once"
    if flags.exit_barrier_timeout is not None:
        yield "--exit-barrier-timeout has no effect: a node that ends early waits for the job"
    if flags.start_method is not None:
        yield "--start-method has no effect: workers are forked from a zygote, unless --no-warm-start is given"
    if flags.standalone and (flags.rdzv_endpoint or flags.rdzv_id != UNNAMED or flags.rdzv_backend != "static"):
        yield "--rdzv-backend, --rdzv-endpoint and --rdzv-id have no effect beside --standalone"
    uses_master = flags.rdzv_backend == "static" and not flags.rdzv_endpoint and not flags.standalone
    if not uses_master and (flags.master_addr is not None or flags.master_port is not None):
        yield "--master-addr and --master-port have no effect but with a static rendezvous and no --rdzv-endpoint"
    if flags.run_path and (flags.module or flags.no_python):
        yield "--module and --no-python have no effect beside --run-path"
    if idle_keys:
        yield f"--rdzv-conf {', '.join(idle_keys)}: no effect here; --lease-ttl sets how long a silent node is kept"


def _check(flags: Namespace) -> None:
    try:
        get_logging_handler(flags.event_log_handler)
    except KeyError:
        raise UsageError(f"--event-log-handler must be null or console, not {flags.event_log_handler!r}") from None
    if flags.start_method not in (None, "spawn", "fork", "forkserver"):  # argparse does not check a PET_* value
        raise UsageError(f"--start-method must be spawn, fork or forkserver, not {flags.start_method!r}")
    if flags.log_dir == os.devnull and (flags.duplicate_stdout_filters or flags.duplicate_stderr_filters):
        raise UsageError(f"--duplicate-stdout-filters and --duplicate-stderr-filters need a --log-dir but {os.devnull}")
    for name in ("max_restarts", "node_rank", "shutdown_timeout", "monitor_interval", "master_port"):
        if not 0 <= (value := getattr(flags, name) or 0) < (65536 if name == "master_port" else 2**31):
            raise UsageError(f"--{name.replace('_', '-')} cannot be {value}")
    if flags.rdzv_backend not in BACKENDS:
        raise UsageError(f"--rdzv-backend must be one of {', '.join(BACKENDS)}, not {flags.rdzv_backend!r}")
    if flags.local_addr is not None:
        Address.parse(str(Address(flags.local_addr, 0)), 0)


def _node_counts(flags: Namespace) -> tuple[int, int]:
    """The fewest and the most nodes that train."""
    text, spares = flags.nnodes, flags.spares_in_nnodes
    match = re.fullmatch(r"\s*([0-9]{1,9})(?::([0-9]{1,9}))?\s*", text)
    if not match or not 0 < (least := int(match[1])) <= (most := int(match[2] or least)) <= MAX_NODES:
        raise UsageError(f"--nnodes must be N or MIN:MAX, with 1 <= MIN <= MAX <= {MAX_NODES}, not {text!r}")
    if spares >= most:
        raise UsageError(f"--spares-in-nnodes (or PET_SPARES_IN_NNODES) is {spares}, so none of {most} nodes can train")
    return min(least, most - spares), most - spares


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
    return (python, "-u", *(["-m", RUN_PATH] if flags.run_path else []), script, *arguments)


def _signals(names: str) -> tuple[signal.Signals, ...]:
    catchable = {
        name: number for name, number in signal.Signals.__members__.items() if name not in ("SIGKILL", "SIGSTOP")
    }
    try:
        return tuple(catchable[name.strip()] for name in names.split(",") if name.strip())
    except KeyError as error:
        raise UsageError(f"--signals-to-handle: {error} is not a signal that can be caught") from None


def _store_and_job_id(flags: Namespace, most_nodes: int, pod: AgentPod | None) -> tuple[Endpoint, str]:
    """The store and the job's id, by torchrun's rules."""
    conf = split_conf(flags.rdzv_conf)
    if flags.standalone and _node_counts(flags)[0] > 1:
        raise UsageError(f"--standalone is for one node, and no other could join it: --nnodes is {flags.nnodes}")
    if (shared := shared_store(flags, most_nodes == 1)) is None:
        return Endpoint.parse(PRIVATE_STORE, conf), (pod and pod.identity.job_id) or str(uuid.uuid4())
    endpoint = Endpoint.parse(shared, conf)
    if pod and flags.rdzv_id == UNNAMED and (job_id := pod.job_id(endpoint.embedded)):
        return endpoint, job_id
    if not endpoint.embedded and flags.rdzv_id == UNNAMED:
        raise UsageError("an etcd endpoint needs --rdzv-id, since jobs share the cluster")
    return endpoint, flags.rdzv_id


def _torchrun_config(flags: Namespace) -> Config:
    # torchrun warns of flags that it would ignore and we do not, so it is shown none of those.
    settled = {"rdzv_backend": "static", "node_rank": 0, "max_restarts": flags.max_restarts or 0}
    try:
        workers = determine_local_world_size(flags.nproc_per_node)
        if not 0 < workers <= MAX_WORKERS_PER_NODE:
            raise UsageError(f"--nproc-per-node must be from 1 to {MAX_WORKERS_PER_NODE}, not {workers}")
        given = vars(flags) | settled
        try:
            return config_of(Namespace(**given), workers)
        except OSError as error:
            if flags.log_dir and error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            log.warning(WITHOUT_LOG_FILES, error)
            unlogged = {"log_dir": os.devnull, "duplicate_stdout_filters": [], "duplicate_stderr_filters": []}
            return config_of(Namespace(**given | unlogged), workers)
    except (ValueError, TypeError, OSError) as error:
        raise UsageError(str(error)) from None


def _conf(flags: Namespace, config: Config) -> RendezvousConf:
    conf = dict(config.rdzv_configs)
    del conf["rank"]
    timeout = conf.pop("timeout")  # 900, a number, unless it was given
    check_timeout(timeout)
    if flags.rdzv_backend == "static" and (not flags.rdzv_endpoint or isinstance(timeout, str)):  # it covers both waits
        conf = {"join_timeout": timeout, "read_timeout": timeout} | conf
    elif isinstance(timeout, str):
        conf.setdefault("join_timeout", timeout)
    if flags.rdzv_backend == "static" and flags.node_rank:
        conf.setdefault("is_host", False)
    return parse_conf(conf)


def _visible_devices(config: Config) -> tuple[str, ...]:
    """Each local rank's GPU under `--virtual-local-rank`; empty without it."""
    if not config.virtual_local_rank:
        return ()
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return tuple(map(str, range(config.nproc_per_node)))
    if len(devices := visible.split(",")) < config.nproc_per_node:
        raise UnfitError(f"--virtual-local-rank: CUDA_VISIBLE_DEVICES={visible} has too few GPUs for the workers")
    return tuple(device.strip() for device in devices)


def _bound_cpus(config: Config) -> tuple[list[int], ...]:
    """Each local rank's CPUs under `--numa-binding`; empty without it."""
    if not (numa := config.numa_options):
        return ()
    try:
        if (gpus := torch.cuda.device_count()) < config.nproc_per_node:
            raise RuntimeError(f"it binds each worker near its GPU, and there are {gpus} for {config.nproc_per_node}")
        return tuple(cpus_near(index, numa) for index in range(config.nproc_per_node))
    except (RuntimeError, OSError, ValueError) as error:
        if numa.should_fall_back_if_binding_fails:
            return ()
        raise UnfitError(f"--numa-binding cannot work here: {error}") from None
