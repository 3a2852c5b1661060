"""Refuses code between the State and the training loop that a resume would run over what it has just restored."""

import ast
from collections.abc import Iterator, Mapping
from types import CodeType, FrameType
from typing import Any

from phalanx_train.errors import StateError
from phalanx_train.worker.checks.loops import Loop, blocks_at
from phalanx_train.worker.checks.random_calls import RandomCalls, plain_statements
from phalanx_train.worker.checks.source import (
    ScriptAnalysis,
    ValueOrigin,
    called,
    is_logging,
    key_of,
    stack,
    targets_in,
    value_of,
    walk,
)
from phalanx_train.worker.checks.updates import added_to

_FIX = "Move that line before the State is made"


class BeforeLoop:
    """The plain statements that run after the State's, up to its first loop. Those under an `if` are left alone."""

    def __init__(self, makers: list[FrameType], source: ScriptAnalysis, generators: Mapping[str, Any]) -> None:
        """`makers` are the script's frames as it makes the State, and `generators` the script's own that are saved."""
        self._source, self._random = source, RandomCalls(source, generators)
        self._made_at = [(each.f_code, each.f_lineno) for each in reversed(makers)]
        after = [(frame, list(_after(source.tree(frame), frame.f_lineno))) for frame in makers]
        self._after: list[ast.stmt] | None = [each for _, statements in after for each in statements]
        # A function that makes the State may have returned by the first commit, so its variables are looked up now.
        self._saved = {each for frame, statements in after for each in self._saved_targets(statements, frame)}
        self._suspects: dict[str, str] = {}  # by generator: the refusal, if training turns out to draw from it
        self._states: dict[str, str] = {}  # of those generators, as they were at the first check

    def check(self, loops: list[Loop]) -> None:
        """Refuse what matters to these loops. A seed does once training is seen to draw from its generator."""
        if loops and self._after is not None:
            statements, self._after = list(self._statements(self._after, loops[-1])), None
            self._check_first_values(statements, loops)
            self._check_random_calls(statements, loops[-1])
        for name, state in self._random.states(self._suspects).items():
            if self._states.setdefault(name, state) != state:
                raise StateError(self._suspects[name])

    def _statements(self, after: list[ast.stmt], loop: Loop) -> Iterator[ast.stmt]:
        """Those that have run since the State was made, in their order, up to any earlier training."""
        source = self._source
        frames = list(filter(source.is_script, stack(loop.frame)))[::-1]
        lines = [frame.f_lineno for frame in frames[:-1]] + [loop.node.lineno]
        shared = _last_shared(self._made_at, [(frame.f_code, line) for frame, line in zip(frames, lines, strict=True)])
        for frame, (_, made) in zip(frames[:shared], self._made_at, strict=False):  # they have yet to go on
            to_come = set(_after(source.tree(frame), made))
            after = [each for each in after if each not in to_come]
        found = []
        for depth, (frame, line) in list(enumerate(zip(frames, lines, strict=True)))[shared:]:
            before = list(_before(source.tree(frame), line))
            if depth == shared:
                own = set(_after(source.tree(frame), self._made_at[depth][1]))
                found = [each for each in after if each not in own or each.lineno < line]
            else:
                found += before
            self._saved.update(self._saved_targets(before, frame))
        for statement in found:
            if "commit" in map(called, source.reached_from([statement])):
                return
            is_simple = isinstance(statement, ast.Assign | ast.AnnAssign | ast.Expr) and statement.value
            if is_simple or isinstance(statement, ast.With):  # that is `fork_rng`, which puts back only torch's
                yield statement

    def _saved_targets(self, statements: list[ast.stmt], frame: FrameType) -> Iterator[ast.expr]:
        """The items and attributes in State that the statements set."""
        for target in (each for statement in statements for each in _targets(statement)):
            if isinstance(target, ast.Subscript | ast.Attribute):
                holder = value_of(target.value, frame)
                if (isinstance(holder, dict) or self._source.is_own_object(holder)) and self._source.is_trained(holder):
                    yield target

    def _check_first_values(self, statements: list[ast.stmt], loops: list[Loop]) -> None:
        for statement in statements:
            for target in filter(self._saved.__contains__, _targets(statement)):
                value = getattr(statement, "value", statement)
                is_resumed = ValueOrigin.STEP in self._source.origin(value)
                is_resumed |= not {".step", ".restored", key_of(target)}.isdisjoint(map(key_of, ast.walk(value)))
                if not is_resumed and self._is_carried(target, loops):
                    raise StateError(
                        f"`{ast.unparse(target)}` is set at line {target.lineno}, after the State has restored it, so "
                        f"a resume would lose its value. {_FIX}, or put it under `if not state.restored:`"
                    )

    def _is_carried(self, target: ast.expr, loops: list[Loop]) -> bool:
        """Whether training changes the value, and may read it before it has set it."""
        text, source = ast.unparse(target), self._source
        nodes = source.reached_from(loops[-1].node.body)
        same = [each for each in nodes if type(each) is type(target) and ast.unparse(each) == text]
        parents = list(map(source.parent, same))
        is_updated = any(isinstance(each, ast.AugAssign) and each.target in same for each in parents)
        is_grown = any(added_to(source.parent(each) or each) in same for each in parents if each)
        loads = {each for each in same if isinstance(getattr(each, "ctx", None), ast.Load)}
        step = loops[0].node.body
        first = next((index for index, each in enumerate(step) if set(_targets(each)) & set(same)), len(step))
        is_set_first = loads <= set(walk(step[first + 1 :]))
        return is_updated or is_grown or (len(loads) < len(same) and not is_set_first)

    def _check_random_calls(self, statements: list[ast.stmt], loop: Loop) -> None:
        seeded: set[str] = set()  # what is drawn after a seed is the same in a resume
        trained = self._source.reached_from(loop.node.body)
        for statement in statements:
            is_guarded = ".restored" in map(key_of, ast.walk(statement))  # then any condition may be the guard
            for name, call in self._random.seeds([statement], loop.frame, for_certain=is_guarded).items():
                seeded.add(name)
                self._suspects[name] = (
                    f"`{ast.unparse(call.func)}` is called at line {call.lineno}, after the State has restored the "
                    f"random state, so a resume would repeat the first steps' draws. {_FIX}"
                )
            for name, call in self._random.draws(statement, loop.frame, for_certain=is_guarded):
                if name in seeded or not _targets(statement) or self._is_replaced(statement, trained):
                    continue
                refusal = (
                    f"`{ast.unparse(call.func)}` draws at line {call.lineno}, after the State has restored the random "
                    f"state, so a resume would draw other numbers. {_FIX}"
                )
                if not self._is_only_logged(statement):
                    raise StateError(refusal)
                self._suspects.setdefault(name, refusal)
        for name in self._random.seeds(loop.node.body, loop.frame, for_certain=True):
            self._suspects.pop(name, None)

    def _is_replaced(self, statement: ast.stmt, trained: set[ast.AST]) -> bool:
        """Whether training sets the same variable, which is then a batch that is drawn one step ahead."""
        source, keys = self._source, _keys(statement)
        scope = source.enclosing(statement, ast.FunctionDef)
        named = (each for each in trained if key_of(each) in keys)
        stores = (each for each in named if isinstance(getattr(each, "ctx", None), ast.Store))
        return any(type(each) is not ast.Name or source.enclosing(each, ast.FunctionDef) is scope for each in stores)

    def _is_only_logged(self, statement: ast.stmt) -> bool:
        source, keys = self._source, _keys(statement)
        reads = (each for each in source.nodes() if isinstance(getattr(each, "ctx", None), ast.Load))
        return all(any(map(is_logging, source.ancestors(each))) for each in reads if key_of(each) in keys)


def _last_shared(made_at: list[tuple[CodeType, int]], now: list[tuple[CodeType, int]]) -> int:
    """The depth of the innermost frame that has run since before the State was made, given two stacks' lines."""
    depth = 0
    while made_at[depth] == now[depth] and depth + 1 < min(len(made_at), len(now)):
        if made_at[depth + 1][0] is not now[depth + 1][0]:
            break
        depth += 1
    return depth


def _after(tree: ast.Module, line: int) -> Iterator[ast.stmt]:
    """The statements that follow a line in its function."""
    for _, block, index in reversed(list(blocks_at(tree, line))):
        yield from plain_statements(block[index + 1 :])


def _before(tree: ast.Module, line: int) -> Iterator[ast.stmt]:
    """The statements that precede a line in its function."""
    for _, block, index in blocks_at(tree, line):
        yield from plain_statements(block[:index])


def _targets(statement: ast.stmt) -> list[ast.expr]:
    if isinstance(statement, ast.AnnAssign):
        return [statement.target]
    return getattr(statement.targets[0], "elts", statement.targets) if isinstance(statement, ast.Assign) else []


def _keys(statement: ast.stmt) -> set[str]:
    return {key for target in _targets(statement) for key in targets_in(target)}
