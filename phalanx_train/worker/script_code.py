"""Tells the script's own frames, modules and classes from those of installed packages."""

import ctypes
import functools
import inspect
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})


def stack(frame: FrameType | None) -> Iterator[FrameType]:
    """The frames from this one out to the script's top level, without the launcher's frames beyond that."""
    while frame:
        yield frame
        is_top = frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__") == "__main__"
        frame = None if is_top else frame.f_back


def release(frames: Iterable[FrameType]) -> None:
    """Clear the copies of their variables that reading `f_locals` has left in these frames.

    Before Python 3.13, a frame keeps that copy, which would keep a step's tensors alive.
    """
    for frame in frames:
        is_copy = frame.f_code.co_flags & inspect.CO_OPTIMIZED and type(frame.f_locals) is dict
        if is_copy and not frame.f_trace and sys.getrefcount(frame.f_locals) <= 2:  # else the script has `locals()`
            frame.f_locals.clear()
            # Having been read, it would be filled again at the next trace event. This takes that request back.
            ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), 0)


@functools.cache
def is_installed(file: str) -> bool:
    """Whether the file is of the standard library or of an installed package."""
    return file.startswith((*_LIBRARIES, "<frozen")) or "-packages" in Path(file).parent.as_posix()


def is_scripts_module(name: str, file: str | None) -> bool:
    """Whether the module of this name and file is the script's, and not an installed package's."""
    return name == "__main__" or not (file is None or is_installed(file) or name.startswith("phalanx_"))


def belongs_with(function: Any, name: str) -> bool:
    """Whether the loaded module of this name is the script's own Python code, or of this function's package."""
    module, package = sys.modules.get(name), name.partition(".")[0]
    if not issubclass(type(module), ModuleType) or package == "torch" or name in ("__mp_main__", "sitecustomize"):
        return False
    file = object.__getattribute__(module, "__dict__").get("__file__")  # which does not make a lazy module load
    is_source = isinstance(file, str) and file.endswith(".py") and Path(file).is_absolute()
    is_functions = package == str(getattr(function, "__module__", "")).partition(".")[0]
    return name == "__main__" or (is_source and (is_functions or is_scripts_module(name, file)))


def is_scripts_code(code: Any) -> bool:
    """Whether a class or a function is defined in one of the script's modules."""
    name = str(code.__module__)
    return is_scripts_module(name, getattr(sys.modules.get(name), "__file__", None))
