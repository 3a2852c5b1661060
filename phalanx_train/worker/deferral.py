"""Takes a snapshot where a resumed script will begin: at the top of an iteration, which need not be at `commit()`.

A script may evaluate, save or step a scheduler after `commit()`, or after its inner loop's last iteration. A script
resumed from a snapshot of before that would leave it out. So Python's trace hook follows the loop's frame for the rest
of that one iteration. Scripts with nothing of the kind are not traced.
"""

import ast
import opcode
import re
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, Generic, NamedTuple, TypeVar

from phalanx_train.worker.checks.loops import Loop
from phalanx_train.worker.checks.source import UNKNOWN, Origin, Source, called, is_logging, value_of, walk

T = TypeVar("T")

_COLLECTIVES = re.compile(r"barrier|reduce|gather|scatter|broadcast|all_to_all|wait_for_everyone|synchronize")


class Stage(NamedTuple):
    """A loop whose iteration is to end before the snapshot."""

    loop: Loop
    inner_end_counts: bool  # when the loop inside it has run out, the snapshot waits for this one too
    by_epochs: bool  # `state.epochs` says when, since it must move on first
    by_flag: bool  # as `while not done`, which a resumed script would enter again after its last iteration


def plan(loops: list[Loop], source: Source, in_pass: bool, may_end_pass: bool) -> list[Stage]:
    """The loops to follow, innermost first; none if `commit()` is as good a place."""

    def matters(loop: Loop) -> bool:
        return any(source.matters([each], frame) or _involves_peers(each, frame) for each, frame in loop.rest)

    stages = []
    for loop in loops:
        origin = source.origin(loop.header)
        by_epochs = bool(origin & Origin.EPOCHS) and isinstance(loop.node, ast.For) and not origin & Origin.BATCHES
        # A loop that works out its place from the step would resume at its next iteration.
        moves_on = bool(origin & Origin.STEP) and (isinstance(loop.node, ast.For) or matters(loop))
        stages.append(Stage(loop, moves_on or (by_epochs and not in_pass), by_epochs, _is_flag(loop)))
    if not stages:
        return []
    first, last = stages[0], stages[-1]
    own = (statement for statement, frame in first.loop.rest if frame is first.loop.frame)
    leaves = any(isinstance(each, ast.Break | ast.Return) for each in walk(own))
    is_by_step = bool(source.origin(last.loop.header) & Origin.STEP) and not last.by_flag
    stays_left = isinstance(last.loop.node, ast.While) and is_by_step
    waits = (
        first.by_epochs
        or first.by_flag
        or matters(first.loop)
        or (leaves and (not stays_left or any(map(matters, loops))))
        or (may_end_pass and len(stages) > 1 and stages[1].inner_end_counts)
    )
    return stages if waits else []


def _is_flag(loop: Loop) -> bool:
    tests = loop.header.values if isinstance(loop.header, ast.BoolOp) else [loop.header]
    flags = (each.operand if isinstance(each, ast.UnaryOp) else each for each in tests)
    return isinstance(loop.node, ast.While) and any(isinstance(each, ast.Name | ast.Attribute) for each in flags)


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
    would take another step. With no `stages`, it waits for the end of the epoch.
    """

    def __init__(self, stages: list[Stage], capture: Callable[[bool], T], write: Callable[[T, bool], None]) -> None:
        """`capture` is told whether the next batch may be fetched before the write; `write`, whether it is final."""
        self._stages = stages
        self._capture = capture
        self._write = write
        self._captured: T | None = None
        self._raising = False
        self._earlier = sys.gettrace()  # a debugger's, or that of a coverage tool
        self._earlier_local: Any = None
        self._waiting = True
        if stages:
            self._follow()
            sys.settrace(lambda *_: None)

    def end_epoch(self) -> None:
        """`state.epochs` has moved on."""
        if self.cancel():
            self._write(self._capture(False), False)

    def cancel(self) -> bool:
        """Returns whether the snapshot was still to be taken."""
        waiting, self._waiting = self._waiting, False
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
            self._raising |= not issubclass(argument[0], SystemExit | StopIteration)
        elif event == "line":
            self._on_line(frame)
        elif event == "return" and not _yields(frame):
            while self._stages and self._stages[0].loop.frame is frame:
                self._leave()

    def _on_line(self, frame: FrameType) -> None:
        while self._stages and (stage := self._stages[0]).loop.frame is frame:
            node, line = stage.loop.node, frame.f_lineno
            if not node.lineno <= line <= (node.body[-1].end_lineno or line):
                self._leave()
                continue
            at_header = line <= (stage.loop.header.end_lineno or line)
            self._raising &= not at_header  # the script has caught it, and goes on
            if at_header and self._captured is None and not stage.by_epochs:
                may_go_on = bool(self._stages[1:]) and self._stages[1].inner_end_counts
                self._captured = self._capture(may_go_on)
                if not (may_go_on or stage.by_flag):
                    self._finish(final=False)
                    return
            if line >= node.body[0].lineno and self._captured is not None:
                self._finish(final=False)
            return

    def _leave(self) -> None:
        ran_out, outer = self._captured is not None and not self._stages[0].by_flag, self._stages[1:]
        if self._raising:  # the rest of the iteration has not been done
            self.cancel()
        elif outer and (outer[0].inner_end_counts or not ran_out):
            self._stages[0].loop.frame.f_trace = self._earlier_local
            self._stages, self._captured = outer, None
            self._follow()
        else:
            self._finish(final=not ran_out)

    def _finish(self, final: bool) -> None:
        self.cancel()
        self._write(self._capture(False) if self._captured is None else self._captured, final)


def _yields(frame: FrameType) -> bool:
    return opcode.opname[frame.f_code.co_code[frame.f_lasti]] in ("YIELD_VALUE", "RESUME")  # the second from 3.13 on
