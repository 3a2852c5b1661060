"""Finds the script's loops around a `commit()`, and refuses those that a resume would begin again."""

import ast
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from types import FrameType

from phalanx_train.errors import StateError
from phalanx_train.worker.checks.source import ScriptAnalysis, ValueOrigin
from phalanx_train.worker.checks.syntax import called, key_of, targets_in, value_of, walk
from phalanx_train.worker.checks.uses import Uses
from phalanx_train.worker.script_code import stack

LOOP_HEADERS = "`for epoch in state.epochs(N):` and, inside it, `for batch in state.batches(loader):`"
_ENDLESS = 10**8  # a range this long stands for `while True`


@dataclass(frozen=True)
class Loop:
    """A loop of the script's, with an iteration under way.

    Attributes:
        rest: the statements that the iteration may still run, once the `commit()` or the inner loop has returned.
        block_of_call: the statements of the innermost block around the `commit()`.
    """

    frame: FrameType
    node: ast.For | ast.While
    rest: list[tuple[ast.stmt, FrameType]]
    block_of_call: list[ast.stmt]

    @property
    def header(self) -> ast.expr:
        """The iterable of a `for`, or the condition of a `while`."""
        return self.node.iter if isinstance(self.node, ast.For) else self.node.test

    def scope(self, source: ScriptAnalysis) -> ast.FunctionDef | ast.Module:
        """The function or module that contains the loop."""
        return source.enclosing(self.node, ast.FunctionDef) or source.tree(self.frame)

    def __str__(self) -> str:
        header = ast.unparse(self.header)
        text = (
            f"for {ast.unparse(self.node.target)} in {header}" if isinstance(self.node, ast.For) else f"while {header}"
        )
        return f"`{text}` (line {self.node.lineno})"


def loops_around(frame: FrameType, source: ScriptAnalysis, outside: set[ast.AST]) -> list[Loop]:
    """The loops around the frame, innermost first. It omits `outside`, the loops in which the State was made."""
    loops: list[Loop] = []
    rest: list[tuple[ast.stmt, FrameType]] = []
    block_of_call: list[ast.stmt] = []
    for each in filter(source.is_script, stack(frame)):
        for owner, block, index in reversed(list(blocks_at(source.tree(each), each.f_lineno))):
            rest += [(statement, each) for statement in block[index + 1 :]]
            block_of_call = block_of_call or block
            if isinstance(owner, ast.Try) and block is not owner.finalbody:
                rest += [(statement, each) for statement in owner.orelse + owner.finalbody]
            if isinstance(owner, ast.For | ast.While) and block is owner.body and owner not in outside:
                loops.append(Loop(each, owner, rest, block_of_call))
                rest = []
    return loops


def blocks_at(tree: ast.AST, line: int) -> Iterator[tuple[ast.AST, list[ast.stmt], int]]:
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


def check(loops: list[Loop], source: ScriptAnalysis) -> None:
    """Refuse a loop that a resume would begin again."""
    for loop in reversed(loops):
        if not _continues_on_resume(loop, loops, source):
            advice = f"Write {LOOP_HEADERS}; or count steps, with `for step in range(state.step, N):`"
            if source.origin(loop.header) & ValueOrigin.BATCHES:
                advice = "Loop over `state.batches(loader).enumerate()`, and break when the index has reached the limit"
            elif loop is not loops[-1] and not source.origin(loop.header) & ValueOrigin.LOADER:
                advice = "Loop over `state.batches(...)` of it, or call commit() after this loop and not inside it"
            raise StateError(
                f"the loop {loop} would begin again after a resume, over weights that have already had those steps. "
                f"{advice}. If that does no harm, put what it loops over in phalanx.untracked(...)"
            )
    if loops:
        _check_early_end(loops, source)


def _check_early_end(loops: list[Loop], source: ScriptAnalysis) -> None:
    """Refuse a loop that may end early, since a script that resumes in a later loop would enter it again."""
    loop = loops[-1]
    guards = (each.test for each in source.ancestors(loop.node) if isinstance(each, ast.If))
    if ValueOrigin.EPOCHS in source.origin(loop.header) or any(map(source.follows_step, guards)):
        return
    for branch in (each for each in _own_nodes(loop.node) if isinstance(each, ast.If)):
        ends = any(isinstance(each, ast.Break | ast.Return) for each in branch.body)
        is_tested_first = branch.lineno < loop.frame.f_lineno or isinstance(loop.node, ast.While)
        if ends and not (is_tested_first and source.follows_step(branch.test)) and has_next_phase(loops, source):
            raise StateError(
                f"the loop {loop} may end at line {branch.lineno}, and a script that resumes in a later loop would "
                f'enter it again. Loop over `state.epochs(N)`; or put it under `if not progress["done"]:`, set that '
                f"after it, and write phalanx.State(..., progress=progress)"
            )


def _continues_on_resume(loop: Loop, loops: list[Loop], source: ScriptAnalysis) -> bool:
    """Whether a resumed script would continue this loop, and not begin it again."""
    node = loop.node
    exits = [each.test for each in _own_nodes(node) if isinstance(each, ast.If) and leaves(each)]
    if isinstance(node, ast.While):
        tests = [node.test, *exits]
        counted = {key_of(each) for each in walk(tests)} & _counters(node)
        return not counted or any(source.origin(test) & ValueOrigin.RESUMED for test in tests)
    origin = source.origin(node.iter)
    passed = set(
        walk(arg for each in ast.walk(node.iter) if called(each) == "batches" for arg in getattr(each, "args", ()))
    )
    if origin & ValueOrigin.RESUMED and not any(_restarts(each, source) for each in set(ast.walk(node.iter)) - passed):
        return True
    if origin & ValueOrigin.LOADER and source.skips():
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
    if _is_endless_generator(node.iter, loop.frame, source):
        return True
    if called(node.iter) not in ("range", "count", "repeat") or loop is not loops[-1]:
        return False
    assert isinstance(node.iter, ast.Call)
    bounds = set(map(ast.unparse, node.iter.args))
    is_endless = called(node.iter) != "range" or any(_is_huge(each) for each in node.iter.args)
    tests = [each.test for each in ast.walk(node) if isinstance(each, ast.If) and leaves(each)]
    ends = any(
        source.follows_step(test) and (is_endless or bounds & set(map(ast.unparse, ast.walk(test)))) for test in tests
    )
    return ends and not any(Uses(source, loop.frame, node).of(target, node) for target in targets)


def _trains_in_first(node: ast.For, innermost: Loop, source: ScriptAnalysis) -> bool:
    """Whether it is `for phase in ("train", "val"):`, with the commit under `if phase == "train":`."""
    if not isinstance(node.iter, ast.List | ast.Tuple) or not node.iter.elts:
        return False
    first = f"{ast.unparse(node.target)} == {ast.unparse(node.iter.elts[0])}"
    path = [innermost.block_of_call[0], *source.ancestors(innermost.block_of_call[0])]
    return any(
        isinstance(outer, ast.If) and ast.unparse(outer.test) == first and inner in outer.body
        for inner, outer in itertools.pairwise(path)
    )


def _restarts(part: ast.AST, source: ScriptAnalysis) -> bool:
    """Whether this joins an iterable that resumes with one that does not, as `zip(range(100), batches)` does."""
    if not isinstance(part, ast.Call) or not part.args:
        return False
    if called(part) == "islice":  # it would take as many again
        return not any(source.follows_step(each) for each in part.args[1:])
    parts = {"zip": part.args, "enumerate": part.args[:1]}.get(called(part), [])
    lost = {called(each) for each in parts if not source.origin(each) & ValueOrigin.RESUMED} - {"count", "repeat"}
    if "range" in lost and not any(source.origin(each) & ValueOrigin.STEP for each in parts):
        return True
    return bool(lost - {"range"}) and not source.skips()


def _is_endless_generator(iterable: ast.expr, frame: FrameType, source: ScriptAnalysis) -> bool:
    """Whether it is a generator of the script's, or a loader of one, with no position: `while True: yield ...`."""
    name, kind = called(iterable), type(getattr(value_of(iterable, frame), "dataset", None)).__name__
    for function in ast.walk(source.tree(frame)):
        owner = getattr(source.parent(function), "name", None)
        if isinstance(function, ast.FunctionDef) and (
            function.name == name or (function.name, owner) == ("__iter__", kind)
        ):
            inside = set(map(type, ast.walk(function)))
            return ast.While in inside and not inside & {ast.For, ast.AugAssign, ast.YieldFrom}
    return False


def _counters(node: ast.AST) -> set[str]:
    added = (each for each in ast.walk(node) if isinstance(each, ast.AugAssign))
    return {
        key
        for each in added
        if isinstance(each.value, ast.Constant) or called(each.value) in ("len", "numel")
        for key in targets_in(each.target)
    }


def _own_nodes(loop: ast.For | ast.While) -> Iterator[ast.AST]:
    """The nodes of the loop's body, without those inside an inner loop."""
    pending: list[ast.AST] = list(loop.body)
    while pending:
        yield (node := pending.pop())
        pending += [] if isinstance(node, ast.For | ast.While) else ast.iter_child_nodes(node)


def has_next_phase(loops: list[Loop], source: ScriptAnalysis) -> bool:
    """Whether the outermost loop is followed by another that commits, or by another call of a function that does."""
    frames = list(filter(source.is_script, stack(loops[-1].frame)))
    trainers = {each.f_code for each in (*frames, *(loop.frame for loop in loops))}
    for frame in frames:
        blocks = blocks_at(source.tree(frame), frame.f_lineno)
        for node in walk(each for _, block, index in blocks for each in block[index + 1 :]):
            if isinstance(node, ast.For | ast.While) and "commit" in map(called, ast.walk(node)):
                return True
            if isinstance(node, ast.Call) and getattr(value_of(node.func, frame), "__code__", None) in trainers:
                return True
    return False


def has_break(loop: Loop) -> bool:
    """Whether the loop has a `break` of its own."""
    return any(isinstance(each, ast.Break) for each in _own_nodes(loop.node))


def leaves(branch: ast.If) -> bool:
    """Whether the branch's body has a `break`, a `return` or a call of `exit`."""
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
