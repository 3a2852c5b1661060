"""Lists the calls that some statements of a script make, in their order, following the script's own functions."""

import ast
import inspect
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass, field, replace
from types import FrameType, FunctionType, ModuleType
from typing import Any

from phalanx_train.worker.checks.source import ScriptAnalysis, ValueOrigin
from phalanx_train.worker.checks.syntax import UNKNOWN, called, key_of, targets_in, value_of, walk
from phalanx_train.worker.contents.holdings import SCALARS

_MOST_FOLLOWED = 64  # calls of any one function of the script's; the rest are taken for a library's
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda, ast.GeneratorExp)


@dataclass(frozen=True)
class Scope:
    """Where a statement runs. A function that is only followed has the values of its parameters, as far as known."""

    f_locals: dict[str, Any]
    f_globals: dict[str, Any]
    guards: set[str] = field(default_factory=lambda: {".restored"})  # the keys of what differs in a resume
    is_certain: bool = True  # it is under no condition that is not known
    callers: tuple[ast.FunctionDef, ...] = ()  # the functions that have been followed to get here
    site: ast.Call | None = None  # the call of the first of those
    at_yield: Callable[[], Iterator["Call"]] | None = None  # in a context manager: the calls of the `with`'s body

    @classmethod
    def of(cls, frame: FrameType) -> "Scope":
        """The scope of a running frame."""
        return cls(dict(frame.f_locals), frame.f_globals)

    def value(self, node: ast.AST) -> object:
        """The value of a constant, a variable or its attribute; or `UNKNOWN`."""
        return node.value if isinstance(node, ast.Constant) else value_of(node, self)


@dataclass(frozen=True)
class Call:
    """A call of something that is not followed; or, with `is_exit`, the end of the `with` that has entered it."""

    node: ast.Call
    scope: Scope
    is_exit: bool = False


# Its result is whether what follows is reached; None if that is not known.
_Calls = Generator[Call, None, bool | None]


class CallOrder:
    """Nothing is run. A condition is decided by the variables' present values if it can be, and else goes both ways.

    What stands under a condition on `state.restored` or on a saved value is left out, as meant for a start or a resume.
    """

    def __init__(self, source: ScriptAnalysis) -> None:
        self._source, self._followed = source, Counter[ast.FunctionDef]()
        self._classes = {each.name: each for each in source.nodes() if isinstance(each, ast.ClassDef)}
        self._functions: dict[str, list[ast.FunctionDef]] = {}
        for node in source.nodes():
            if isinstance(node, ast.FunctionDef):
                self._functions.setdefault(node.name, []).append(node)

    def of(self, block: Iterable[ast.stmt], scope: Scope) -> _Calls:
        """The calls that the block makes."""
        result: bool | None = True
        for statement in block:
            goes_on = yield from self._statement(statement, scope)
            if goes_on is False:
                return False
            if goes_on is None:
                result, scope = None, replace(scope, is_certain=False)
        return result

    def _statement(self, node: ast.stmt, scope: Scope) -> _Calls:
        if isinstance(node, ast.If):
            return (yield from self._if(node, scope))
        if isinstance(node, ast.With):
            yield from self._with(node.items, node.body, scope)
            return None if _may_leave(node.body) else True
        if isinstance(node, ast.Try):
            goes_on = yield from self.of(node.body + node.orelse, scope)
            yield from self.of(node.finalbody, scope)
            return None if goes_on is False and node.handlers else goes_on
        if isinstance(node, ast.For | ast.While):
            yield from self._expression(header := node.iter if isinstance(node, ast.For) else node.test, scope)
            if not self._is_guard(header, scope):
                yield from self.of(node.body, replace(scope, is_certain=False))
            return None if any(isinstance(each, ast.Return) for each in walk(node.body)) else True
        if isinstance(node, ast.Assign) and self._is_guard(node.value, scope):
            scope.guards.update(key for target in node.targets for key in targets_in(target))
        yield from self._expression(node, scope)
        return not (isinstance(node, ast.Return | ast.Continue | ast.Break) or _exits(node))

    def _if(self, node: ast.If, scope: Scope) -> _Calls:
        yield from self._expression(node.test, scope)
        if self._is_guard(node.test, scope):
            return not _may_leave([node])
        if (holds := _truth(node.test, scope)) is not None:
            return (yield from self.of(node.body if holds else node.orelse, scope))
        for branch in (node.body, node.orelse):
            returns = branch and isinstance(branch[-1], ast.Return) and not scope.callers
            if not (returns or (branch and _exits(branch[-1]))):  # or else the loop would not have been reached
                yield from self.of(branch, replace(scope, is_certain=False))
        return None if _may_leave([node]) else True

    def _with(self, items: list[ast.withitem], body: list[ast.stmt], scope: Scope) -> Iterator[Call]:
        if not items:
            yield from self.of(body, scope)
        elif isinstance(entered := items[0].context_expr, ast.Call):
            yield from self._call(entered, scope, lambda: self._with(items[1:], body, scope))
        else:
            yield from self._with(items[1:], body, scope)

    def _expression(self, node: ast.AST, scope: Scope) -> Iterator[Call]:
        if isinstance(node, ast.Call):
            yield from self._call(node, scope, None)
        elif isinstance(node, ast.IfExp):
            yield from self._if(ast.If(node.test, [ast.Expr(node.body)], [ast.Expr(node.orelse)]), scope)
        elif isinstance(node, ast.BoolOp) and len(node.values) > 1:
            rest: list[ast.stmt] = [ast.Expr(ast.BoolOp(node.op, node.values[1:]))]
            branches = (rest, []) if isinstance(node.op, ast.And) else ([], rest)
            yield from self._if(ast.If(node.values[0], *branches), scope)
        elif isinstance(node, ast.Yield) and scope.at_yield:
            yield from scope.at_yield()
        elif not isinstance(node, _DEFINITIONS):
            for child in ast.iter_child_nodes(node):
                yield from self._expression(child, scope)

    def _call(self, node: ast.Call, scope: Scope, body: Callable[[], Iterator[Call]] | None) -> Iterator[Call]:
        for child in ast.iter_child_nodes(node):
            yield from self._expression(child, scope)
        callees = [each for each in self._callees(node, scope) if each not in scope.callers]
        callees = [each for each in callees if self._followed[each] < _MOST_FOLLOWED]
        self._followed.update(callees)
        managers = [each for each in callees if self._yields(each)]
        if not callees:
            yield Call(node, scope)
        for function in (each for each in callees if each not in managers):
            yield from self.of(function.body, self._scope_in(function, node, scope))
        if body and managers:
            yield from self.of(managers[0].body, replace(self._scope_in(managers[0], node, scope), at_yield=body))
        elif body:
            yield from body()
            yield Call(node, scope, is_exit=True)

    def _callees(self, node: ast.Call, scope: Scope) -> list[ast.FunctionDef]:
        """The script's functions that the call may mean: all of its name and kind, if the scope has no value for it."""
        callee = _function_of(node, scope)
        if isinstance(callee, FunctionType):
            code = callee.__code__
            named = self._functions.get(code.co_name, []) if self._source.has_read(code.co_filename) else []
            return [each for each in named if _first_line(each) == code.co_firstlineno]
        owner = scope.value(node.func.value) if isinstance(node.func, ast.Attribute) else None
        if callee is not UNKNOWN or isinstance(owner, ModuleType):
            return []
        named = self._functions.get(called(node), [])
        receiver, within = getattr(node.func, "value", node), self._source.enclosing(node, ast.ClassDef)
        if within and (ast.unparse(receiver) == "self" or called(receiver) == "super"):
            classes = self._lineage(within)[called(receiver) == "super" :]
            return [each for kind in classes for each in named if each in kind.body][:1]
        return [each for each in named if self._is_method(each) == isinstance(node.func, ast.Attribute)]

    def _lineage(self, kind: ast.ClassDef) -> list[ast.ClassDef]:
        """The class, and those of the script's that it derives from, nearest first."""
        found = [kind]
        for each in found:
            bases = (self._classes.get((key_of(base) or "").lstrip(".")) for base in each.bases)
            found += [base for base in bases if base and base not in found]
        return found

    def _scope_in(self, function: ast.FunctionDef, node: ast.Call, scope: Scope) -> Scope:
        arguments, callee = function.args, _function_of(node, scope)
        names = [each.arg for each in arguments.posonlyargs + arguments.args]
        keywords = [each.arg for each in arguments.kwonlyargs]
        defaults = (
            *zip(names[::-1], arguments.defaults[::-1], strict=False),
            *zip(keywords, arguments.kw_defaults, strict=True),
        )
        is_spread = any(isinstance(each, ast.Starred) for each in node.args) or not all(k.arg for k in node.keywords)
        given: dict[str, ast.AST] = {name: each for name, each in defaults if each and not is_spread}
        positional = list(node.args)
        if self._is_method(function) and "staticmethod" not in map(key_of, function.decorator_list):
            is_bound = isinstance(node.func, ast.Attribute) and function.name != "__init__"
            positional.insert(0, getattr(node.func, "value", node) if is_bound else node)
        given |= dict(zip(names, positional, strict=False)) | {k.arg: k.value for k in node.keywords if k.arg}
        stored = (each.id for each in walk([function]) if isinstance(each, ast.Name) and type(each.ctx) is ast.Store)
        values = dict.fromkeys(names + keywords, UNKNOWN) | {name: scope.value(each) for name, each in given.items()}
        is_nested = self._source.enclosing(function, ast.FunctionDef) is not None
        guards = {key for key in scope.guards if is_nested or key.startswith(".") or key in scope.f_globals}
        return Scope(
            (scope.f_locals if is_nested else {}) | values | dict.fromkeys(stored, UNKNOWN),
            callee.__globals__ if isinstance(callee, FunctionType) else scope.f_globals,
            guards - values.keys() | {name for name, each in given.items() if self._is_guard(each, scope)},
            scope.is_certain,
            (*scope.callers, function),
            scope.site or node,
        )

    def _is_guard(self, node: ast.AST, scope: Scope) -> bool:
        mentioned = map(key_of, ast.walk(node))
        return not scope.guards.isdisjoint(mentioned) or bool(self._source.origin(node) & ValueOrigin.RESUMED)

    def _is_method(self, function: ast.FunctionDef) -> bool:
        return isinstance(self._source.parent(function), ast.ClassDef)

    def _yields(self, function: ast.FunctionDef) -> bool:
        yields = (each for each in ast.walk(function) if isinstance(each, ast.Yield | ast.YieldFrom))
        return any(self._source.enclosing(each, ast.FunctionDef) is function for each in yields)


def _function_of(node: ast.Call, scope: Scope) -> object:
    """What is called, without its decorators; for a class, its constructor."""
    callee = scope.value(node.func)
    if issubclass(type(callee), type):
        callee = inspect.getattr_static(callee, "__init__")
    return inspect.unwrap(callee) if type(callee) in (FunctionType, staticmethod, classmethod) else callee  # type: ignore[arg-type]


def _first_line(function: ast.FunctionDef) -> int:
    return function.decorator_list[0].lineno if function.decorator_list else function.lineno


def _truth(node: ast.expr, scope: Scope) -> bool | None:
    """Whether a condition on plain values holds; None for any other."""
    match node:
        case ast.UnaryOp(ast.Not(), operand):
            return None if (holds := _truth(operand, scope)) is None else not holds
        case ast.BoolOp(op, values):
            found, decisive = {_truth(each, scope) for each in values}, isinstance(op, ast.Or)
            return decisive if decisive in found else None if None in found else not decisive
        case ast.Compare(left, [ast.Eq() | ast.Is() | ast.NotEq() | ast.IsNot() as op], [right]):
            one, other = scope.value(left), scope.value(right)
            if type(one) in SCALARS and type(other) in SCALARS:
                return (one == other) == isinstance(op, ast.Eq | ast.Is)
    return bool(value) if type(value := scope.value(node)) in SCALARS else None


def _may_leave(block: list[ast.stmt]) -> bool:
    return any(isinstance(each, ast.Return | ast.Continue | ast.Break) for each in walk(block))


def _exits(node: ast.stmt) -> bool:
    return isinstance(node, ast.Raise) or (isinstance(node, ast.Expr) and called(node.value) in ("exit", "quit"))
