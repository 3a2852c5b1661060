"""Lists the calls that some statements of a script make, in their order, following the script's own functions."""

import ast
import inspect
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import replace
from types import FunctionType, ModuleType

import torch

from phalanx_train.worker.checks.scopes import Call, Scope
from phalanx_train.worker.checks.source import ScriptAnalysis, ValueOrigin
from phalanx_train.worker.checks.syntax import UNKNOWN, attribute_of, called, key_of, targets_in, walk
from phalanx_train.worker.contents.holdings import GENERATORS, SCALARS

_MOST_FOLLOWED = 64  # calls of any one function of the script's; the rest are taken for a library's
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda, ast.GeneratorExp)


# Its result is whether what follows is reached; None if that is not known.
_Calls = Generator[Call, None, bool | None]


class CallOrder:
    """Nothing is run. A condition is decided by the variables' present values if it can be, and else goes both ways.

    What stands under a condition on `state.restored` or on a saved value is left out, as meant for a start or a resume.
    """

    def __init__(self, source: ScriptAnalysis) -> None:
        self._source, self._followed = source, Counter[ast.FunctionDef]()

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
        if isinstance(node, ast.Match):
            yield from self._expression(node.subject, scope)
            if not self._is_guard(node.subject, scope):
                yield from self._any_of([case.body for case in node.cases], scope)
            return None if _may_leave([node]) else True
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
                for bound in _bindings(node, scope):
                    yield from self.of(node.body, replace(scope, f_locals=scope.f_locals | bound, is_certain=False))
            return None if any(isinstance(each, ast.Return) for each in walk(node.body)) else True
        if isinstance(node, ast.Assign) and self._is_guard(node.value, scope):
            scope.guards.update(key for target in node.targets for key in targets_in(target))
        yield from self._expression(node, scope)
        return not (isinstance(node, ast.Return | ast.Continue | ast.Break) or _exits(node))

    def _if(self, node: ast.If, scope: Scope) -> _Calls:
        yield from self._expression(node.test, scope)
        if self._is_guard(node.test, scope):
            return not _may_leave([node])
        is_changed = not _stored([*node.body, *node.orelse]).isdisjoint(map(key_of, ast.walk(node.test)))
        if (holds := scope.truth(node.test)) is not None and not is_changed:
            return (yield from self.of(node.body if holds else node.orelse, scope))
        yield from self._any_of([node.body, node.orelse], scope)
        return None if _may_leave([node]) else True

    def _any_of(self, branches: list[list[ast.stmt]], scope: Scope) -> Iterator[Call]:
        """The calls of these branches, but for those after which the loop would not have been reached."""
        for branch in filter(None, branches):
            last = branch[-1]
            while isinstance(last, ast.With):
                last = last.body[-1]
            if not (_exits(last) or (isinstance(last, ast.Return) and not scope.callers)):
                yield from self.of(branch, replace(scope, is_certain=False))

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
            around = [ast.withitem(each) for each in function.decorator_list if self._is_manager(each, scope)]
            yield from self._with(around, function.body, self._scope_in(function, node, scope))
        if body and managers:
            yield from self.of(managers[0].body, replace(self._scope_in(managers[0], node, scope), at_yield=body))
        elif body:
            yield from self._method_of_manager(node, "__enter__", scope)
            yield from body()
            yield from self._method_of_manager(node, "__exit__", scope)
            yield Call(node, scope, is_exit=True)

    def _is_manager(self, decorator: ast.expr, scope: Scope) -> bool:
        """Whether it is a context manager that may keep the random state."""
        callees = self._callees(decorator, scope) if isinstance(decorator, ast.Call) else []
        return called(decorator) == "fork_rng" or any(map(self._yields, callees))

    def _method_of_manager(self, node: ast.Call, name: str, scope: Scope) -> Iterator[Call]:
        """The calls of this method, if `node` makes an instance of one of the script's classes."""
        for function in self._definitions(attribute_of(scope.value(node.func), name)):
            if function not in scope.callers:
                inner = self._scope_in(function, ast.Call(node.func, [], []), scope)
                yield from self.of(function.body, replace(inner, site=scope.site or node))

    def _callees(self, node: ast.Call, scope: Scope) -> list[ast.FunctionDef]:
        """The script's functions that the call may mean: all of its name and kind, if the scope has no value for it."""
        callee = _function_of(node, scope)
        if isinstance(callee, FunctionType):
            if "." not in callee.__qualname__:  # a method's file may be a model's, which is left unread
                self._source.read_definition(callee)
            return self._definitions(callee)
        owner = scope.value(node.func.value) if isinstance(node.func, ast.Attribute) else None
        if callee is not UNKNOWN or isinstance(owner, ModuleType):
            return []
        named = self._source.definitions(called(node), ast.FunctionDef)
        receiver, within = getattr(node.func, "value", node), self._source.enclosing(node, ast.ClassDef)
        if within and (ast.unparse(receiver) == "self" or called(receiver) == "super"):
            classes = self._lineage(within)[called(receiver) == "super" :]
            return [each for kind in classes for each in named if each in kind.body][:1]
        return [each for each in named if self._is_method(each) == isinstance(node.func, ast.Attribute)]

    def _definitions(self, function: object) -> list[ast.FunctionDef]:
        if not isinstance(function, FunctionType) or not self._source.has_read((code := function.__code__).co_filename):
            return []
        named = self._source.definitions(code.co_name, ast.FunctionDef)
        return [each for each in named if _first_line(each) == code.co_firstlineno]

    def _lineage(self, kind: ast.ClassDef) -> list[ast.ClassDef]:
        """The class, and those of the script's that it derives from, nearest first."""
        found = [kind]
        for each in found:
            for name in ((key_of(base) or "").lstrip(".") for base in each.bases):
                found += [base for base in self._source.definitions(name, ast.ClassDef) if base not in found]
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
            positional.insert(0, _receiver(function, node))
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
        return not scope.guards.isdisjoint(mentioned) or self._is_resumed(node, scope)

    def _is_resumed(self, node: ast.AST, scope: Scope) -> bool:
        """Whether the value depends on the checkpoint, and not only that of a parameter elsewhere with its name."""
        source = self._source
        if not source.origin(node) & ValueOrigin.RESUMED:
            return False
        if not isinstance(node, ast.Name):
            parts = [each for each in ast.iter_child_nodes(node) if source.origin(each) & ValueOrigin.RESUMED]
            return not parts or any(self._is_resumed(each, scope) for each in parts)
        around = [each.args for each in source.ancestors(node) if isinstance(each, ast.FunctionDef | ast.Lambda)]
        if source.is_saved(scope.value(node)) or node.id in (getattr(each, "arg", "") for each in walk(around)):
            return True
        stores = (each for each in source.nodes() if key_of(each) == node.id and _is_store(each))
        statements = (source.enclosing(each, ast.stmt) for each in stores)
        values = (getattr(each, "value", None) or getattr(each, "iter", each) for each in statements)
        return any(each and source.origin(each) & ValueOrigin.RESUMED for each in values)

    def _is_method(self, function: ast.FunctionDef) -> bool:
        return isinstance(self._source.parent(function), ast.ClassDef)

    def _yields(self, function: ast.FunctionDef) -> bool:
        yields = (each for each in ast.walk(function) if isinstance(each, ast.Yield | ast.YieldFrom))
        return any(self._source.enclosing(each, ast.FunctionDef) is function for each in yields)


def _function_of(node: ast.Call, scope: Scope) -> object:
    """What is called, without its decorators; for a class its constructor, and for a module its `forward`."""
    callee = scope.value(node.func)
    if issubclass(type(callee), type):
        callee = inspect.getattr_static(callee, "__init__")
    elif issubclass(type(callee), torch.nn.Module):
        callee = inspect.getattr_static(callee, "forward")
    return inspect.unwrap(callee) if type(callee) in (FunctionType, staticmethod, classmethod) else callee  # type: ignore[arg-type]


def _receiver(method: ast.FunctionDef, node: ast.Call) -> ast.expr:
    """The expression for `self`, or one whose value is not known."""
    if method.name == "forward" and called(node) != "forward":
        return node.func
    return node.func.value if isinstance(node.func, ast.Attribute) and not method.name.startswith("__") else node


def _bindings(loop: ast.For | ast.While, scope: Scope) -> list[dict[str, object]]:
    """The loop's variable with an object of each type in the list that it goes through, if that is known."""
    if isinstance(loop, ast.For) and isinstance(loop.target, ast.Name):
        items = scope.value(loop.iter)
        by_type = {type(each): each for each in items[:_MOST_FOLLOWED]} if isinstance(items, list | tuple) else {}
        if by_type and by_type.keys().isdisjoint((*SCALARS, *GENERATORS, dict)):
            return [{loop.target.id: each} for each in by_type.values()]
    return [{}]


def _is_store(node: ast.AST) -> bool:
    return isinstance(getattr(node, "ctx", None), ast.Store)


def _stored(block: list[ast.stmt]) -> set[str | None]:
    return {key_of(each) for each in walk(block) if _is_store(each)} - {None}


def _first_line(function: ast.FunctionDef) -> int:
    return function.decorator_list[0].lineno if function.decorator_list else function.lineno


def _may_leave(block: list[ast.stmt]) -> bool:
    return any(isinstance(each, ast.Return | ast.Continue | ast.Break) for each in walk(block))


def _exits(node: ast.stmt) -> bool:
    return isinstance(node, ast.Raise) or (isinstance(node, ast.Expr) and called(node.value) in ("exit", "quit"))
