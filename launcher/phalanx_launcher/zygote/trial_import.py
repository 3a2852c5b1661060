"""Tries, in throwaway forks, which of the script's imports the zygote can do for it.

Such an import must have no side effect that a forked worker would lose, share or get too early.
"""

import contextlib
import importlib.util
import logging
import os
import pickle
import random
import re
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn, SupportsIndex

import psutil
from msgspec import Struct

from phalanx_launcher.zygote import messages
from phalanx_launcher.zygote.messages import ChangedVariable, ForeignPackage, Import, Preloaded, Refusal, TraceEntry
from phalanx_launcher.zygote.preloaded import PreloadedModules, file_of
from phalanx_launcher.zygote.source import is_installed, is_standard
from phalanx_train.compat.linux import die_with

_TIME_LIMIT = 120  # seconds for one import
_MAX_REASON = 1000  # characters, so that a message fits in a pipe that is not yet read

_FORK_SAFE_THREADS = {"jemalloc_bg_thd"}  # Arrow's
_SYSTEM = ("/proc/", "/sys/", "/dev/", "/etc/", "/usr/", "/lib/")
# A conda environment has its own time zones, certificates and libraries.
_SYSTEM_OF_PYTHON = tuple(os.path.join(sys.base_prefix, each, "") for each in ("etc", "lib", "share", "ssl"))
_OF_PACKAGES = ("/__pycache__", ".egg-info/", ".dist-info/")
# Matplotlib's list of fonts and its folders, which all processes share anyway. Lightning imports it.
_OF_MATPLOTLIB = re.compile(r"/(fontlist-v[\w.]+\.json(\.matplotlib-lock)?|matplotlib|\.cache|\.config)$")

Refuse = Callable[[str], NoReturn]


class _Unsafe(Struct, tag=True):
    """The module must not be preloaded."""

    why: str


class _ImportFails(Struct, tag=True):
    """The import raises, as it must have in the script, so it is skipped without a warning."""


def has_candidates(import_trace: list[TraceEntry]) -> bool:
    """Whether the trace names a module of an installed package that is not loaded yet."""
    modules = {entry.name for entry in import_trace if isinstance(entry, Import)} - sys.modules.keys()
    return any(map(_is_installed, {module.partition(".")[0] for module in modules}))


def start(preloaded: PreloadedModules, import_trace: list[TraceEntry]) -> int:
    """Start a trial in a fork. Returns a pipe on which a `Preloaded` will come, unless the trial is killed."""
    reader, writer = os.pipe()
    zygote = os.getpid()
    if os.fork() == 0:
        try:
            die_with(zygote)
            os.nice(10)
            os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
            with open(writer, "wb") as pipe:
                pipe.write(messages.encode(_trial_import(preloaded, import_trace)))
        except Exception:
            traceback.print_exc()
        finally:
            os._exit(0)
    os.close(writer)
    return reader


def _trial_import(preloaded: PreloadedModules, import_trace: list[TraceEntry]) -> Preloaded:
    result = Preloaded(len(import_trace), [], {})
    changed: set[str] = set()
    foreign = {entry.name for entry in import_trace if isinstance(entry, ForeignPackage)}
    for entry in import_trace:
        if isinstance(entry, ChangedVariable):
            changed.add(entry.name)
        elif isinstance(entry, Import) and entry.name not in sys.modules:
            package = entry.name.partition(".")[0]
            if package not in {*foreign, *result.refused} and _is_installed(package):
                match _in_a_fork(preloaded, entry.name, changed - preloaded.exports.keys(), foreign):
                    case None:
                        result.modules.append(entry.name)
                    case _Unsafe(why):
                        result.refused[package] = Refusal(entry.name, why)
    for package, refusal in list(result.refused.items()):
        refusal.in_part = package in sys.modules
        if refusal.module in sys.modules:  # a later package has brought it in, harmlessly
            del result.refused[package]
    return result


def _is_installed(package: str) -> bool:
    with contextlib.suppress(ImportError, ValueError):
        if package.isidentifier() and (spec := importlib.util.find_spec(package)):
            return all(map(is_installed, spec.submodule_search_locations or [spec.origin or ""]))
    return False


def _in_a_fork(
    preloaded: PreloadedModules, name: str, changed: set[str], foreign: set[str]
) -> _Unsafe | _ImportFails | None:
    """Import `name` in a fork, and return what is wrong with it.

    If nothing is, it is the fork that returns, with None, and it goes on with the trial with the module loaded.
    """
    reader, writer = os.pipe()
    parent = os.getpid()
    if child := os.fork():
        os.close(writer)
        _, status = os.waitpid(child, 0)
        os.set_blocking(reader, False)
        with open(reader, "rb", buffering=0) as pipe:
            sent = pipe.read()
        if not sent and status == 0:  # the fork has gone on, and has finished the whole trial
            os._exit(0)
        if not sent:
            return _Unsafe("crashes or hangs as it loads")
        problem: _Unsafe | _ImportFails = messages.decode(sent.splitlines()[0], _Unsafe | _ImportFails)
        return problem

    def give_up(problem: _Unsafe | _ImportFails) -> NoReturn:
        os.write(writer, messages.encode(problem))
        os._exit(1)

    def refuse(why: str) -> NoReturn:
        give_up(_Unsafe(why[:_MAX_REASON]))

    def on_read(variable: str) -> None:
        if variable in changed:
            refuse(f"reads {variable} as it loads")

    die_with(parent)
    signal.alarm(_TIME_LIMIT)
    env, modules = preloaded.env, set(sys.modules)
    preloaded.env = dict.fromkeys(changed, "") | env  # so that copying the whole environment counts as reading them
    with _watching(lambda why: refuse(f"{why} as it loads")):
        try:
            preloaded.load(name, on_read)
        except BaseException:
            give_up(_ImportFails())
    preloaded.env = env
    for variable in sorted(changed & preloaded.exports.keys()):
        refuse(f"sets {variable}, which the script has set")
    for module in sys.modules.keys() - modules:
        file = file_of(sys.modules[module])
        if module in foreign or (file and not is_installed(file) and not is_standard(file)):
            refuse(f"imports {module}, which is not an installed package")
    signal.alarm(0)
    os.close(reader)
    os.close(writer)
    return None


@contextlib.contextmanager
def _watching(refuse: Refuse) -> Iterator[None]:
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
        if path in self.made or any(part in path for part in _OF_PACKAGES) or _OF_MATPLOTLIB.search(path):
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
