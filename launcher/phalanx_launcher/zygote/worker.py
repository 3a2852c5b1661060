"""Turns a fork of the zygote into a worker."""

import builtins
import contextlib
import copy
import importlib
import os
import runpy
import signal
import sys
import tempfile
import threading
import time
import traceback
import types
from collections.abc import Callable, Container, Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from itertools import takewhile
from typing import NoReturn

import psutil

from phalanx_launcher.zygote import messages
from phalanx_launcher.zygote.messages import MAX_MESSAGE, MAX_TRACE, Raised, WorkerLaunch
from phalanx_launcher.zygote.preloaded import PreloadedModules
from phalanx_launcher.zygote.source import is_installed
from phalanx_launcher.zygote.worker_reports import WorkerReports

_OURS = os.path.dirname(__file__)
_BOOT = os.path.join(_OURS, "boot")


def can_interpret(command: Sequence[str]) -> bool:
    """Whether a fork of this interpreter can stand in for the command."""
    if tuple(command[:2]) != (sys.executable, "-u"):
        return False
    return command[2] == "-m" or (os.path.isfile(command[2]) and not command[2].endswith((".pyc", ".pyz", ".zip")))


def prepare(launch: WorkerLaunch) -> None:
    """Apply a worker's environment, output files, signal dispositions and CPU affinity to this process."""
    os.environ.update(launch.env)
    for stream, path in ((1, launch.stdout), (2, launch.stderr)):
        if path:
            file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666)
            os.dup2(file, stream)
            os.close(file)
    for number in launch.handled:  # --signals-to-handle may name one that the zygote inherited as ignored
        if signal.getsignal(number) is signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)
    if launch.cpus:
        os.sched_setaffinity(0, launch.cpus)


def execute(command: list[str], env: Mapping[str, str], watched: bool) -> NoReturn:
    """A cold start: replace this process with the command, with boot/ first on its PYTHONPATH."""
    env = {**env, "PYTHONPATH": os.pathsep.join(filter(None, [_BOOT, env.get("PYTHONPATH")]))}
    if watched:
        env["PHALANX_WATCH"] = "1"
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, env)
    except OSError as error:
        print(f"phalanx-run: cannot run {command[0]}: {error.strerror}", file=sys.stderr)
        os._exit(127)


def interpret(command: list[str], preloaded: PreloadedModules, reports: WorkerReports, watched: bool) -> None:
    """A warm start: do what `python -u ...` would. The interpreter then exits as it always does."""
    env, folder = dict(os.environ), os.getcwd()

    def start_cold() -> NoReturn:
        os.chdir(folder)
        execute(command, env, watched)

    _reseed()
    sys.modules["phalanx_train.compat.default_group"].install(env)
    sys.modules["phalanx_train.worker.compile_cache"].install(env)
    sys.modules["phalanx_train.worker.recovery.variables"].watch(env)
    tempfile.tempdir = None  # the script may set TMPDIR
    reports.open()
    importlib.invalidate_caches()
    finder = PreloadFinder(preloaded, reports, start_cold)
    sys.meta_path.insert(0, finder)
    try:
        _run(command)
    except BaseException as error:
        _report_failure(reports, error)
        _hide_our_frames()
        raise
    finally:
        finder.reveal()  # for the preloaded modules' own exit handlers


def _run(command: list[str]) -> None:
    main = sys.modules["__main__"]  # emptied and not replaced, since a preloaded package may hold it
    vars(main).clear()
    vars(main).update(vars(types.ModuleType("__main__")), __builtins__=builtins, __annotations__={})
    sys.orig_argv = list(command)
    if command[2] == "-m":
        _enter(os.getcwd(), ["-m", *command[4:]])
        runpy._run_module_as_main(command[3])  # type: ignore[attr-defined]
    else:
        path = os.path.join(os.getcwd(), command[2])
        _enter(os.path.dirname(os.path.realpath(path)), command[2:])
        loader = SourceFileLoader("__main__", path)
        vars(main).update(__file__=path, __cached__=None, __loader__=loader)
        exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), vars(main))


def _enter(folder: str, argv: list[str]) -> None:
    sys.argv[:] = argv
    if not sys.flags.safe_path:
        sys.path.insert(0, folder)


def _reseed() -> None:
    """Reseed torch and NumPy, or all forks would draw the same numbers. Python's own generator reseeds itself."""
    sys.modules["torch"].default_generator.seed()
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()


def _report_failure(reports: WorkerReports, error: BaseException) -> None:
    """Report the script's error at once: the errors that it causes may end other ranks before this one."""
    at = time.time()
    if not isinstance(error, SystemExit):
        message = f"{type(error).__name__}: {error}"
        trace = "".join(traceback.format_exception(type(error), error, _without_our_frames(error.__traceback__)))
        reports.write(Raised(at, 1, message[:MAX_MESSAGE], trace[-MAX_TRACE:]), urgent=True)
    elif not isinstance(error.code, int | None):
        reports.write(Raised(at, 1, str(error.code)[:MAX_MESSAGE], ""), urgent=True)
    elif code := (error.code or 0) % 256:
        reports.write(Raised(at, code, "", ""), urgent=True)


def _without_our_frames(trace: types.TracebackType | None) -> types.TracebackType | None:
    while trace and trace.tb_frame.f_code.co_filename.startswith((_OURS, "<string>")):
        trace = trace.tb_next
    return trace


def _hide_our_frames() -> None:
    hook = sys.excepthook

    def trimmed(kind: type[BaseException], error: BaseException, trace: types.TracebackType | None) -> None:
        trace = _without_our_frames(trace)
        hook(kind, error.with_traceback(trace), trace)

    sys.excepthook = trimmed


class PreloadFinder:
    """A warm worker's import hook, a finder and a loader for the front of `sys.meta_path`.

    It hides the preloaded modules until the script imports one, and traces the other imports.
    """

    def __init__(self, preloaded: PreloadedModules, reports: WorkerReports, start_cold: Callable[[], NoReturn]) -> None:
        self._preloaded = preloaded
        self._reports = reports
        self._start_cold = start_cold
        self._path = set(sys.path)
        self._changed: set[str] = set()
        self._env: dict[bytes, bytes] = {}
        self._modules = preloaded.hide()
        self._hidden = True
        # One package stays hidden until the script imports that very one, since its import draws a random number.
        self._drawing = {name for name in self._modules if name.partition(".")[0] == preloaded.drawing}

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        """Claim a hidden module. Add any other import to the trace, and leave it to the next finder."""
        if name in (self._modules if self._hidden else self._drawing):
            spec: ModuleSpec = copy.copy(getattr(self._modules[name], "__spec__", None)) or ModuleSpec(name, None)
            spec.name, spec.loader = name, self  # type: ignore[assignment]
            return spec
        # Packages also ask whether others are there, without importing them.
        if sys._getframe(2).f_code.co_name == "_find_and_load_unlocked":
            self._trace_import(name, path is None)
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        """Use Python's default module, which `exec_module` then replaces."""

    def exec_module(self, module: types.ModuleType) -> None:
        """Substitute the preloaded module. The first call checks the worker and reveals all of them."""
        if self._hidden:
            self._check()
            self._show(self._modules.keys() - self._drawing)
            self._preloaded.replay(self._modules)
        if module.__name__ in self._drawing:
            self.reveal()
            self._preloaded.replay_draw()
        modules = sys.modules[module.__name__] = self._modules[module.__name__]
        vars(module).update(vars(modules))  # for a caller that keeps the one that it made

    def reveal(self) -> None:
        """Put the preloaded modules back into `sys.modules`."""
        self._show(self._modules if self._hidden else self._drawing)
        self._drawing = set()

    def _show(self, names: Container[str]) -> None:
        self._hidden = False
        sys.modules.update({name: module for name, module in self._modules.items() if name in names})

    def _check(self) -> None:
        """Start again, cold, if the environment or path is not as the zygote expected. Later would be too late."""
        ahead = takewhile(lambda entry: not (entry in self._path and is_installed(entry)), sys.path)
        new_folders = [str(entry) for entry in ahead if entry not in self._path]
        if self._reports.is_ours and (reason := self._preloaded.mismatch(os.environ, new_folders)):
            again = threading.active_count() == 1 and not psutil.Process().children()
            self._reports.write(messages.Mismatch(reason, again), urgent=True)
            if again:
                self._start_cold()

    def _trace_import(self, name: str, is_top: bool) -> None:
        if name.partition(".")[0] in sys.stdlib_module_names:
            return
        entries: list[messages.TraceEntry] = []
        if (env := os.environ._data) != self._env:  # type: ignore[attr-defined]
            self._env = dict(env)
            changed = self._preloaded.changed_in(os.environ) - self._changed
            self._changed |= changed
            entries += [messages.ChangedVariable(variable) for variable in sorted(changed)]
        if is_top:
            with contextlib.suppress(ImportError, ValueError):
                spec = PathFinder.find_spec(name)
                if spec and spec.origin and not any(spec.origin.startswith(entry + os.sep) for entry in self._path):
                    entries.append(messages.ForeignPackage(name))
        self._reports.write(messages.ImportsSeen([*entries, messages.Import(name)]))
