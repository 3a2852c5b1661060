"""Finds the variables that the script's hooks can change: globals, those of an enclosing function, and a class's."""

import contextlib
import dis
import inspect
import types
from collections.abc import Iterable, Iterator, MutableMapping
from typing import Any

from phalanx_train.worker.script_code import is_installed, is_scripts_code


class Variables(MutableMapping[str, Any]):
    """The variables that the script's own methods of some objects name, and the functions that those name in turn.

    Attributes:
        globals: the keys of those that are a module's.
    """

    def __init__(self, holders: Iterable[object]) -> None:
        self.globals: set[str] = set()
        self._places: dict[str, tuple[Any, str]] = {}  # a module's globals, a cell or a class; and the name there
        self._seen: set[int] = set()
        for holder in holders:
            for kind in filter(is_scripts_code, type(holder).__mro__):
                self._add_class(kind)
            for value in vars(holder).values():  # as a LambdaCallback has its hooks
                self._add_function(value)

    def __getitem__(self, key: str) -> Any:
        place, name = self._places[key]
        try:
            return place[name] if isinstance(place, dict) else getattr(place, name)
        except (AttributeError, ValueError):  # it has no value yet
            raise KeyError(key) from None

    def __setitem__(self, key: str, value: Any) -> None:
        if key in self._places:  # or else the script has been edited, and has no use for it
            place, name = self._places[key]
            place.update({name: value}) if isinstance(place, dict) else setattr(place, name, value)

    def __delitem__(self, key: str) -> None:
        place, name = self._places[key]
        place.pop(name) if isinstance(place, dict) else delattr(place, name)

    def __iter__(self) -> Iterator[str]:
        return (key for key in self._places if key in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def _is_new(self, each: object) -> bool:
        is_new = id(each) not in self._seen
        self._seen.add(id(each))
        return is_new

    def _add_class(self, kind: type) -> None:
        for name, value in vars(kind).items() if self._is_new(kind) else ():
            if hasattr(type(value), "__get__"):
                self._add_function(getattr(value, "__func__", value))
            elif not (name.startswith("__") or name == "_abc_impl"):
                self._places[f"{kind.__qualname__}.{name}"] = kind, name

    def _add_function(self, function: Any, file: str | None = None) -> None:
        """With `file`, only if it is in that one. Another file's helpers tend to keep what belongs to the process."""
        if not isinstance(function, types.FunctionType):
            return
        code = getattr(function := inspect.unwrap(function), "__code__", None)
        if code is None or file not in (None, code.co_filename) or is_installed(code.co_filename):
            return
        if not self._is_new(function):
            return
        module = function.__globals__.get("__name__")
        places: dict[str, tuple[Any, str]] = {
            f"{module}.{name}": (function.__globals__, name) for name in _globals(code)
        }
        self.globals.update(places)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if self._is_new(cell):
                key = f"{function.__qualname__}.{name}"
                while key in self._places:  # one function has made several hooks
                    key += "'"
                places[key] = cell, "cell_contents"
        self._places |= places
        for key in places:
            with contextlib.suppress(KeyError):
                self._add_function(self[key], code.co_filename)


def _globals(code: types.CodeType) -> Iterator[str]:
    yield from (each.argval for each in dis.get_instructions(code) if each.opname in ("LOAD_GLOBAL", "STORE_GLOBAL"))
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _globals(inner)
