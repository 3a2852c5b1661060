"""Turns a fork of the zygote into a worker."""

import builtins
import importlib
import os
import runpy
import signal
import sys
import types
from importlib.machinery import SourceFileLoader
from typing import NoReturn

from phalanx_launcher.zygote.messages import Launch

_OURS = os.path.dirname(__file__)


def can_interpret(command: tuple[str, ...]) -> bool:
    """Whether a fork of this interpreter can stand in for the command."""
    if command[:2] != (sys.executable, "-u"):
        return False
    return command[2] == "-m" or (os.path.isfile(command[2]) and not command[2].endswith((".pyc", ".pyz", ".zip")))


def prepare(launch: Launch) -> None:
    os.environ.update(launch.env)
    for stream, path in ((1, launch.stdout), (2, launch.stderr)):
        if path:
            file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666)
            os.dup2(file, stream)
            os.close(file)


def execute(command: list[str]) -> NoReturn:
    """A cold start."""
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        print(f"phalanx-run: cannot run {command[0]}: {error.strerror}", file=sys.stderr)
        os._exit(127)


def interpret(command: list[str]) -> None:
    """A warm start: do what `python -u ...` would. The interpreter then exits as it always does."""
    _reseed()
    importlib.invalidate_caches()
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={})
    sys.orig_argv = list(command)
    try:
        if command[2] == "-m":
            _enter(os.getcwd(), ["-m", *command[4:]])
            runpy._run_module_as_main(command[3])  # type: ignore[attr-defined]
        else:
            path = os.path.join(os.getcwd(), command[2])
            _enter(os.path.dirname(os.path.realpath(path)), command[2:])
            loader = SourceFileLoader("__main__", path)
            vars(main).update(__file__=path, __cached__=None, __loader__=loader)
            exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), vars(main))
    except BaseException:
        _hide_our_frames()
        raise


def _enter(folder: str, argv: list[str]) -> None:
    sys.argv = argv
    if not sys.flags.safe_path:
        sys.path.insert(0, folder)


def _reseed() -> None:
    """Forks would otherwise all draw the same numbers. Python's own generator reseeds itself."""
    sys.modules["torch"].default_generator.seed()
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()


def _hide_our_frames() -> None:
    hook = sys.excepthook

    def trimmed(kind: type[BaseException], error: BaseException, trace: types.TracebackType | None) -> None:
        while trace and trace.tb_frame.f_code.co_filename.startswith((_OURS, "<string>")):
            trace = trace.tb_next
        hook(kind, error.with_traceback(trace), trace)

    sys.excepthook = trimmed
