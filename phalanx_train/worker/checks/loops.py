"""The script's loops around a `commit()`, and the refusal of those that a resumed script would not go on with."""

import ast
import itertools
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from types import FrameType

import numpy as np
import torch

from phalanx_train.errors import StateError
from phalanx_train.worker.checks.source import (
    Origin,
    Source,
    called,
    key_of,
    stack,
    targets_in,
    value_of,
    walk,
)
from phalanx_train.worker.checks.uses import Uses, added_to, assigned, is_phase, keeps_weights, updated_by

HEADERS = "`for epoch in state.epochs(N):` and, inside it, `for batch in state.batches(loader):`"
_BACKWARDS = (ast.Assign, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_ENDLESS = 10**8  # a range this long stands for `while True`


@dataclass(frozen=True)
class Loop:
    """A loop whose iteration is under way.

    Attributes:
        rest: what the iteration may still run, once the `commit()` or the inner loop has returned.
        beside: the statements of the block that makes that call.
    """

    frame: FrameType
    node: ast.For | ast.While
    rest: list[tuple[ast.stmt, FrameType]]
    beside: list[ast.stmt]

    @property
    def header(self) -> ast.expr:
        return self.node.iter if isinstance(self.node, ast.For) else self.node.test

    def __str__(self) -> str:
        header = ast.unparse(self.header)
        text = (
            f"for {ast.unparse(self.node.target)} in {header}" if isinstance(self.node, ast.For) else f"while {header}"
        )
        return f"`{text}` (line {self.node.lineno})"


def loops_around(frame: FrameType, source: Source, outside: set[ast.AST]) -> list[Loop]:
    """Innermost first. `outside` are the loops in which the State was made, which are no part of its run."""
    loops: list[Loop] = []
    rest: list[tuple[ast.stmt, FrameType]] = []
    beside: list[ast.stmt] = []
    for each in filter(source.is_script, stack(frame)):
        for owner, block, index in reversed(list(_blocks_at(source.tree(each), each.f_lineno))):
            rest += [(statement, each) for statement in block[index + 1 :]]
            beside = beside or block
            if isinstance(owner, ast.Try) and block is not owner.finalbody:
                rest += [(statement, each) for statement in owner.orelse + owner.finalbody]
            if isinstance(owner, ast.For | ast.While) and block is owner.body and owner not in outside:
                loops.append(Loop(each, owner, rest, beside))
                rest = []
    return loops


def _blocks_at(tree: ast.AST, line: int) -> Iterator[tuple[ast.AST, list[ast.stmt], int]]:
    """Within the innermost function, outermost first: each block that holds the line, its owner, and where."""
    found: list[tuple[ast.AST, list[ast.stmt], int]] = []
    owners = [tree]
    while owners:
        owner = owners.pop()
        owners += getattr(owner, "handlers", []) + getattr(owner, "cases", [])
        for block in (getattr(owner, field, []) for field in ("body", "orelse", "finalbody")):
            for index, statement in enumerate(block):
                if statement.lineno <= line <= statement.end_lineno:
                    found = [] if isinstance(owner, ast.FunctionDef | ast.AsyncFunctionDef) else found
                    found.append((owner, block, index))
                    owners = [statement]
                    break
    yield from found


def check(loops: list[Loop], source: Source) -> bool:
    """Refuse what a resume would begin again.

    Returns whether the script counts batches modulo something, so that it can resume only at an optimizer's step.
    """
    for loop in reversed(loops):
        if not _goes_on(loop, loops, source):
            mend = f"Write {HEADERS}; or count steps, with `for step in range(state.step, N):`"
            if source.origin(loop.header) & Origin.BATCHES:
                mend = "Loop over `state.batches(loader).enumerate()`, and break when the index has reached the limit"
            elif loop is not loops[-1] and not source.origin(loop.header) & Origin.LOADER:
                mend = "Loop over `state.batches(...)` of it, or call commit() after this loop and not inside it"
            raise StateError(
                f"the loop {loop} would begin again after a resume, over weights that have already had those steps. "
                f"{mend}. If that does no harm, put what it loops over in phalanx.untracked(...)"
            )
    in_phase = False
    for loop in loops:
        variables = [(*each, None) for each in (*_indices(loop, source), *_carried(loop, source))]
        for variable, problem, item in (*variables, *_carried_items(loop, source)):
            uses = Uses(source, loop.frame, loops[-1].node).of(variable, loop.node, item)
            in_phase |= bool(uses)
            if not all(is_phase(use, source) for use in uses):
                raise StateError(problem)
    if loops:
        _check_kept_weights(loops[-1], source)
    return in_phase


def _goes_on(loop: Loop, loops: list[Loop], source: Source) -> bool:
    node = loop.node
    exits = [each.test for each in _own(node) if isinstance(each, ast.If) and _leaves(each)]
    if isinstance(node, ast.While):
        tests = [node.test, *exits]
        counted = {key_of(each) for each in walk(tests)} & _counters(node)
        return not counted or any(source.origin(test) & Origin.RESUMED for test in tests)
    origin = source.origin(node.iter)
    passed = set(
        walk(arg for each in ast.walk(node.iter) if called(each) == "batches" for arg in getattr(each, "args", ()))
    )
    if origin & Origin.RESUMED and not any(_restarts(each, source) for each in set(ast.walk(node.iter)) - passed):
        return True
    if origin & Origin.LOADER and source.skips():
        return True
    if _trains_in_first(node, loops[0], source):
        return True
    targets = set(targets_in(node.target))
    for guard in ast.walk(node):
        if isinstance(guard, ast.If) and {key_of(each) for each in ast.walk(guard.test)} & (targets | _counters(node)):
            holds_the_step = guard.end_lineno == node.end_lineno and source.follows_step(guard.test)
            if source.is_skip(guard) or (holds_the_step and _is_lower_bound(guard.test, targets)):
                return True
    # Otherwise it must be a `while` in all but name: its values mean nothing, and the step says when it is over.
    if _draws_for_ever(node.iter, loop.frame, source):
        return True
    if called(node.iter) not in ("range", "count", "repeat") or loop is not loops[-1]:
        return False
    assert isinstance(node.iter, ast.Call)
    bounds = set(map(ast.unparse, node.iter.args))
    is_endless = called(node.iter) != "range" or any(_is_huge(each) for each in node.iter.args)
    tests = [each.test for each in ast.walk(node) if isinstance(each, ast.If) and _leaves(each)]
    ends = any(
        source.follows_step(test) and (is_endless or bounds & set(map(ast.unparse, ast.walk(test)))) for test in tests
    )
    return ends and not any(Uses(source, loop.frame, node).of(target, node) for target in targets)


def _trains_in_first(node: ast.For, innermost: Loop, source: Source) -> bool:
    """Whether it is `for phase in ("train", "val"):`, with the commit under `if phase == "train":`."""
    if not isinstance(node.iter, ast.List | ast.Tuple) or not node.iter.elts:
        return False
    first = f"{ast.unparse(node.target)} == {ast.unparse(node.iter.elts[0])}"
    path = [innermost.beside[0], *source.ancestors(innermost.beside[0])]
    return any(
        isinstance(outer, ast.If) and ast.unparse(outer.test) == first and inner in outer.body
        for inner, outer in itertools.pairwise(path)
    )


def _restarts(part: ast.AST, source: Source) -> bool:
    """Whether this joins something that goes on with something that does not, as `zip(range(100), batches)` does."""
    if not isinstance(part, ast.Call) or not part.args:
        return False
    if called(part) == "islice":  # it would take as many again
        return not any(source.follows_step(each) for each in part.args[1:])
    parts = {"zip": part.args, "enumerate": part.args[:1]}.get(called(part), [])
    lost = {called(each) for each in parts if not source.origin(each) & Origin.RESUMED} - {"count", "repeat"}
    if "range" in lost and not any(source.origin(each) & Origin.STEP for each in parts):
        return True
    return bool(lost - {"range"}) and not source.skips()


def _draws_for_ever(iterable: ast.expr, frame: FrameType, source: Source) -> bool:
    """Whether it is a generator of the script's, or a loader of one, that keeps no place: `while True: yield ...`."""
    name, kind = called(iterable), type(getattr(value_of(iterable, frame), "dataset", None)).__name__
    for function in ast.walk(source.tree(frame)):
        owner = getattr(source.parent(function), "name", None)
        if isinstance(function, ast.FunctionDef) and (
            function.name == name or (function.name, owner) == ("__iter__", kind)
        ):
            inside = set(map(type, ast.walk(function)))
            return ast.While in inside and not inside & {ast.For, ast.AugAssign, ast.YieldFrom}
    return False


def _indices(loop: Loop, source: Source) -> Iterator[tuple[str, str]]:
    """The index of Python's own `enumerate` begins at 0 in a resumed pass."""
    node = loop.node
    if isinstance(node, ast.For) and isinstance(node.target, ast.Tuple):
        for each in ast.walk(node.iter):
            if isinstance(each, ast.Call) and isinstance(each.func, ast.Name) and each.func.id == "enumerate":
                starts = [*each.args[1:], *each.keywords]
                resumes = each.args and source.origin(each.args[0]) & Origin.RESUMED
                if resumes and not any(source.origin(start) & Origin.RESUMED for start in starts):
                    index = ast.unparse(node.target.elts[0])
                    problem = (
                        f"`{index}` in {loop} would count from 0 again after a resume in mid-pass. Write "
                        f"`for {ast.unparse(node.target)} in state.batches(loader).enumerate():`, or use state.step"
                    )
                    yield index, problem


def _carried(loop: Loop, source: Source) -> Iterator[tuple[str, str]]:
    """The numbers, tensors and growing lists that one iteration leaves for the next, and that nothing saves."""
    first: dict[str, ast.Name] = {}
    for each_name in _names_in_order(loop.node.body):
        first.setdefault(each_name.id, each_name)
    stores = [each for each in walk(loop.node.body) if isinstance(each, ast.Assign | ast.AugAssign)]
    grown = [items.id for each in walk(loop.node.body) if isinstance(items := added_to(each), ast.Name)]
    for variable in dict.fromkeys([*(key for each in stores for key in assigned(each)), *grown]):
        name = first.get(variable)
        if not name or variable in targets_in(getattr(loop.node, "target", loop.node)):
            continue
        is_read = isinstance(name.ctx, ast.Load) or isinstance(source.parent(name), ast.AugAssign)
        value = value_of(name, loop.frame)
        kinds = (int, float, torch.Tensor, np.ndarray, np.number, *((list, deque) if variable in grown else ()))
        is_data = isinstance(value, kinds) and not isinstance(value, bool | torch.nn.Parameter)
        mine = [each for each in stores if variable in assigned(each)]
        is_data |= value is None and any(any(updated_by(each, source)) for each in mine)  # no best score yet
        is_reset = bool({f"{variable}.clear()", f"del {variable}[:]"} & set(map(ast.unparse, loop.beside))) or any(
            each in loop.beside and isinstance(each, ast.Assign) and _is_fresh(each) for each in mine
        )
        is_time = any(called(each.value) in ("time", "monotonic", "perf_counter") for each in mine)
        if is_read and is_data and not (is_reset or is_time or source.is_saved(value) or _resumes(name, loop, source)):
            problem = (
                f"`{variable}` is carried from one iteration of {loop} to the next, and a resume would lose it. Use "
                f'state.step, or keep it in a dict: `progress = {{"{variable}": ...}}` and phalanx.State(..., '
                f"progress=progress). If it may be lost, begin it with `{variable} = phalanx.untracked(...)`"
            )
            yield variable, problem


def _carried_items(loop: Loop, source: Source) -> Iterator[tuple[str, str, str]]:
    """The same, in a dict that was not given to State."""
    nodes = list(walk(loop.node.body))
    remade = {key for each in nodes for key in assigned(each)}
    for target in (target for each in nodes for target in updated_by(each, source)):
        match target:
            case ast.Subscript(ast.Name(variable) as name, ast.Constant() as item) if variable not in remade:
                value = value_of(name, loop.frame)
                if isinstance(value, dict) and "params" not in value and not source.is_saved(value):
                    problem = (
                        f"`{ast.unparse(target)}` is carried from one iteration of {loop} to the next, and a resume "
                        f"would lose it. Write phalanx.State(..., {variable}={variable}); or, if it may be lost, "
                        f"phalanx.untracked({variable})"
                    )
                    if variable not in targets_in(getattr(loop.node, "target", name.ctx)) and not _resumes(
                        name, loop, source
                    ):
                        yield variable, problem, ast.unparse(item)


def _check_kept_weights(loop: Loop, source: Source) -> None:
    """The best weights so far, which the script takes up after its loop."""
    scope = source.enclosing(loop.node, ast.FunctionDef) or source.tree(loop.frame)
    names = (each for each in ast.walk(scope) if isinstance(each, ast.Name))
    later = {each.id for each in names if each.lineno > (loop.node.end_lineno or 0)}
    for each in walk(loop.node.body):
        if isinstance(each, ast.Assign) and isinstance(source.parent(each), ast.If) and keeps_weights(each):
            for variable in later.intersection(assigned(each)):
                if not source.origin(ast.Name(variable)) & Origin.SAVED:
                    raise StateError(
                        f"`{variable}` keeps weights for after {loop}, and a resume would lose them. Keep it in a "
                        f'dict: `progress = {{"{variable}": None}}` and phalanx.State(..., progress=progress). If it '
                        f"may be lost, begin it with `{variable} = phalanx.untracked(None)`"
                    )


def _resumes(name: ast.Name, loop: Loop, source: Source) -> bool:
    """Whether its value on entering the loop follows the checkpoint. Within a pass, the epoch is too little."""
    enough = Origin.STEP | Origin.SAVED if source.origin(loop.header) & Origin.BATCHES else Origin.RESUMED
    scope = source.enclosing(loop.node, ast.FunctionDef) or source.tree(loop.frame)
    starts = [
        each
        for each in ast.walk(scope)
        if isinstance(each, ast.Assign | ast.AnnAssign) and name.id in assigned(each) and each.lineno < loop.node.lineno
    ]
    return (
        any(source.origin(each.value or each) & enough for each in starts)
        if starts
        else bool(source.origin(name) & enough)
    )


def _names_in_order(nodes: list[ast.stmt] | list[ast.AST]) -> Iterator[ast.Name]:
    """As they are evaluated: an assignment's value before its target, a comprehension's `for` before its item."""
    for node in nodes:
        if isinstance(node, ast.Name):
            yield node
        children = list(ast.iter_child_nodes(node))
        yield from _names_in_order(children[::-1] if isinstance(node, _BACKWARDS) else children)


def _is_fresh(statement: ast.Assign) -> bool:
    values = statement.value.elts if isinstance(statement.value, ast.Tuple) else [statement.value]
    return all(isinstance(each, ast.Constant | ast.List) or called(each).startswith("zero") for each in values)


def _counters(node: ast.AST) -> set[str]:
    added = (each for each in ast.walk(node) if isinstance(each, ast.AugAssign))
    return {
        key
        for each in added
        if isinstance(each.value, ast.Constant) or called(each.value) in ("len", "numel")
        for key in targets_in(each.target)
    }


def _own(loop: ast.For | ast.While) -> Iterator[ast.AST]:
    """All that is in its body, but for what is in an inner loop."""
    pending: list[ast.AST] = list(loop.body)
    while pending:
        yield (node := pending.pop())
        pending += [] if isinstance(node, ast.For | ast.While) else ast.iter_child_nodes(node)


def _leaves(branch: ast.If) -> bool:
    return any(isinstance(each, ast.Break | ast.Return) or called(each) == "exit" for each in walk(branch.body))


def _is_lower_bound(test: ast.expr, variables: set[str]) -> bool:
    return (
        isinstance(test, ast.Compare) and isinstance(test.ops[0], ast.Gt | ast.GtE) and key_of(test.left) in variables
    )


def _is_huge(bound: ast.expr) -> bool:
    match bound:
        case ast.Constant(int() | float() as number):
            return number >= _ENDLESS
        case ast.BinOp(ast.Constant(int() as base), ast.Pow(), ast.Constant(int() as power)):
            return bool(base ** min(power, 64) >= _ENDLESS)
        case ast.Call(ast.Name("int"), [number]):
            return _is_huge(number)
    return key_of(bound) == ".maxsize"
