"""What is known of the variables and conditions at a place in a script, without running it."""

import ast
import contextlib
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from phalanx_train.worker.checks.syntax import UNKNOWN, attribute_of, value_of
from phalanx_train.worker.contents.holdings import SCALARS

_COMPARISONS: dict[type, Callable[[Any, Any], object]] = {
    **dict.fromkeys((ast.Eq, ast.Is), operator.eq),
    **dict.fromkeys((ast.NotEq, ast.IsNot), operator.ne),
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}


@dataclass(frozen=True)
class Scope:
    """Where a statement runs. A function that is only followed has the values of its parameters, as far as known."""

    f_locals: dict[str, Any]
    f_globals: dict[str, Any]
    # The keys of what differs in a resume; and a module's mode, which has since been set for training.
    guards: set[str] = field(default_factory=lambda: {".restored", ".training"})
    is_certain: bool = True  # it is under no condition that is not known
    callers: tuple[ast.FunctionDef, ...] = ()  # the functions that have been followed to get here
    site: ast.Call | None = None  # the call of the first of those
    at_yield: Callable[[], Iterator["Call"]] | None = None  # in a context manager: the calls of the `with`'s body

    @classmethod
    def of(cls, frame: FrameType) -> "Scope":
        """The scope of a running frame."""
        return cls(dict(frame.f_locals), frame.f_globals)

    def value(self, node: ast.AST) -> object:
        """The value of a constant, a variable, its attribute or its item; or `UNKNOWN`."""
        match node:
            case ast.Constant(value):
                return value
            case ast.Attribute(owner, name):
                found = attribute_of(holder := self.value(owner), name)
                return _item(holder, name) if found is UNKNOWN else found
            case ast.Subscript(owner, key):
                return _item(self.value(owner), self.value(key))
            case ast.Call(ast.Attribute(owner, "get"), [key, *default]):
                return _item(self.value(owner), self.value(key), self.value(default[0]) if default else None)
        return value_of(node, self)

    def truth(self, node: ast.expr) -> bool | None:
        """Whether a condition on plain values holds; None for any other."""
        match node:
            case ast.UnaryOp(ast.Not(), operand):
                return None if (holds := self.truth(operand)) is None else not holds
            case ast.BoolOp(op, values):
                found, decisive = set(map(self.truth, values)), isinstance(op, ast.Or)
                return decisive if decisive in found else None if None in found else not decisive
            case ast.Compare(left, [op], [right]) if type(op) in _COMPARISONS:
                one, other = self.value(left), self.value(right)
                if type(one) in SCALARS and type(other) in SCALARS:
                    with contextlib.suppress(TypeError):
                        return bool(_COMPARISONS[type(op)](one, other))
        return bool(value) if type(value := self.value(node)) in SCALARS else None


@dataclass(frozen=True)
class Call:
    """A call of something that is not followed; or, with `is_exit`, the end of the `with` that has entered it."""

    node: ast.Call
    scope: Scope
    is_exit: bool = False


def _item(holder: Any, key: Any, default: object = UNKNOWN) -> object:
    """An item of a dict, a list, a tuple or an OmegaConf configuration; `UNKNOWN` for that of any other object."""
    kind = type(holder)
    if type(key) not in SCALARS:
        return UNKNOWN
    if issubclass(kind, dict):
        return dict.get(holder, key, default)
    if kind in (list, tuple) or kind.__module__ == "omegaconf.dictconfig":
        with contextlib.suppress(Exception):  # an interpolation may fail in any way
            return holder[key] if kind in (list, tuple) or key in holder else default
    return UNKNOWN
