"""Finds the places in which a script keeps state under Trainer: attributes, and the variables of its functions."""

import dis
import functools
import inspect
import itertools
import re
import types
from collections.abc import Iterator, MutableMapping
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedTokenizerBase, ProcessorMixin, Trainer, TrainerCallback

from phalanx_train.worker.script_code import is_scripts_code

_CLOCKS = {"time", "time_ns", "monotonic", "monotonic_ns", "perf_counter", "perf_counter_ns", "now", "utcnow", "getpid"}
_HOOK = re.compile("register_.*hook")
_STORE_ATTR = dis.opmap["STORE_ATTR"]
_STORES = ("STORE_ATTR", "STORE_GLOBAL", "STORE_DEREF")


class Owner(NamedTuple):
    """An object's attributes, or a function's variables.

    Attributes:
        ignored: the names that are a library's, or hold a reading of a clock.
        code: the functions that may assign them.
    """

    values: MutableMapping[str, Any]
    ignored: frozenset[str]
    code: list[types.FunctionType]
    is_stopper: bool = False  # a callback that may stop training

    @classmethod
    def of(cls, holder: Any) -> "Owner":
        """The owner of a function's variables, or of any other object's attributes."""
        if isinstance(holder, types.FunctionType):
            return cls(_Variables(holder), _clocks(holder), [holder])
        kinds = type(holder).__mro__
        libraries = [each for each in kinds if _is_frameworks(each)]
        code = [method for each in kinds if each not in libraries for method in _methods(each)]
        ignored = {name for each in libraries for method in _methods(each) for name in _attributes(method.__code__)}
        ignored.update(*map(vars, libraries))  # a method that is wrapped
        ignored |= vars(torch.nn.Module()).keys() if isinstance(holder, torch.nn.Module) else set()
        is_stopper = any("should_training_stop" in each.__code__.co_names for each in code)
        return cls(vars(holder), frozenset(ignored).union(*map(_clocks, code)), code, is_stopper)

    def items(self) -> list[tuple[str, Any]]:
        """The names that are not ignored, with their values."""
        return [(name, value) for name, value in self.values.items() if name not in self.ignored]

    def assigned_with(self, name: str) -> set[str]:
        """The names that are assigned in the same method as this one."""
        methods = (each for each in self.code if each.__name__ != "__init__")
        return {each for names in map(_assigned, methods) if name in names for each in names}

    def assigned_with_hooks(self) -> set[str]:
        """The names that are assigned in a method that registers a hook, which no checkpoint has."""
        methods = (each for each in self.code if any(map(_HOOK.fullmatch, each.__code__.co_names)))
        return {name for each in methods for name in _assigned(each)}


class _Variables(MutableMapping[str, Any]):
    """The variables that a function has in its closure, and the global ones that it names."""

    def __init__(self, function: types.FunctionType) -> None:
        self._globals = function.__globals__
        self._cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        named = (each.argval for each in _instructions(function.__code__) if each.opname.endswith("_GLOBAL"))
        self._names = sorted({*named, *self._cells})

    def __getitem__(self, name: str) -> Any:
        try:
            return self._cells[name].cell_contents if name in self._cells else self._globals[name]
        except ValueError:  # it has no value yet
            raise KeyError(name) from None

    def __setitem__(self, name: str, value: Any) -> None:
        if name in self._cells:
            self._cells[name].cell_contents = value
        else:
            self._globals[name] = value

    def __delitem__(self, name: str) -> None:
        if name in self._cells:
            del self._cells[name].cell_contents
        else:
            del self._globals[name]

    def __iter__(self) -> Iterator[str]:
        return (name for name in self._names if name in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)


def is_holder(value: object) -> bool:
    """Whether it is an object in which the script may keep some of its state."""
    kind = type(value)
    return has_attributes(value) and (kind is types.SimpleNamespace or is_scripts_code(kind))


def is_data(value: object) -> bool:
    """Whether it is a data set, a transform or a collator of any package, apart from those that keep only caches."""
    kind = type(value)
    return (
        has_attributes(value)
        and (callable(value) or hasattr(kind, "__getitem__") or isinstance(value, torch.utils.data.IterableDataset))
        and not isinstance(value, PreTrainedTokenizerBase | ProcessorMixin | types.FunctionType)
        and not kind.__module__.startswith(("datasets.", "pandas", "h5py."))
    )


def has_attributes(value: object) -> bool:
    """Whether it is an instance with a dict of attributes."""
    is_instance = not isinstance(value, type | types.ModuleType | torch.Tensor)
    return is_instance and type(getattr(value, "__dict__", None)) is dict


def _is_frameworks(kind: type) -> bool:
    """Whether it is a Trainer or a callback whose attributes are saved by name, or describe this process."""
    if issubclass(kind, Trainer):
        return kind.__module__.startswith(("transformers.", "trl."))
    return issubclass(kind, TrainerCallback) and kind.__module__.startswith(("transformers.", "phalanx_train."))


def _methods(kind: type) -> list[types.FunctionType]:
    members = (each.fset if isinstance(each, property) else each for each in vars(kind).values())
    methods = (inspect.unwrap(each) for each in members if isinstance(each, types.FunctionType))
    return [each for each in methods if isinstance(each, types.FunctionType)]


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for each in code.co_consts:
        if isinstance(each, types.CodeType):
            yield from _instructions(each)


def _attributes(code: types.CodeType) -> Iterator[str]:
    """The attributes that the code assigns. For all of Trainer's methods, `dis` would add 0.1 s to each start."""
    argument = 0
    for opcode, low in zip(code.co_code[::2], code.co_code[1::2], strict=True):
        if opcode == _STORE_ATTR:
            yield code.co_names[argument | low]
        argument = (argument | low) << 8 if opcode == dis.EXTENDED_ARG else 0
    for each in code.co_consts:
        if isinstance(each, types.CodeType):
            yield from _attributes(each)


def _assigned(function: types.FunctionType) -> frozenset[str]:
    return _stores(function.__code__)[0]


def _clocks(function: types.FunctionType) -> frozenset[str]:
    return _stores(function.__code__)[1]


@functools.cache
def _stores(code: types.CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """The names that the code assigns, and those among them that it assigns in a line that reads a clock."""
    assigned, clocks = set[str](), set[str]()
    for _, group in itertools.groupby(_instructions(code), lambda each: each.positions and each.positions.lineno):
        line = list(group)
        names = {each.argval for each in line if each.opname in _STORES}
        assigned |= names
        if any(each.opcode in dis.hasname and each.argval in _CLOCKS for each in line):
            clocks |= names
    return frozenset(assigned), frozenset(clocks)
