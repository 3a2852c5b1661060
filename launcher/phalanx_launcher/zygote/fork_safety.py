"""Checks that importing a package has no side effect that a forked worker would lose, share or get too early."""

import contextlib
import importlib
import logging
import os
import pickle
import random
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn, SupportsIndex

import psutil

from phalanx_launcher.zygote.source import is_installed, is_standard

_FORK_SAFE_THREADS = {"jemalloc_bg_thd"}  # Arrow's
_SYSTEM = ("/proc/", "/sys/", "/dev/", "/etc/", "/usr/", "/lib/")
# A conda environment has its own time zones, certificates and libraries.
_SYSTEM_OF_PYTHON = tuple(os.path.join(sys.base_prefix, each, "") for each in ("etc", "lib", "share", "ssl"))
_OF_PACKAGES = ("/__pycache__", ".egg-info/", ".dist-info/")

Refuse = Callable[[str], NoReturn]


@contextlib.contextmanager
def watching(refuse: Refuse) -> Iterator[None]:
    """Call `refuse` with the reason if the block is not safe to run before a fork.

    Use it only in a throwaway process, since an audit hook cannot be removed.
    """
    before, argv, files = _process_state(), sys.argv, _Files(refuse)
    sys.argv = _Arguments(argv, refuse)
    sys.addaudithook(files.audit)
    yield
    files.watched, sys.argv = False, argv
    for reason, state in _process_state().items():
        if state != before[reason]:
            refuse(reason)
    if left := next(filter(os.path.exists, sorted(files.made)), None):
        refuse(f"makes {left}")


class _Arguments(list[str]):
    """A `sys.argv` that refuses to be read, since the zygote's is not the script's."""

    def __init__(self, arguments: list[str], refuse: Refuse) -> None:
        super().__init__(arguments)
        self._refuse = refuse

    def __getitem__(self, index: SupportsIndex | slice) -> Any:
        # The standard library asks for the program's name for every parser that is made.
        if index == 0 and is_standard(sys._getframe(1).f_code.co_filename):
            return super().__getitem__(0)
        return self._read()

    def _read(self, *_: object) -> Any:
        self._refuse("reads sys.argv")

    __iter__ = __len__ = __contains__ = __add__ = __repr__ = copy = count = index = _read


class _Files:
    """Refuses the use of files: a user's may change between starts, and a new one would be shared by all workers."""

    def __init__(self, refuse: Refuse) -> None:
        self.watched = True
        self.made: set[str] = set()
        self._refuse = refuse

    def audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if not self.watched or event not in ("open", "os.mkdir") or isinstance(arguments[0], int):
            return
        path = os.path.abspath(os.fsdecode(arguments[0]))
        if path in self.made or any(part in path for part in _OF_PACKAGES):
            return
        if not os.path.exists(path):
            self.made.add(path)
        elif event == "open" and os.path.isfile(path):
            if arguments[2] & os.O_ACCMODE != os.O_RDONLY:
                self._refuse(f"writes {path}")
            if not (is_installed(path) or is_standard(path) or path.startswith(_SYSTEM + _SYSTEM_OF_PYTHON)):
                self._refuse(f"reads {path}")


def _process_state() -> dict[str, object]:
    """The state that an import must leave unchanged, keyed by the reason to give if it has changed."""
    torch, numpy_random = sys.modules["torch"], sys.modules.get("numpy.random")
    python_draws = random.getstate()
    # This check forks. OpenBLAS ends its threads at a fork, and so is safe.
    has_started_cuda = importlib.import_module("phalanx_train.compat.forks").has_started_cuda()
    threads = [Path(task, "comm").read_text().strip() for task in Path("/proc/self/task").iterdir()]
    files = [os.path.realpath(link) for link in Path("/proc/self/fd").iterdir() if link.exists()]
    return {
        "starts CUDA": has_started_cuda,
        "starts a thread": (threading.active_count(), sum(name not in _FORK_SAFE_THREADS for name in threads)),
        "starts a process": psutil.Process().children(),
        "opens a file or a socket": sum(not file.startswith("/dev/") for file in files),
        "seeds or draws random numbers": (
            python_draws,
            torch.get_rng_state().tolist(),
            numpy_random and pickle.dumps(numpy_random.get_state()),
        ),
        "sets a signal handler": [signal.getsignal(number) for number in signal.valid_signals()],
        "sets up the root logger": (logging.root.level, list(logging.root.handlers), logging.root.manager.disable),
        "changes torch's defaults": (
            *(torch.get_default_dtype(), torch.get_default_device(), torch.get_float32_matmul_precision()),
            *(torch.is_grad_enabled(), torch.are_deterministic_algorithms_enabled(), torch.backends.cudnn.benchmark),
        ),
        "replaces a standard stream": (sys.stdin, sys.stdout, sys.stderr),
        "changes the working directory or sys.path": (os.getcwd(), sys.path[:1]),
    }
