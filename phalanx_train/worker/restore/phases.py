"""Undoes the code between two training loops, which a script that resumes in the second runs again.

That code may lower the learning rate, load the best weights, or draw in an evaluation. The checkpoint has all that.
"""

import ast
from collections.abc import Callable
from types import FrameType

from phalanx_train.worker.checks.loops import Loop
from phalanx_train.worker.checks.source import ScriptAnalysis
from phalanx_train.worker.checks.syntax import key_of
from phalanx_train.worker.checks.updates import assigned
from phalanx_train.worker.script_code import stack


class Phases:
    """Knows which of the script's outermost loops is under way, by its lines and those of its callers."""

    def __init__(self, rewind: Callable[[], Callable[[], None]]) -> None:
        self._rewind = rewind
        self._header: list[int] = []  # the lines at which it asks State where to begin
        self._callers: list[int] = []
        self._headers: dict[ast.AST, list[int]] = {}  # of each loop that has been seen
        self._is_later = False  # another loop has come before it
        self.is_awaited = False  # the script has resumed, and not come to it. One that has been edited may never
        self._undo: Callable[[], None] | None = None

    def capture(self) -> tuple[list[int], list[int], bool]:
        """The lines of the loop that is under way and of its callers, and whether another loop came before it."""
        return self._header, self._callers, self._is_later

    def reinstate(self, saved: tuple[list[int], list[int], bool]) -> None:
        """Wait for the script to come to the loop that was under way."""
        self._header, self._callers, self._is_later = saved
        self.is_awaited = True

    def ask(self, frame: FrameType) -> None:
        """Note the restored state at the first loop, and put it back at the saved one.

        Called while `is_awaited`, when the script reads `state.step`, or calls `state.epochs` or `state.batches`.
        """
        if self._is_later and self._undo is None:
            self._undo = self._rewind()
        if frame.f_lineno in self._header and _callers(frame) == self._callers:
            undo, self._undo, self.is_awaited = self._undo, None, False
            if undo:
                undo()

    def commit(self, loops: list[Loop], source: ScriptAnalysis) -> None:
        """Note which loop is under way. `loops` are those around a `commit()`, innermost first."""
        if loops:
            outermost = loops[-1]
            if outermost.node not in self._headers:
                self._headers[outermost.node] = _header(outermost, source)
            header, callers = self._headers[outermost.node], _callers(outermost.frame)
            if (header, callers) != (self._header, self._callers):
                self._is_later = bool(self._header) and not self.is_awaited
                self._header, self._callers = header, callers
        self._undo, self.is_awaited = None, False


def _callers(frame: FrameType) -> list[int]:
    return [each.f_lineno for each in stack(frame)][1:]


def _header(loop: Loop, source: ScriptAnalysis) -> list[int]:
    """The lines at which a loop may ask State where to begin.

    They are its header, the lines that set the header's variables, as `start = state.step` does, and an `if` or a `for`
    that opens its body.
    """
    before = (each for each in getattr(source.parent(loop.node), "body", []) if each.lineno < loop.node.lineno)
    makers = {key: each for each in before for key in assigned(each)}
    keys = set(map(key_of, ast.walk(loop.header)))
    used = [] if keys & {".step", ".epochs", ".batches"} else [makers[key] for key in makers if key in keys]
    lines = [line for each in used for line in range(each.lineno, each.end_lineno + 1)]
    first = loop.node.body[0]
    return [*lines, *range(loop.node.lineno, first.lineno + isinstance(first, ast.If | ast.For))]
