"""torchrun's flags and configuration, made the same on every release of torch."""

import functools
import os
import socket
from argparse import SUPPRESS, Action, ArgumentParser, Namespace
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch.distributed import TCPStore
from torch.distributed.argparse_util import check_env, env
from torch.distributed.elastic.multiprocessing import LogsSpecs
from torch.distributed.elastic.timer import FileTimerServer
from torch.distributed.run import config_from_args, get_args_parser

from phalanx_train.errors import UsageError

SIGNALS = "SIGTERM,SIGINT,SIGHUP,SIGQUIT"

_IN_EVERY_RELEASE = {
    *("help", "nnodes", "nproc_per_node", "rdzv_backend", "rdzv_endpoint", "rdzv_id", "rdzv_conf", "standalone"),
    *("max_restarts", "monitor_interval", "start_method", "role", "module", "no_python", "run_path", "log_dir"),
    *("redirects", "tee", "local_ranks_filter", "node_rank", "master_addr", "master_port", "local_addr", "logs_specs"),
    *("training_script", "training_script_args"),
}
# Later flags that the launcher carries out itself, and so offers on an older torch too.
_OFFERED: dict[str, dict[str, Any]] = {
    "event_log_handler": {"default": "null", "help": "Where torchelastic's events go: null or console."},
    "log_line_prefix_template": {"default": "", "help": "What begins each line of a teed stream."},
    "signals_to_handle": {"default": SIGNALS, "help": "The signals that stop the job."},
    "shutdown_timeout": {"type": int, "help": "Seconds for workers to end before they are killed (default 30)."},
    "exit_barrier_timeout": {"type": float, "help": "No effect: a node that ends early waits for the job."},
    "virtual_local_rank": {"action": check_env, "help": "Show each worker one GPU, and LOCAL_RANK=0."},
}
_NEED_TORCH = ("numa_binding", "duplicate_stdout_filters", "duplicate_stderr_filters")


class _Refused(Action):
    """The action of a flag that is refused. Its `const` is the reason."""

    def __call__(self, *_: Any, **__: Any) -> NoReturn:
        raise UsageError(f"{self.option_strings[0]} {self.const}")


@functools.cache
def own_flags() -> list[str]:
    """The flags of this release's torchrun."""
    return [flag for action in get_args_parser()._actions for flag in action.option_strings]


def parser() -> ArgumentParser:
    """torchrun's parser. A flag that this torch is too old for, or that is newer than Phalanx, is refused by name."""
    theirs = get_args_parser()
    ours = ArgumentParser(parents=[theirs], add_help=False, conflict_handler="resolve")
    actions = {action.dest: action for action in theirs._actions}

    def refuse(name: str, flags: list[str], reason: str, default: object = None) -> None:
        if os.environ.get(variable := f"PET_{name.upper()}"):
            raise UsageError(f"{variable}, which stands for {flags[0]}, {reason}")
        ours.add_argument(*flags, dest=name, action=_Refused, nargs="?", const=reason, default=default, help=SUPPRESS)

    for name in [each for each in _OFFERED if each not in actions]:
        options: dict[str, Any] = {"action": env, **_OFFERED[name]}
        ours.add_argument(*_spellings(name), **options)
    for name in [each for each in _NEED_TORCH if each not in actions]:
        refuse(name, _spellings(name), f"needs a newer torch than {torch.__version__}, whose torchrun lacks it too")
    for name in sorted(actions.keys() - {*_IN_EVERY_RELEASE, *_OFFERED, *_NEED_TORCH}):
        reason = "is a flag of torchrun that phalanx-run does not have; leave it out"
        refuse(name, list(actions[name].option_strings), reason, actions[name].default)
    return ours


def _spellings(name: str) -> list[str]:
    return [f"--{name.replace('_', '-')}", f"--{name}"]


@dataclass(frozen=True)
class Config:
    """What the launcher uses of torch's `LaunchConfig`, with the fields that older releases lack."""

    nproc_per_node: int
    role: str
    max_restarts: int
    rdzv_configs: dict[str, Any]
    logs_specs: LogsSpecs
    log_line_prefix_template: str | None
    duplicate_stdout_filters: list[str]
    duplicate_stderr_filters: list[str]
    event_log_handler: str
    signals_to_handle: str
    shutdown_timeout: int
    virtual_local_rank: bool
    numa_options: Any


def config_of(flags: Namespace, workers: int) -> Config:
    """The configuration for these flags. Raises what torchrun would: `ValueError`, `TypeError` or `OSError`."""
    # With several workers torch would set OMP_NUM_THREADS, and say so in five lines, before all is checked.
    theirs = config_from_args(Namespace(**vars(flags) | {"nproc_per_node": "1"}))[0]
    assert theirs.logs_specs
    if (timeout := flags.shutdown_timeout) is None:
        timeout = int(os.environ.get("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "30"))
    if timeout < 0:
        raise ValueError(f"the shutdown timeout cannot be {timeout}")
    return Config(
        workers,
        theirs.role,
        theirs.max_restarts,
        theirs.rdzv_configs,
        theirs.logs_specs,
        flags.log_line_prefix_template or theirs.log_line_prefix_template,
        flags.duplicate_stdout_filters or [],
        flags.duplicate_stderr_filters or [],
        flags.event_log_handler,
        flags.signals_to_handle,
        timeout,
        flags.virtual_local_rank,
        getattr(theirs, "numa_options", None),
    )


def cpus_near(gpu: int, numa_options: Any) -> list[int]:
    """The CPUs that `--numa-binding` would choose for a GPU. Raises `RuntimeError` if this torch has no way to ask."""
    from torch.numa import binding

    if (choose := getattr(binding, "_get_validated_logical_cpus_to_bind_to", None)) is None:
        raise RuntimeError(f"torch {torch.__version__} has no way to ask which CPUs it would choose")
    name = "device_index" if "device_index" in choose.__code__.co_varnames else "gpu_index"
    return sorted(choose(**{name: gpu}, numa_options=numa_options))


class TimerServer(FileTimerServer):
    """Kills a worker that overstays a timer that it has set. Torch's would then kill the agent too."""

    def _reap_worker(self, worker_pid: int, signal: int) -> bool:
        return worker_pid == os.getpid() or super()._reap_worker(worker_pid, signal)


def serve_store(host: str, port: int, listener: socket.socket) -> TCPStore:
    """Serve a `TCPStore` on the listener, which it takes over. The libuv backend of an older torch cannot do that."""
    use_libuv, fd = torch.__version__ >= "2.8", listener.detach()  # which a pre-release of 2.8 is not
    return TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=fd, use_libuv=use_libuv)
