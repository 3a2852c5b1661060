"""Tells `phalanx drill` what a worker does between commits: the files it writes, its forward and backward passes."""

import contextlib
import functools
import importlib
import os
import sys
from collections.abc import Callable
from typing import Any

import psutil


def on_writes(tell: Callable[[str], None]) -> None:
    """Call `tell` with the absolute path of each file that is about to be written, or that is open for that now."""
    from phalanx_train.compat import hooks

    def note(path: object) -> None:
        if isinstance(path, str | bytes | os.PathLike):
            with contextlib.suppress(FileNotFoundError):  # the working directory is gone
                tell(os.path.abspath(os.fsdecode(path)))

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR):
            note(arguments[0])
        elif event in ("os.rename", "os.link"):
            note(arguments[1])

    def noting(write: Callable[..., Any], place: int) -> Callable[..., Any]:
        @functools.wraps(write)
        def noted(*args: Any, **kwargs: Any) -> Any:
            note(args[place] if place < len(args) else kwargs.get("filename"))
            return write(*args, **kwargs)

        return noted

    # These two open their files in native code, which raises no audit event.
    hooks.wrap_zipfile_writer(lambda write: noting(write, 0))
    with contextlib.suppress(ImportError):
        importlib.import_module("safetensors")
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == "safetensors" and (write := vars(module).get("serialize_file")):
            vars(module)["serialize_file"] = noting(write, 1)
    for file in psutil.Process().open_files():
        if file.mode != "r" and file.fd > 2:
            note(file.path)
    sys.addaudithook(audit)


def on_backward(tell: Callable[[], None]) -> None:
    """Call `tell` before each backward pass, but for those within another, as of activation checkpointing."""
    import torch

    backward, depth = torch.autograd.backward, 0

    @functools.wraps(backward)
    def counted(*args: Any, **kwargs: Any) -> None:
        nonlocal depth
        if not depth:
            tell()
        depth += 1
        try:
            backward(*args, **kwargs)
        finally:
            depth -= 1

    torch.autograd.backward = counted


def on_forward(tell: Callable[[], None]) -> Callable[[], None]:
    """Call `tell` before each module's forward pass, until what this returns is called."""
    import torch

    def hook(*_: object) -> None:
        if not torch.compiler.is_compiling():
            tell()

    return torch.nn.modules.module.register_module_forward_pre_hook(hook).remove
