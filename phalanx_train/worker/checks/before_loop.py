"""Refuses code between the State and the training loop that a resume would run over what it has just restored."""

import ast
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from types import CodeType, FrameType
from typing import Any, NamedTuple

from phalanx_train.errors import StateError
from phalanx_train.worker.checks.calls import CallOrder
from phalanx_train.worker.checks.loops import Loop, blocks_at
from phalanx_train.worker.checks.random_calls import RandomCalls
from phalanx_train.worker.checks.scopes import Call, Scope
from phalanx_train.worker.checks.source import ScriptAnalysis, ValueOrigin
from phalanx_train.worker.checks.syntax import UNKNOWN, called, is_logging, key_of, targets_in, value_of, walk
from phalanx_train.worker.checks.updates import added_to
from phalanx_train.worker.contents.holdings import SCALARS
from phalanx_train.worker.script_code import stack

_FIX = "Move that line before the State is made"


class _Suspect(NamedTuple):
    """What has been done to a generator, and is refused if training turns out to draw from it."""

    refusal: str
    is_seed: bool  # what is drawn after a seed is the same in a resume
    is_certain: bool  # it is under no condition that is not known


class _Kept(NamedTuple):
    """A generator's state that the script has got, and may put back."""

    suspect: _Suspect | None  # as it was then
    is_certain: bool


class BeforeLoop:
    """The statements that run after the State's, up to its first loop."""

    def __init__(self, makers: list[FrameType], source: ScriptAnalysis, generators: Mapping[str, Any]) -> None:
        """`makers` are the script's frames as it makes the State, and `generators` the script's own that are saved."""
        self._source, self._random = source, RandomCalls(generators)
        self._made_at = [(each.f_code, each.f_lineno) for each in reversed(makers)]
        after = [(frame, list(_after(source.tree(frame), frame))) for frame in makers]
        self._after: list[list[ast.stmt]] | None = [statements for _, statements in after]  # innermost first
        # A function that makes the State may have returned by the first commit, so its variables are looked up now.
        self._scalars = [_scalars(frame, statements) for frame, statements in after]
        self._saved = {each for frame, statements in after for each in self._saved_targets(statements, frame)}
        self._suspects: dict[str, _Suspect] = {}  # by generator
        self._states: dict[str, str] = {}  # of those generators, as they were at the first check

    def check(self, loops: list[Loop]) -> None:
        """Refuse what matters to these loops. A seed does once training is seen to draw from its generator."""
        if loops and self._after is not None:
            blocks, self._after = list(self._blocks(self._after, loops[-1])), None
            statements, calls = self._up_to_training(blocks)
            self._check_first_values(statements, loops)
            self._check_random_calls(calls, loops)
        for name, state in self._random.states(self._suspects).items():
            if self._states.setdefault(name, state) != state:
                raise StateError(self._suspects[name].refusal)

    def _blocks(self, after: list[list[ast.stmt]], loop: Loop) -> Iterator[tuple[list[ast.stmt], Scope]]:
        """The statements that have run since the State was made, in their order, function by function."""
        source = self._source
        frames = list(filter(source.is_script, stack(loop.frame)))[::-1]
        lines = [frame.f_lineno for frame in frames[:-1]] + [loop.node.lineno]
        shared = _last_shared(self._made_at, [(frame.f_code, line) for frame, line in zip(frames, lines, strict=True)])
        for statements, scalars in zip(after[: len(after) - shared - 1], self._scalars, strict=False):  # have returned
            yield statements, Scope(dict(loop.frame.f_locals) | scalars, loop.frame.f_globals)
        for depth, (frame, line) in list(enumerate(zip(frames, lines, strict=True)))[shared:]:
            before = [] if _is_expression(frame) else list(_before(source.tree(frame), line))
            self._saved.update(self._saved_targets(before, frame))
            if depth == shared:
                ended = [each for each in after[-depth - 1] if (each.end_lineno or 0) < line]
                later = [each for each in before if each.lineno > self._made_at[depth][1] and each not in ended]
                before = ended + later
            yield before, Scope.of(frame)

    def _up_to_training(self, blocks: list[tuple[list[ast.stmt], Scope]]) -> tuple[list[ast.stmt], list[Call]]:
        """The blocks' statements and calls, up to any that commits."""
        order, statements, calls = CallOrder(self._source), list[ast.stmt](), list[Call]()
        for block, scope in blocks:
            for statement in block:
                made = list(order.of([statement], scope))
                if any(called(each.node) == "commit" for each in made):
                    return statements, calls
                statements.append(statement)
                calls += made
        return statements, calls

    def _saved_targets(self, statements: list[ast.stmt], frame: FrameType) -> Iterator[ast.expr]:
        """The items and attributes in State that the statements set."""
        for target in (each for statement in _plain(statements) for each in _targets(statement)):
            if isinstance(target, ast.Subscript | ast.Attribute):
                holder = value_of(target.value, frame)
                if (isinstance(holder, dict) or self._source.is_own_object(holder)) and self._source.is_trained(holder):
                    yield target

    def _check_first_values(self, statements: list[ast.stmt], loops: list[Loop]) -> None:
        for statement in _plain(statements):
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

    def _check_random_calls(self, calls: list[Call], loops: list[Loop]) -> None:
        kept: defaultdict[str, list[_Kept]] = defaultdict(list)
        trained = self._source.reached_from(loops[-1].node.body)
        for call in calls:
            for name in self._random.state_moved_by(call):
                if not (call.is_exit or called(call.node).startswith("set")):
                    kept[name].append(_Kept(self._suspects.get(name), call.scope.is_certain))
                elif kept[name]:
                    self._put_back(name, kept[name].pop(), call.scope.is_certain)
            for name in self._random.seeded_by(call):
                refusal = (
                    f"`{ast.unparse(call.node.func)}` is called at line {call.node.lineno}, after the State has "
                    f"restored the random state, so a resume would repeat the first steps' draws. {_FIX}"
                )
                self._suspects[name] = _Suspect(refusal, is_seed=True, is_certain=call.scope.is_certain)
            for name in self._random.drawn_by(call):
                if not (name in self._suspects and self._suspects[name].is_seed):
                    self._check_draw(name, call, trained)
        for loop in loops if self._suspects else ():
            for name in self._random.seeded_first(CallOrder(self._source).of(loop.node.body, Scope.of(loop.frame))):
                self._suspects.pop(name, None)

    def _put_back(self, name: str, kept: _Kept, is_certain: bool) -> None:
        """Under a condition, this counts only if what it undoes is under one too, which is taken to be the same."""
        if name in self._suspects and (is_certain or not (kept.is_certain and self._suspects[name].is_certain)):
            del self._suspects[name]
            if kept.suspect:
                self._suspects[name] = kept.suspect

    def _check_draw(self, name: str, draw: Call, trained: set[ast.AST]) -> None:
        call = draw.scope.site or draw.node
        statement = self._source.enclosing(call, ast.stmt)
        if not statement:
            return
        refusal = (
            f"`{ast.unparse(call.func)}` draws at line {call.lineno}, after the State has restored the random "
            f"state, so a resume would draw other numbers. {_FIX}"
        )
        is_trained_on = not (self._is_replaced(statement, trained) or self._is_unused(statement, trained))
        if is_trained_on or called(call) == "shuffle":
            raise StateError(refusal)
        self._suspects.setdefault(name, _Suspect(refusal, is_seed=False, is_certain=draw.scope.is_certain))

    def _is_replaced(self, statement: ast.stmt, trained: set[ast.AST]) -> bool:
        """Whether training sets the same variable, and so does not go on with this value."""
        source, keys = self._source, _keys(statement)
        scope = source.enclosing(statement, ast.FunctionDef)
        named = (each for each in trained if key_of(each) in keys)
        stores = (each for each in named if isinstance(getattr(each, "ctx", None), ast.Store))
        return any(type(each) is not ast.Name or source.enclosing(each, ast.FunctionDef) is scope for each in stores)

    def _is_unused(self, statement: ast.stmt, trained: set[ast.AST]) -> bool:
        """Whether what it sets is only logged, or is the one argument of a call with no result, as in a warm-up."""
        source, keys = self._source, _keys(statement)

        def is_dropped(read: ast.AST) -> bool:
            match source.enclosing(read, ast.stmt):
                case ast.Expr(ast.Call(ast.Name(), [_], []) as call) if read not in trained:
                    return "commit" not in map(called, source.reached_from([call]))
            return False

        reads = (each for each in source.nodes() if isinstance(getattr(each, "ctx", None), ast.Load))
        named = (each for each in reads if key_of(each) in keys)
        return all(any(map(is_logging, source.ancestors(each))) or is_dropped(each) for each in named)


def _last_shared(made_at: list[tuple[CodeType, int]], now: list[tuple[CodeType, int]]) -> int:
    """The depth of the innermost frame that has run since before the State was made, given two stacks' lines."""
    depth = 0
    while made_at[depth] == now[depth] and depth + 1 < min(len(made_at), len(now)):
        if made_at[depth + 1][0] is not now[depth + 1][0]:
            break
        depth += 1
    return depth


def _scalars(frame: FrameType, later: list[ast.stmt]) -> dict[str, object]:
    """The frame's variables that a condition may test, but for those that later statements set."""
    stored = {key for each in walk(later) if isinstance(each, ast.stmt) for key in _keys(each)}
    scalars = ((name, value) for name, value in frame.f_locals.items() if type(value) in SCALARS)
    return {name: UNKNOWN if name in stored else value for name, value in scalars}


def _is_expression(frame: FrameType) -> bool:
    """Whether it runs a lambda or a comprehension, which has no statements."""
    return frame.f_code.co_name.startswith("<") and frame.f_code.co_name != "<module>"


def _after(tree: ast.Module, frame: FrameType) -> Iterator[ast.stmt]:
    """The statements that follow the frame's line in its function."""
    for _, block, index in () if _is_expression(frame) else reversed(list(blocks_at(tree, frame.f_lineno))):
        yield from block[index + 1 :]


def _before(tree: ast.Module, line: int) -> Iterator[ast.stmt]:
    """The statements that precede a line in its function."""
    for _, block, index in blocks_at(tree, line):
        yield from block[:index]


def _plain(block: Iterable[ast.stmt]) -> Iterator[ast.stmt]:
    """The block's statements, with those in a `with` or a `try` in its place."""
    for statement in block:
        yield from _plain(statement.body) if isinstance(statement, ast.With | ast.Try) else [statement]


def _targets(statement: ast.stmt) -> list[ast.expr]:
    if isinstance(statement, ast.AnnAssign):
        return [statement.target] if statement.value else []
    targets = statement.targets if isinstance(statement, ast.Assign) else []
    return [each for target in targets for each in getattr(target, "elts", [target])]


def _keys(statement: ast.stmt) -> set[str]:
    return {key for target in _targets(statement) for key in targets_in(target)}
