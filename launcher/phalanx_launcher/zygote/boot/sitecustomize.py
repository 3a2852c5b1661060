"""Gives a worker that starts cold the hooks that a warm one has from the zygote.

Python runs this because its folder is first on PYTHONPATH. It removes the folder, and runs any file that it shadows.
The worker may be another Python, an older one too, that lacks Phalanx. It then runs without the hooks.
"""

import contextlib
import importlib
import importlib.util
import os
import sys
import threading
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType


class _AfterImport:
    """An import hook that calls `hook` as soon as one module has been imported."""

    def __init__(self, name: str, hook: "Callable[[], None]") -> None:
        self._name = name
        self._hook = hook

    def find_spec(self, name: str, *_: object) -> "ModuleSpec | None":
        if name != self._name:
            return None
        at = sys.meta_path.index(self)
        del sys.meta_path[at]
        try:
            spec = importlib.util.find_spec(name)
        finally:
            sys.meta_path.insert(at, self)  # the caller may only be asking whether torch is installed
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_then_hook(module: ModuleType) -> None:
                sys.meta_path.remove(self)
                execute(module)
                with contextlib.suppress(ImportError, KeyError):  # a wrapper may have dropped our variables
                    self._hook()

            spec.loader.exec_module = execute_then_hook  # type: ignore[method-assign]
        return spec


def _hook_torch() -> None:
    is_watched, launched = bool(os.environ.pop("PHALANX_WATCH", "")), dict(os.environ)
    if "PHALANX_RECOVERABLE" in os.environ:
        importlib.import_module("phalanx_train.worker.recovery.variables").watch(launched)

    def after_torch() -> None:
        sys.meta_path.insert(0, _AfterImport("torch._dynamo", after_compiler))
        importlib.import_module("phalanx_train.compat.default_group").install(launched)
        if is_watched:
            importlib.import_module("phalanx_train.worker.cold_start").watch()

    def after_compiler() -> None:
        importlib.import_module("phalanx_train.worker.compile_cache").install(launched)

    sys.meta_path.insert(0, _AfterImport("torch", after_torch))


def _report_errors() -> None:
    """Report an uncaught error from `threading._shutdown`, which runs before all that can block the exit."""
    shutdown, launched = getattr(threading, "_shutdown", None), dict(os.environ)

    def report_then_shut_down() -> None:
        if hasattr(sys, "last_value"):
            with contextlib.suppress(Exception):
                importlib.import_module("phalanx_train.worker.cold_start").report_uncaught(launched)
        if shutdown:
            shutdown()

    threading._shutdown = report_then_shut_down  # type: ignore[attr-defined]


def _run_shadowed_sitecustomize() -> None:
    folder = os.path.dirname(__file__)
    sys.path.remove(folder)
    rest = [path for path in os.environ.pop("PYTHONPATH", "").split(os.pathsep) if path != folder]
    if rest:
        os.environ["PYTHONPATH"] = os.pathsep.join(rest)
    ours = sys.modules.pop(__name__)
    if importlib.util.find_spec(__name__):
        importlib.import_module(__name__)
    sys.modules.setdefault(__name__, ours)


if __name__ == "sitecustomize":
    _report_errors()
    _hook_torch()
    _run_shadowed_sitecustomize()
