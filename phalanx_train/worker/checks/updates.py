"""Recognises the statements that make a variable depend on earlier steps."""

import ast
import builtins
import re
from collections.abc import Iterator

from phalanx_train.worker.checks.source import ScriptAnalysis, ValueOrigin
from phalanx_train.worker.checks.syntax import called, key_of, walk

_ADDS = ("append", "appendleft", "extend")
_OVERWRITES = re.compile(r"(copy|zero|fill|(log_)?normal|uniform|random|bernoulli|exponential)_|fill|clear")
_KEEPS_VALUES = re.compile(r"(requires_grad|share_memory|detach|(un)?squeeze|resize(_as)?)_")
_ONLY_SHAPE = re.compile(r"shape|size|numel|len|dtype|device|\w+_like|new_\w+")


def assigned(statement: ast.AST) -> list[str]:
    """The plain variables that the statement sets."""
    if not isinstance(statement, ast.Assign | ast.AugAssign | ast.AnnAssign):
        return []
    targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
    return [each.id for each in walk(targets) if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store)]


def added_to(node: ast.AST) -> ast.expr | None:
    """The `items` of `items.append(...)`."""
    function = node.func if isinstance(node, ast.Call) else None
    return function.value if isinstance(function, ast.Attribute) and function.attr in _ADDS else None


def updated_by(node: ast.AST, source: ScriptAnalysis) -> Iterator[ast.expr]:
    """The `x` of `x += 1`, of `x.append(y)`, of `x = max(x, y)`, and of `if y < x: x = y`."""
    if isinstance(node, ast.AugAssign):
        yield node.target
    elif items := added_to(node):
        yield items
    elif isinstance(node, ast.Assign):
        target, value = node.targets[0], node.value
        tests = [each.test for each in source.ancestors(node) if isinstance(each, ast.If)]
        orders = [each for each in walk(tests) if isinstance(each, ast.Compare) and not isinstance(each.ops[0], ast.Is)]
        for one, other in zip(getattr(target, "elts", [target]), getattr(value, "elts", [value]), strict=False):
            if isinstance(other, ast.Call) and called(other) in ("min", "max"):
                is_best = key_of(one) in (keys := set(map(key_of, other.args))) and None not in keys
            else:
                keys = {key_of(one), key_of(other)}
                is_best = None not in keys and any(keys <= set(map(key_of, ast.walk(each))) for each in orders)
            if is_best:
                yield one


def recomputed_by(node: ast.AST, source: ScriptAnalysis) -> Iterator[ast.expr]:
    """The `x` of `x = 0.9 * x + y`, of `x, n = x + y, 1`, and of `new = self.x + y; self.x = new`."""
    if isinstance(node, ast.Assign):
        for target in getattr(node.targets[0], "elts", node.targets[:1]):
            values = _inputs(node, source) if isinstance(target, ast.Attribute) else [node.value]
            if isinstance(target, ast.Name | ast.Attribute) and any(mentions(each, target) for each in values):
                yield target


def _inputs(statement: ast.Assign, source: ScriptAnalysis) -> list[ast.expr]:
    """The assigned value, and the values of its function's variables that it is computed from."""
    function = source.enclosing(statement, ast.FunctionDef)
    earlier = [each for each in walk(function.body if function else []) if isinstance(each, ast.Assign | ast.AugAssign)]
    values = [statement.value]
    for each in sorted(earlier, key=lambda each: (each.lineno, each.col_offset), reverse=True):
        is_before = (each.lineno, each.col_offset) < (statement.lineno, statement.col_offset)
        if is_before and not set(map(key_of, walk(values))).isdisjoint(assigned(each)):
            values.append(each.value)
    return values


def changed_in_place(node: ast.AST, source: ScriptAnalysis) -> ast.expr | None:
    """The `x` of `x.lerp_(y, 0.1)`, of `x[i] += y`, and of `x[i] = y` unless that fills all of `x` or a cache."""
    match node:
        case ast.Call(ast.Attribute(target, "copy_"), [value, *_]) | ast.Assign([ast.Subscript() as target], value) if (
            _is_whole(target) and _reads_values(value, _container(target))
        ):
            return _container(target)
        case ast.Call(ast.Attribute(target, method)) if method.endswith("_") and not method.startswith("_"):
            if isinstance(target, ast.Call):
                return changed_in_place(target, source)
            return None if _OVERWRITES.fullmatch(method) or _KEEPS_VALUES.fullmatch(method) else _container(target)
        case ast.AugAssign(ast.Subscript() | ast.Attribute(attr="data") as target):
            return _container(target)
        case ast.Assign([ast.Subscript() as target]):
            index = {key_of(each) for each in ast.walk(target.slice)} - {None}
            around = list(source.ancestors(node))
            filled = [each.target for each in around if isinstance(each, ast.For) and not _commits(each)]
            tested = [each.test for each in around if isinstance(each, ast.If)]
            guards = [each for each in walk(tested) if isinstance(each, ast.Subscript | ast.Compare)]
            is_cache = any(
                ast.unparse(each.slice if isinstance(each, ast.Subscript) else each.left) == ast.unparse(target.slice)
                for each in guards
                if isinstance(each, ast.Subscript) or isinstance(each.ops[0], ast.In | ast.NotIn)
            )
            return _container(target) if index - set(map(key_of, walk(filled))) and not is_cache else None
    return None


def overwritten_by(node: ast.AST) -> ast.expr | None:
    """The `x` of `x.zero_()`, of `x.resize_(n).normal_()` and of `x[:] = y`: nothing is left of its values."""
    match node:
        case ast.Expr(call):
            return overwritten_by(call)
        case ast.Call(ast.Attribute(target, method), values) if _OVERWRITES.fullmatch(method):
            while isinstance(target, ast.Call) and _KEEPS_VALUES.fullmatch(called(target)):
                target = getattr(target.func, "value", target.func)
        case ast.Call(ast.Attribute(ast.Call() as inner)):
            return overwritten_by(inner)
        case ast.Assign([ast.Subscript() as target], value):
            values = [value]
        case _:
            return None
    whole = _container(target)
    return whole if _is_whole(target) and not any(_reads_values(each, whole) for each in values) else None


def trigger_of(node: ast.AST, source: ScriptAnalysis) -> ast.Compare | None:
    """The test of `if step == 100: x = y`, given the assignment; None if the `else` sets `x` too.

    A script that resumes at a later step never passes that test.
    """
    branch = source.parent(node)
    if not isinstance(node, ast.Assign) or not isinstance(branch, ast.If) or node not in branch.body:
        return None
    if any(ast.unparse(node.targets[0]) in map(ast.unparse, _stores(each)) for each in branch.orelse):
        return None
    tests = (each for each in ast.walk(branch.test) if isinstance(each, ast.Compare))
    return next(
        (
            each
            for each in tests
            if isinstance(each.ops[0], ast.Eq | ast.In)
            and source.origin(each.left) & (ValueOrigin.STEP | ValueOrigin.EPOCHS)
        ),
        None,
    )


def mentions(node: ast.AST, variable: ast.expr) -> bool:
    """Whether the variable or attribute occurs in the node."""
    text = ast.unparse(variable)
    return any(type(each) is type(variable) and ast.unparse(each) == text for each in ast.walk(node))


def _reads_values(node: ast.AST, variable: ast.expr) -> bool:
    if type(node) is type(variable) and ast.unparse(node) == ast.unparse(variable):
        return True
    if _ONLY_SHAPE.fullmatch(getattr(node, "attr", "") or called(node)):
        return False
    return any(_reads_values(each, variable) for each in ast.iter_child_nodes(node))


def _is_whole(target: ast.expr) -> bool:
    match target:
        case ast.Subscript(inner, ast.Slice(None, None, None) | ast.Constant(builtins.Ellipsis)):
            return _is_whole(inner)
        case ast.Attribute(inner, "data"):
            return _is_whole(inner)
    return isinstance(target, ast.Name | ast.Attribute)


def _container(target: ast.expr) -> ast.expr:
    while isinstance(target, ast.Subscript) or (isinstance(target, ast.Attribute) and target.attr == "data"):
        if isinstance(target, ast.Attribute) and key_of(target.value) == "self":
            break
        target = target.value
    return target


def _commits(loop: ast.For) -> bool:
    return "commit" in map(called, ast.walk(loop))


def _stores(statement: ast.stmt) -> Iterator[ast.AST]:
    return (each for each in ast.walk(statement) if isinstance(getattr(each, "ctx", None), ast.Store))
