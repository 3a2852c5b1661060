"""Turns a fork of the zygote into a worker."""

import builtins
import importlib
import os
import runpy
import signal
import sys
import tempfile
import time
import traceback
import types
from collections.abc import Mapping, Sequence
from importlib.machinery import SourceFileLoader
from typing import NoReturn

from phalanx_launcher.zygote.messages import MAX_MESSAGE, MAX_TRACE, Raised, WorkerLaunch
from phalanx_launcher.zygote.preload_finder import PreloadFinder
from phalanx_launcher.zygote.preloaded import PreloadedModules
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
