"""A warm worker's import hook: it hides the preloaded modules until the script imports one, and traces the rest."""

import contextlib
import copy
import os
import sys
import threading
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from itertools import takewhile
from types import ModuleType
from typing import NoReturn

import psutil

from phalanx_launcher.zygote.messages import ChangedVariable, ForeignPackage, Import, ImportsSeen, Mismatch, TraceEntry
from phalanx_launcher.zygote.preloaded import PreloadedModules
from phalanx_launcher.zygote.source import is_installed
from phalanx_launcher.zygote.worker_reports import WorkerReports


class PreloadFinder:
    """A finder and a loader, for the front of `sys.meta_path`."""

    def __init__(self, preloaded: PreloadedModules, reports: WorkerReports, start_cold: Callable[[], NoReturn]) -> None:
        self._preloaded = preloaded
        self._reports = reports
        self._start_cold = start_cold
        self._path = set(sys.path)
        self._changed: set[str] = set()
        self._env: dict[bytes, bytes] = {}
        self._modules = preloaded.hide()
        self._hidden = True

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        """Claim a hidden module. Add any other import to the trace, and leave it to the next finder."""
        if self._hidden and name in self._modules:
            spec: ModuleSpec = copy.copy(getattr(self._modules[name], "__spec__", None)) or ModuleSpec(name, None)
            spec.name, spec.loader = name, self  # type: ignore[assignment]
            return spec
        # Packages also ask whether others are there, without importing them.
        if sys._getframe(2).f_code.co_name == "_find_and_load_unlocked":
            self._trace_import(name, path is None)
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        """Use Python's default module, which `exec_module` then replaces."""

    def exec_module(self, module: ModuleType) -> None:
        """Substitute the preloaded module. The first call checks the worker and reveals all of them."""
        if self._hidden:
            self._check()
            self.reveal()
            self._preloaded.replay()
        modules = sys.modules[module.__name__] = self._modules[module.__name__]
        vars(module).update(vars(modules))  # for a caller that keeps the one that it made

    def reveal(self) -> None:
        """Put the preloaded modules back into `sys.modules`."""
        if self._hidden:
            self._hidden = False
            sys.modules.update(self._modules)

    def _check(self) -> None:
        """Start again, cold, if the environment or path is not as the zygote expected. Later would be too late."""
        ahead = takewhile(lambda entry: not (entry in self._path and is_installed(entry)), sys.path)
        new_folders = [str(entry) for entry in ahead if entry not in self._path]
        if self._reports.is_ours and (reason := self._preloaded.mismatch(os.environ, new_folders)):
            again = threading.active_count() == 1 and not psutil.Process().children()
            self._reports.write(Mismatch(reason, again), urgent=True)
            if again:
                self._start_cold()

    def _trace_import(self, name: str, is_top: bool) -> None:
        if name.partition(".")[0] in sys.stdlib_module_names:
            return
        entries: list[TraceEntry] = []
        if (env := os.environ._data) != self._env:  # type: ignore[attr-defined]
            self._env = dict(env)
            changed = {variable for variable, _ in os.environ.items() ^ self._preloaded.env.items()} - self._changed
            self._changed |= changed
            entries += [ChangedVariable(variable) for variable in sorted(changed)]
        if is_top:
            with contextlib.suppress(ImportError, ValueError):
                spec = PathFinder.find_spec(name)
                if spec and spec.origin and not any(spec.origin.startswith(entry + os.sep) for entry in self._path):
                    entries.append(ForeignPackage(name))
        self._reports.write(ImportsSeen([*entries, Import(name)]))
