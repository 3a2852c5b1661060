"""Takes a snapshot where a resumed script will begin: at the top of an iteration, which need not be at `commit()`.

A script may evaluate, save or step a scheduler after `commit()`, or after its inner loop's last iteration. A script
resumed from a snapshot of before that would leave it out. And one that is resumed with no iteration left lacks the
loop's variables, which the code after the loop may read. So Python's trace hook follows the loop's frame for the rest
of that one iteration. Scripts with nothing of the kind are not traced.
"""

import ast
import contextlib
import opcode
import re
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, Generic, NamedTuple, TypeGuard, TypeVar

from phalanx_train.worker.checks.loops import Loop
from phalanx_train.worker.checks.source import ScriptAnalysis, ValueOrigin
from phalanx_train.worker.checks.syntax import UNKNOWN, called, is_logging, value_of, walk
from phalanx_train.worker.checks.unset import is_read_after

T = TypeVar("T")

_COLLECTIVES = re.compile(r"barrier|reduce|gather|scatter|broadcast|all_to_all|wait_for_everyone|synchronize")


class OpenLoop(NamedTuple):
    """A loop whose iteration is to end before the snapshot."""

    loop: Loop
    inner_end_counts: bool  # when the loop inside it has run out, the snapshot waits for this one too
    by_epochs: bool  # `state.epochs` says when, since it must move on first
    by_flag: bool  # as `while not done`, which a resumed script would enter again after its last iteration
    is_over: bool  # a script that is resumed at this step would leave this loop before it came to the one inside
    is_read_after: bool  # this may be its last iteration, and the code after it reads its variables
    exits: list[ast.If]  # at its top, by which an iteration may end the loop before it has done anything
    last_lines: frozenset[int] = frozenset()  # from which the script is sure to leave this loop, its outermost


class DataPosition(NamedTuple):
    """Where in its data the script has committed."""

    in_pass: bool  # of `state.batches`
    may_end_pass: bool
    is_in_stream: bool  # a pass with no length, which may end at any batch
    stays_in_pass: bool  # the snapshot is for a script that may stop in the code after the pass
    leaves_remainder: bool  # the pass has batches left, but fewer than a step takes


def plan(loops: list[Loop], source: ScriptAnalysis, place: DataPosition) -> list[OpenLoop] | None:
    """The loops to follow before the snapshot, innermost first.

    The list is empty if `commit()` is as good a place. None means that a resume from this step would be wrong.
    """
    if loops and place.leaves_remainder and is_read_after(loops[0], source):  # a resumed pass might make no step
        return None

    def matters(loop: Loop) -> bool:
        return any(source.matters([each], frame) or _involves_peers(each, frame) for each, frame in loop.rest)

    stages: list[OpenLoop] = []
    for loop in loops:
        origin = source.origin(loop.header)
        by_epochs = (
            bool(origin & ValueOrigin.EPOCHS) and isinstance(loop.node, ast.For) and not origin & ValueOrigin.BATCHES
        )
        # A loop that works out its place from the step would resume at its next iteration.
        moves_on = bool(origin & ValueOrigin.STEP) and (isinstance(loop.node, ast.For) or matters(loop))
        is_over = loop is not loops[0] and _is_over(loop, source)
        exits = _exits_at_top(loop)
        is_read = is_read_after(loop, source) and (bool(exits) or _may_be_last(loop, source, place))
        needs_inner = bool(stages) and stages[-1].is_read_after and not place.stays_in_pass
        counts = moves_on or (by_epochs and not place.in_pass) or is_over
        counts |= needs_inner and (by_epochs or ValueOrigin.STEP in origin)
        stages.append(OpenLoop(loop, counts, by_epochs, _is_flag(loop, exits, source), is_over, is_read, exits))
    if not stages:
        return []
    first = stages[0]
    own = (statement for statement, frame in first.loop.rest if frame is first.loop.frame)
    leaves = any(isinstance(each, ast.Break | ast.Return) or called(each) == "exit" for each in walk(own))
    waits = (
        first.by_epochs
        or first.by_flag
        or first.is_read_after
        or any(each.is_over for each in stages)
        or matters(first.loop)
        or leaves
        or (place.may_end_pass and len(stages) > 1 and stages[1].inner_end_counts)
    )
    return [*stages[:-1], stages[-1]._replace(last_lines=last_lines(loops[-1]))] if waits else []


def last_lines(loop: Loop) -> frozenset[int]:
    """The lines of the branches that end by leaving the loop, as `if stop: load_best(); break` does.

    They belong with the code after the loop: no later step would have seen what they do. So does an inner loop's
    `break`, if this loop is then left by the same test, or by a flag that the branch sets.
    """
    inner = [each for each in walk(loop.node.body) if isinstance(each, ast.For | ast.While)]
    functions = (each for each in walk(loop.node.body) if isinstance(each, ast.FunctionDef))
    in_loops, in_functions = set(walk(inner)), set(walk(functions))
    branches = [each for each in walk(loop.node.body) if isinstance(each, ast.If) and each not in in_functions]
    leaving = [each for each in branches if _ends_loop(each.body[-1], each in in_loops)]
    tests = {ast.unparse(each.test) for each in leaving if each in loop.node.body}
    if isinstance(loop.node, ast.While):
        tests.add(ast.unparse(loop.header).partition("not ")[2])
    for branch in branches:
        flags = (line.removesuffix(" = True") for line in map(ast.unparse, branch.body) if line.endswith(" = True"))
        if isinstance(branch.body[-1], ast.Break) and tests & {ast.unparse(branch.test), *flags}:
            leaving.append(branch)
    lines: set[int] = set()
    for branch in leaving:
        own = range(
            max((branch.test.end_lineno or 0) + 1, branch.body[0].lineno), (branch.body[-1].end_lineno or 0) + 1
        )
        if loop.frame.f_lineno not in own and not any(isinstance(each, ast.Continue) for each in walk(branch.body)):
            lines.update(own)
    return frozenset(lines)


def _ends_loop(statement: ast.stmt, is_in_inner_loop: bool) -> bool:
    match statement:
        case ast.Break():
            return not is_in_inner_loop
        case ast.Expr(ast.Call(args=[] | [ast.Constant(0)]) as call):
            return called(call) == "exit"
    return isinstance(statement, ast.Return)


def _before_commit(loop: Loop) -> Iterator[ast.stmt]:
    """The statements of the loop's body that come before the one that is running."""
    return (each for each in loop.node.body if (each.end_lineno or 0) < loop.frame.f_lineno)


def _is_exit(statement: ast.stmt) -> TypeGuard[ast.If]:
    """Whether it is an `if` that ends by leaving the loop."""
    return isinstance(statement, ast.If) and _ends_loop(statement.body[-1], False)


def _exits_at_top(loop: Loop) -> list[ast.If]:
    """The exits that an iteration meets before it has done anything: before its first call, other than to log."""
    exits = []
    for each in _before_commit(loop):
        if _is_exit(each) and not each.orelse:
            exits.append(each)
        elif any(isinstance(node, ast.Call) and not is_logging(node) for node in ast.walk(each)):
            break
    return exits


def _is_over(loop: Loop, source: ScriptAnalysis) -> bool:
    """Whether the step has passed its limit: `while state.step < N`, or `if state.step >= N: break`.

    Any exit before the commit counts, and not only those at the top.
    """
    limits = [(each.test, True) for each in _before_commit(loop) if _is_exit(each)]
    limits += [(loop.header, False)] if isinstance(loop.node, ast.While) else []
    return any(source.follows_step(test) and _truth(test, loop.frame) is ends for test, ends in limits)


def _may_be_last(loop: Loop, source: ScriptAnalysis, place: DataPosition) -> bool:
    """Whether the loop may run out after this iteration."""
    match loop.node:
        case ast.While(test):
            is_settled = isinstance(test, ast.Constant) or source.follows_step(test)
            return not (is_settled and _truth(test, loop.frame))
        case ast.For(ast.Name(index), ast.Call(ast.Name("range"), [stop] | [_, stop])):
            return _truth(ast.parse(f"{index} + 1 < ({ast.unparse(stop)})", mode="eval").body, loop.frame) is not True
    is_over_data = source.origin(loop.header) & (ValueOrigin.BATCHES | ValueOrigin.LOADER)
    return place.may_end_pass or place.is_in_stream or not is_over_data


def _truth(test: ast.expr, frame: FrameType) -> bool | None:
    """The value of a test in the frame; None if it cannot be worked out without calling the script's code."""
    calls = {called(each) for each in ast.walk(test) if isinstance(each, ast.Call | ast.NamedExpr)}
    if calls <= {"len", "min", "max", "int"}:
        with contextlib.suppress(Exception):
            return bool(eval(compile(ast.Expression(test), "<limit>", "eval"), frame.f_globals, frame.f_locals))
    return None


def _is_flag(loop: Loop, exits: list[ast.If], source: ScriptAnalysis) -> bool:
    """Whether it is a `while` that may end on anything but a comparison of the step."""
    tests = [loop.header, *(each.test for each in exits)]
    parts = (part for each in tests for part in (each.values if isinstance(each, ast.BoolOp) else [each]))
    return isinstance(loop.node, ast.While) and not all(
        isinstance(each, ast.Constant) or (isinstance(each, ast.Compare) and source.follows_step(each))
        for each in parts
    )


def _involves_peers(statement: ast.stmt, frame: FrameType) -> bool:
    """Whether it has a collective, or calls what only another rank has.

    DDP's ranks wait for each other at a snapshot, so none may take it before a collective if another takes it after.
    """
    for node in ast.walk(statement):
        if isinstance(node, ast.Call) and not is_logging(node):
            owner = node.func.value if isinstance(node.func, ast.Attribute) else node.func
            is_absent = value_of(owner, frame) is None or (
                isinstance(owner, ast.Name) and value_of(owner, frame) is UNKNOWN and owner.id not in frame.f_builtins
            )
            if is_absent or _COLLECTIVES.search(called(node)):
                return True
    return False


class Deferral(Generic[T]):
    """Follows the script from a `commit()` to the top of its next iteration.

    It captures the state at the loop's header, before the next batch is fetched, and writes that once it has seen
    where the loop goes. If the script breaks out of all its loops, the snapshot is final: a script resumed from there
    would take another step. So it is if a resumed script would lack the variables of a loop that has run out.
    With no `stages`, it waits for the end of the epoch.
    """

    def __init__(
        self,
        stages: list[OpenLoop],
        capture: Callable[[bool, bool], T],
        write: Callable[[T, bool, bool], None],
        then: Callable[[], None],
    ) -> None:
        """`capture` is told whether the next batch may be fetched before the write, and whether the snapshot is final.

        `write` is told the second too, and whether the script has left its loops. `then` is called once
        this has stopped following the script, with or without a snapshot.
        """
        self._then = then
        self._stages = stages
        self._capture = capture
        self._write = write
        self._captured: T | None = None
        self._raising = False
        self._earlier = sys.gettrace()  # a debugger's, or that of a coverage tool
        self._earlier_local: Any = None
        self.waiting = True
        if stages:
            self._follow()
            sys.settrace(lambda *_: None)

    def end_epoch(self, is_last: bool) -> None:
        """Take the snapshot now, if it is still to be taken, since `state.epochs` has moved on."""
        final = any(
            (is_last and stage.is_read_after) or any(_truth(each.test, stage.loop.frame) for each in stage.exits)
            for stage in self._stages
            if stage.by_epochs
        )
        if self.cancel():
            self._write(self._capture(False, final), final, final)
            self._then()

    def cancel(self) -> bool:
        """Stop following the script, and return whether the snapshot was still to be taken."""
        waiting, self.waiting = self.waiting, False
        if self._stages:
            self._stages[0].loop.frame.f_trace = self._earlier_local
            self._stages = []
            sys.settrace(self._earlier)
        return waiting

    def _follow(self) -> None:
        frame = self._stages[0].loop.frame
        self._earlier_local, frame.f_trace = frame.f_trace, self._on_event

    def _on_event(self, frame: FrameType, event: str, argument: Any) -> None:
        if event == "exception":
            is_clean_exit = isinstance(argument[1], SystemExit) and not argument[1].code
            self._raising |= not (is_clean_exit or issubclass(argument[0], StopIteration))
        elif event == "line":
            self._on_line(frame)
        elif event == "return" and not _yields(frame):
            while self._stages and self._stages[0].loop.frame is frame:
                self._leave()
            if frame.f_trace and frame.f_trace not in (self._earlier_local, self._on_event):
                frame.f_trace(frame, event, argument)  # `then` has begun to watch the frame, and would miss its end

    def _on_line(self, frame: FrameType) -> None:
        last = self._stages[-1]
        if frame is last.loop.frame and frame.f_lineno in last.last_lines and not self._raising:
            self._captured = None
            self._finish(final=True, has_left=True)
        while self._stages and (stage := self._stages[0]).loop.frame is frame:
            node, line = stage.loop.node, frame.f_lineno
            if not node.lineno <= line <= (node.body[-1].end_lineno or line):
                self._leave()
                continue
            is_over = any(each.is_over for each in self._stages[1:])
            at_header = line <= (stage.loop.header.end_lineno or line)
            self._raising &= not at_header  # the script has caught it, and goes on
            if at_header and self._captured is None and not stage.by_epochs:
                may_go_on = is_over or stage.is_read_after or any(each.inner_end_counts for each in self._stages[1:2])
                self._captured = self._capture(may_go_on, False)
                if not (may_go_on or stage.by_flag):
                    self._finish(final=False)
                    return
            is_past_exits = all(line > (each.end_lineno or line) for each in stage.exits)
            if line >= node.body[0].lineno and is_past_exits and self._captured is not None:
                self._give_up() if is_over else self._finish(final=False)
            return

    def _leave(self) -> None:
        ran_out, outer = self._captured is not None and not self._stages[0].by_flag, self._stages[1:]
        if self._raising:  # the rest of the iteration has not been done
            self._give_up()
        elif outer and (outer[0].inner_end_counts or not ran_out):
            self._stages[0].loop.frame.f_trace = self._earlier_local
            self._stages, self._captured = outer, None
            self._follow()
        else:
            self._finish(final=not ran_out or self._stages[0].is_read_after, has_left=not outer)

    def _give_up(self) -> None:
        self.cancel()
        self._then()

    def _finish(self, final: bool, has_left: bool = False) -> None:
        self.cancel()
        self._write(self._capture(False, final) if self._captured is None else self._captured, final, has_left)
        self._then()


def _yields(frame: FrameType) -> bool:
    return opcode.opname[frame.f_code.co_code[frame.f_lasti]] in ("YIELD_VALUE", "RESUME")  # the second from 3.13 on
