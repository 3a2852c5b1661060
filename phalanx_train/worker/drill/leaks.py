"""Finds what one call of a `recoverable` function leaves for the next, by a fingerprint of each call's beginning.

The walk goes where a recovery's does not: into other libraries' objects and globals, and through long containers.
"""

import contextlib
import functools
import inspect
import linecache
import re
import sys
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

from phalanx_train.worker.checks.fingerprints import CODE, GOES_ON, Node, attributes_of, is_private_name, walk
from phalanx_train.worker.drill.hook import Leak, Place, tell_leaks
from phalanx_train.worker.script_code import belongs_with, stack

_MAX_OBJECTS = 200_000  # that are looked at for one variable
_MAX_LEAKS, _MAX_NAME = 20, 200


class _Mark(NamedTuple):
    digest: object
    variable: str
    place: Place
    is_private: bool


class Fingerprint:
    """A digest of each object that the script's variables lead to, by its path."""

    def __init__(self, call: "functools.partial[Any]") -> None:
        self.marks: dict[str, _Mark] = {}
        self.names: dict[str, str] = {}  # the script's globals, and each one's name within its module
        self._files: list[str] = []
        seen: dict[int, object] = {}
        for root, place in self._roots(call):
            for node, digest in walk(root, seen, _MAX_OBJECTS, lambda _: False):
                where = Place.ITEM if node.is_far and place is Place.OBJECT else place
                self.marks[node.path] = _Mark(digest, root.path, where, node.is_private)

    def leaks_since(self, first: "Fingerprint") -> list[Leak]:
        """What differs from an earlier fingerprint: one leak for each variable, the likely ones first."""
        found: dict[str, Leak] = {}
        for path, mark in self.marks.items():
            if path in first.marks and first.marks[path].digest != mark.digest:
                known = found.get(mark.variable)
                if not known or not (known.is_likely or mark.is_private):
                    found[mark.variable] = Leak(path[:_MAX_NAME], mark.place, not mark.is_private)
        source = "".join(line for file in self._files for line in linecache.getlines(file))
        for path, name in self.names.items():
            if path not in first.names and re.search(rf"\b{re.escape(name)}\b", source):  # or else torch.compile's
                # A function that only assigns a global does no harm. One that asks whether it is there may.
                is_asked_for = re.search(rf"""NameError|["']{re.escape(name)}["']""", source)
                found[path] = Leak(path[:_MAX_NAME], Place.NAME, bool(is_asked_for))
        return sorted(found.values(), key=lambda leak: not leak.is_likely)[:_MAX_LEAKS]

    def _roots(self, call: "functools.partial[Any]") -> Iterator[tuple[Node, Place]]:
        own = {name: module for name, module in list(sys.modules.items()) if belongs_with(call.func, name)}
        variables: dict[str, object] = {}
        for name, module in sorted(own.items(), key=lambda item: item[0] != "__main__"):
            self._files.append(vars(module).get("__file__") or "")
            for key, value in list(vars(module).items()):
                if not key.startswith("__"):
                    path = key if name == "__main__" else f"{name}.{key}"
                    self.names[path], variables[path] = key, value
        inner: list[tuple[str, object]] = []
        for frame in stack(sys._getframe()):
            if frame.f_globals.get("__name__") in own and frame.f_locals is not frame.f_globals:
                inner += frame.f_locals.items()
        with contextlib.suppress(TypeError, ValueError):
            inner += inspect.signature(call.func).bind(*call.args, **call.keywords).arguments.items()
        for name, value in [*inner, (getattr(call.func, "__name__", "the function"), call.func)]:
            variables[name if variables.get(name, value) is value else f"{name} (local)"] = value
        yield from ((Node(name, value, False, False), Place.OBJECT) for name, value in variables.items())
        for name in sorted({_library_of(value) for value in variables.values()} - own.keys() - {""}):
            for key, value in list(attributes_of(sys.modules.get(name)).items()):
                if not (key.startswith("__") or issubclass(type(value), CODE)):
                    yield Node(f"{name}.{key}", value, False, is_private_name(key)), Place.GLOBAL


_first: list[Fingerprint] = []


def note_entry(call: "functools.partial[Any]") -> None:
    """Tell the drill how this call of the function begins otherwise than the process's first did."""
    fingerprint = Fingerprint(call)
    if not _first:
        _first.append(fingerprint)
    elif leaks := fingerprint.leaks_since(_first[0]):
        tell_leaks(leaks)


def _library_of(value: Any) -> str:
    """The module that a value is, or comes from; "" for Python's and torch's, whose globals change with each group."""
    kind = type(value)
    if issubclass(kind, types.ModuleType):
        name = str(attributes_of(value).get("__name__"))
    else:
        name = str((value if issubclass(kind, CODE) else kind).__module__)
    return "" if name.partition(".")[0] in (*sys.stdlib_module_names, "torch") or GOES_ON.match(name) else name
