"""Finds the variables that a loop sets, and that a resumed script would read before any iteration had set them."""

import ast
import functools
import math

from phalanx_train.errors import StateError
from phalanx_train.worker import resets
from phalanx_train.worker.checks.loops import Loop, has_next_phase
from phalanx_train.worker.checks.source import ScriptAnalysis, ValueOrigin
from phalanx_train.worker.checks.syntax import UNKNOWN, key_of, names_in_order, value_of, walk
from phalanx_train.worker.checks.updates import assigned, trigger_of


def check(loops: list[Loop], source: ScriptAnalysis) -> None:
    """Refuse a variable that would be unset after a resume, wherever the snapshot were taken."""
    for loop in loops:
        _check_unset(loop, source)
    if loops:
        _check_next_phase(loops, source)


def is_read_after(loop: Loop, source: ScriptAnalysis) -> bool:
    """Whether the code after the loop reads a variable that only an iteration gives its value, as `loss`."""
    read = _read_after(loop.node, loop.scope(source))
    return not all(source.is_saved(value_of(ast.Name(each), loop.frame)) for each in read)


@functools.cache
def _read_after(loop: ast.For | ast.While, scope: ast.AST) -> frozenset[str]:
    """The variables that the loop sets and that later code reads, itself or in a function of the scope."""
    made, end = set(_stored_in(loop)), loop.end_lineno or 0
    for node in ast.walk(loop):
        match node:
            case ast.Call(ast.Attribute(target, "append" | "extend" | "update" | "add")) | ast.AugAssign(target):
                made.add(key_of(target) or "")
        if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Attribute):
            made.add(key_of(node.target.value) or "")  # its methods may read it
    nodes = list(ast.walk(scope))
    updated = {each.target for each in nodes if isinstance(each, ast.AugAssign)}
    branches = [each for each in nodes if isinstance(each, ast.If) and each.lineno > end]
    functions = {each.name: each for each in nodes if isinstance(each, ast.FunctionDef) and each is not scope}
    read = {key_of(each) or "" for each in nodes if isinstance(each, ast.Attribute) and each.lineno > end}
    set_until: dict[str, float] = {}  # the last line at which the code after the loop is sure to have set it
    for each in (each for each in names_in_order([scope]) if each.lineno > end):
        if isinstance(each.ctx, ast.Load) or each in updated:
            free = _free_in(functions[each.id]) if each.id in functions else ()
            read |= {name for name in (each.id, *free) if set_until.get(name, 0) < each.lineno}
        else:
            ends = (one.end_lineno or 0 for one in branches if one.lineno <= each.lineno <= (one.end_lineno or 0))
            set_until[each.id] = max(set_until.get(each.id, 0), min(ends, default=math.inf))
    return frozenset(read & made)


resets.register(_read_after.cache_clear)


def _stored_in(node: ast.AST) -> list[str]:
    """The variables that the node sets, once for each time that it does."""
    names = [each.id for each in ast.walk(node) if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store)]
    return names + [each.arg for each in ast.walk(node) if isinstance(each, ast.arg)]


def _free_in(function: ast.FunctionDef) -> set[str]:
    return {each.id for each in ast.walk(function) if isinstance(each, ast.Name)} - set(_stored_in(function))


def _is_unset_before(variable: str, loop: Loop, source: ScriptAnalysis) -> bool:
    scope = loop.scope(source)
    earlier = (
        each
        for each in ast.walk(scope)
        if isinstance(each, ast.Name | ast.arg | ast.Global | ast.Nonlocal)
        and each.lineno < loop.node.lineno
        and source.enclosing(each, ast.FunctionDef) in (scope, None)
    )
    return not any(variable in (getattr(each, "names", None) or _stored_in(each)) for each in earlier)


def _check_next_phase(loops: list[Loop], source: ScriptAnalysis) -> None:
    """Refuse a variable that only this loop sets, and that a script which resumes in a later loop would read."""
    loop = loops[-1]
    read = _read_after(loop.node, loop.scope(source)).intersection(_stored_in(loop.node))
    unset = sorted(each for each in read if _is_unset_before(each, loop, source))
    if unset and has_next_phase(loops, source):
        raise StateError(
            f"`{unset[0]}` is set only in {loop}, which a script that resumes in a later loop would pass over, and "
            f"is read after it. Give it a value before the loop, such as `{unset[0]} = math.nan`"
        )


def _check_unset(loop: Loop, source: ScriptAnalysis) -> None:
    """Refuse a variable that is first set by `if step % 100 == 0:`, and read at other steps, if only for a log."""
    stored = _stored_in(loop.node)
    triggers: dict[str, list[ast.Compare]] = {}
    for store in walk(loop.node.body):
        if (trigger := trigger_of(store, source)) and isinstance(branch := source.parent(store), ast.If):
            tests = (each for each in ast.walk(branch.test) if isinstance(each, ast.Compare))
            may_be_first = any(
                source.origin(each.comparators[0]) & (ValueOrigin.STEP | ValueOrigin.EPOCHS) for each in tests
            )
            for variable in () if may_be_first else assigned(store):
                triggers.setdefault(variable, []).append(trigger)
    for use in (each for each in walk(loop.node.body) if isinstance(each, ast.Name) and each.id in triggers):
        guards = list(walk(each.test for each in source.ancestors(use) if isinstance(each, ast.If | ast.IfExp)))
        is_rare = len(triggers[use.id]) == stored.count(use.id) and value_of(use, loop.frame) is not UNKNOWN
        is_guarded = any(_holds_under(each, guards, loop) for each in triggers[use.id])
        if is_rare and not is_guarded and _is_unset_before(use.id, loop, source):
            raise StateError(
                f"`{use.id}` is set only where `{ast.unparse(triggers[use.id][0])}`, so a script that resumes "
                f"elsewhere would lack it at line {use.lineno}. Give it a value before the loop, such as "
                f"`{use.id} = math.nan`"
            )


def _holds_under(trigger: ast.Compare, guards: list[ast.AST], loop: Loop) -> bool:
    """Whether the guards imply the trigger, as `step % 10 == 0` does `step % 5 == 0`. An unknown period counts as 1."""

    def period(node: ast.AST) -> int:
        if not (isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mod)):
            return 0
        value = node.right.value if isinstance(node.right, ast.Constant) else value_of(node.right, loop.frame)
        return value if isinstance(value, int) else 1

    if every := period(trigger.left):
        return any(each % every == 0 for each in (1, *map(period, guards)) if each)
    return ast.unparse(trigger) in map(ast.unparse, guards)
