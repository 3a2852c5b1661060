"""Keeps the preloaded modules from a warm worker's script until it imports one, and notes what else it imports."""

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

from phalanx_launcher.zygote.messages import ImportsSeen, Mismatch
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
        self._drawn = True

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if self._drawn and name in self._modules:
            spec: ModuleSpec = copy.copy(getattr(self._modules[name], "__spec__", None)) or ModuleSpec(name, None)
            spec.name, spec.loader = name, self  # type: ignore[assignment]
            return spec
        # Packages also ask whether others are there, without importing them.
        if sys._getframe(2).f_code.co_name == "_find_and_load_unlocked":
            self._note_import(name, path is None)
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        if self._drawn:
            self._check()
            self.lift()
            self._preloaded.replay()
        modules = sys.modules[module.__name__] = self._modules[module.__name__]
        vars(module).update(vars(modules))  # for a caller that keeps the one that it made

    def lift(self) -> None:
        if self._drawn:
            self._drawn = False
            sys.modules.update(self._modules)

    def _check(self) -> None:
        """The last moment at which a script that is not as the zygote expected can still start cold."""
        ahead = takewhile(lambda entry: not (entry in self._path and is_installed(entry)), sys.path)
        new_folders = [str(entry) for entry in ahead if entry not in self._path]
        if self._reports.is_ours and (reason := self._preloaded.objection(os.environ, new_folders)):
            again = threading.active_count() == 1 and not psutil.Process().children()
            self._reports.write(Mismatch(reason, again), urgent=True)
            if again:
                self._start_cold()

    def _note_import(self, name: str, is_top: bool) -> None:
        if name.partition(".")[0] in sys.stdlib_module_names:
            return
        entries = []
        if (env := os.environ._data) != self._env:  # type: ignore[attr-defined]
            self._env = dict(env)
            changed = {variable for variable, _ in os.environ.items() ^ self._preloaded.env.items()} - self._changed
            self._changed |= changed
            entries += [f"={variable}" for variable in sorted(changed)]
        if is_top:
            with contextlib.suppress(ImportError, ValueError):
                spec = PathFinder.find_spec(name)
                if spec and spec.origin and not any(spec.origin.startswith(entry + os.sep) for entry in self._path):
                    entries.append(f"-{name}")
        self._reports.write(ImportsSeen([*entries, name]))
