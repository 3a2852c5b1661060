"""Takes a snapshot of a script's last step, for the cold tier, though no `commit()` knows that it is the last.

It is taken as the script leaves its outermost loop: what follows may load other weights, merge adapters or destroy the
process group.
"""

import ast
import dis
import functools
import itertools
import logging
from collections.abc import Callable
from types import FrameType
from typing import NamedTuple

from phalanx_train.errors import StateError
from phalanx_train.worker.batches.position import Position
from phalanx_train.worker.checks.loops import Loop, has_break
from phalanx_train.worker.checks.source import ScriptAnalysis, ValueOrigin
from phalanx_train.worker.checks.syntax import called, walk
from phalanx_train.worker.checks.unset import is_read_after
from phalanx_train.worker.contents.gradients import Gradients
from phalanx_train.worker.scheduling import loop_exit
from phalanx_train.worker.scheduling.deferral import last_lines
from phalanx_train.worker.scheduling.loop_exit import Bounds
from phalanx_train.worker.script_code import release, stack
from phalanx_train.worker.snapshot.snapshotter import Snapshotter

log = logging.getLogger(__name__)

_JUMPS = (ast.Break, ast.Continue, ast.Return, ast.Raise)


class _Site(NamedTuple):
    """A place that calls `commit()`. Frames are counted from its caller."""

    bounds: Bounds | None  # None if no loop is known
    inner: int = 0
    outer: int = 0
    is_in_loop: bool = True
    is_one_pass: bool = False  # its only loop is over data
    may_stop_after_pass: bool = False  # it may leave `state.epochs` once the code after a pass has changed the state
    stays_ended: bool = False  # a script that is resumed from the end of the loop goes on after it


class LastStep:
    """Watches for the end of the script's loop after each commit, and saves the step there."""

    def __init__(
        self,
        snapshotter: Snapshotter,
        position: Position,
        source: ScriptAnalysis,
        gradients: Gradients,
        loops: Callable[[FrameType], list[Loop]],
    ) -> None:
        """`loops` gives those around a `commit()`, innermost first."""
        self._snapshotter, self._source, self._gradients, self._loops = snapshotter, source, gradients, loops
        self._position = position
        self._watch = loop_exit.watch(self._on_exit, self._on_early_line)
        self._sites: dict[tuple[tuple[int, int], ...], _Site] = {}
        self._start: Callable[[], None] | None = None
        self._step = 0
        self._in_next_step = self._has_ended_pass = self._stays_ended = False

    def stop(self) -> None:
        """Stop watching for the end of the loop, since another step has been committed."""
        self._watch.stop()
        self._start = None

    def commit(self, caller: FrameType, step: int, ends_pass: Callable[[], bool]) -> bool:
        """Find the loop to watch, and return whether a snapshot is due now.

        One is due at a pass's last batch if the loop's end would be too late for it. Once its only pass is over, a
        resumed script would begin another. One that stops between two epochs would run the code after the pass a second
        time.
        """
        frames = list(stack(caller))
        key = tuple([(id(frame.f_code), frame.f_lasti) for frame in frames])
        if is_new := (site := self._sites.get(key)) is None:
            site = self._sites[key] = self._read(frames)
        assert site
        self._step, self._in_next_step, self._stays_ended = step, False, site.stays_ended
        if is_new and not site.is_in_loop:
            self._start = self.save
        elif site.bounds:
            self._start = functools.partial(self._watch.start, site.bounds, frames[site.inner], frames[site.outer])
        is_due = (site.may_stop_after_pass or (site.is_one_pass and not self._has_ended_pass)) and ends_pass()
        self._has_ended_pass |= is_due
        return is_due

    def start(self) -> None:
        """Watch for the end of the loop, unless this step has its snapshot, and that has left the GPU."""
        start, self._start = self._start, None
        if start and (self._snapshotter.last_step < self._step or self._snapshotter.is_copying):
            start()

    def save(self, step: int = 0, waits_long: bool = True, final: bool = True) -> None:
        """Take a snapshot of the step, unless it has one, and wait for it.

        A failure does not stop the script, which may be about to save its result. The agent fails the job.
        """
        self._snapshotter.join()  # what the script does next could tear a snapshot that is under way
        if (step := step or self._step) > self._snapshotter.last_step:
            try:
                with self._position.leaving():
                    captured = self._snapshotter.capture(step)
                self._snapshotter.write(captured, urgent=True, final=final, waits_long=waits_long)
                self._snapshotter.join()
            except StateError as error:
                log.error("phalanx: step %d is not saved: %s", step, error)

    def _on_early_line(self) -> None:
        self._in_next_step |= self._gradients.has_stepped

    def _on_exit(self, by_exception: bool) -> None:
        """Save the step as the script leaves its loop. After an exception, wait only briefly for the other ranks."""
        self._snapshotter.join()
        if not (self._in_next_step or (by_exception and self._gradients.has_stepped)):
            is_resumable = self._stays_ended and not (by_exception or self._gradients.accumulating)
            self.save(waits_long=not by_exception, final=not is_resumable)

    def _read(self, frames: list[FrameType]) -> _Site:
        source = self._source
        source.learn([frame for frame in frames if source.is_script(frame)])
        loops = self._loops(frames[0])
        self._position.phases.commit(loops, source)
        may_stop = len(loops) > 1 and _may_stop_after_pass(loops[-1], source)
        raisers = {each.name for each in source.nodes() if isinstance(each, ast.FunctionDef) and _raises(each)}
        stays_ended = bool(loops) and _stays_ended(loops[-1], source, raisers)
        release(frames)
        if not loops:
            return _without_loops(frames, source)
        inner, outer = loops[0], loops[-1]
        line = inner.frame.f_lineno
        before = [each for each in walk(inner.node.body) if isinstance(each, ast.If) and _end(each) < line]
        tries = (each for each in source.ancestors(outer.node) if isinstance(each, ast.Try))
        handlers = (handler for each in tries for handler in each.handlers if not _raises(handler))
        bounds = Bounds(
            set(range(outer.node.lineno, _end(outer.node.body[-1]) + 1)) - last_lines(outer),
            {number for each in handlers for number in range(each.body[0].lineno, _end(each) + 1)},
            _certain_line(inner, frames, source, raisers),
            {each.lineno for each in before if _may_leave([each], ())},
            raisers,
        )
        origin = source.origin(outer.header)
        is_over_data = origin & (ValueOrigin.BATCHES | ValueOrigin.LOADER | ValueOrigin.SAVED) and isinstance(
            outer.node, ast.For
        )
        is_one_pass = len(loops) == 1 and bool(is_over_data)
        stays_ended &= not (is_over_data or bounds.handlers)
        depths = frames.index(inner.frame), frames.index(outer.frame)
        return _Site(bounds, *depths, True, is_one_pass, may_stop, stays_ended)


def _stays_ended(loop: Loop, source: ScriptAnalysis, raisers: set[str]) -> bool:
    """Whether it ends only when its steps or epochs have run out, and the code after it needs none of its variables."""
    if isinstance(loop.node, ast.While):
        counts = isinstance(loop.header, ast.Compare) and source.follows_step(loop.header)
    else:
        counts = bool(source.origin(loop.header) & (ValueOrigin.STEP | ValueOrigin.EPOCHS))
    returns = any(isinstance(each, ast.Return) or called(each) in ("exit", *raisers) for each in walk(loop.node.body))
    return counts and not (returns or has_break(loop) or is_read_after(loop, source))


def _may_stop_after_pass(loop: Loop, source: ScriptAnalysis) -> bool:
    exits = [index for index, (each, frame) in enumerate(loop.rest) if frame is loop.frame and _may_leave([each], ())]
    before = loop.rest[: max(exits, default=0)]
    return bool(source.origin(loop.header) & ValueOrigin.EPOCHS) and any(
        source.matters([each], at) for each, at in before
    )


def _without_loops(frames: list[FrameType], source: ScriptAnalysis) -> _Site:
    """The site of a commit whose loop is in a library, a comprehension or code without source, or that has no loop."""
    for depth, frame in reversed(list(enumerate(frames))):
        if source.is_script(frame) and not source.tree(frame).body and (lines := _compiled_loop(frame)):
            return _Site(Bounds(lines), depth, depth)
    for depth, (callee, frame) in enumerate(itertools.pairwise(frames), start=1):
        if source.is_script(frame) and (not source.is_script(callee) or callee.f_code.co_name.endswith("comp>")):
            return _Site(Bounds({frame.f_lineno}), depth, depth, is_in_loop=False)
    return _Site(None, is_in_loop=False)


def _compiled_loop(frame: FrameType) -> range:
    """The lines of the outermost loop that the frame is in, going by the backward jumps of its bytecode."""
    code = list(dis.get_instructions(frame.f_code))
    jumps = [
        (each.argval, each.offset) for each in code if "BACKWARD" in each.opname and "INTERRUPT" not in each.opname
    ]
    spans = [(first, last) for first, last in jumps if first <= frame.f_lasti <= last]
    inside = (each for each in code if any(first <= each.offset <= last for first, last in spans))
    lines = [each.positions.lineno for each in inside if each.positions and each.positions.lineno]
    return range(min(lines, default=0), max(lines, default=-1) + 1)


def _certain_line(loop: Loop, frames: list[FrameType], source: ScriptAnalysis, raisers: set[str]) -> int:
    """The first line of the loop's body from which every path leads to the commit; 0 if there is none."""
    for frame in frames[: frames.index(loop.frame)]:  # the helpers through which the loop commits
        if not source.is_script(frame):
            return 0
        functions = (each for each in ast.walk(source.tree(frame)) if isinstance(each, ast.FunctionDef))
        around = [each for each in functions if each.lineno <= frame.f_lineno <= _end(each)]
        path = _straight_path(around[-1].body, frame.f_lineno) if around else []
        if not path or _may_leave(path, raisers):
            return 0
    path = _straight_path(loop.node.body, loop.frame.f_lineno)
    sure = list(itertools.takewhile(lambda each: not _may_leave([each], raisers), reversed(path)))
    line = sure[-1].lineno if sure else 0
    # A line that it shares with the loop's header or with the commit may be seen again before the next iteration.
    return line if _end(loop.header) < line < loop.frame.f_lineno else 0


def _straight_path(block: list[ast.stmt], line: int) -> list[ast.stmt]:
    """The statements up to and with the one on that line; none if that one is under a condition."""
    for index, statement in enumerate(block):
        if statement.lineno <= line <= _end(statement):
            if isinstance(statement, ast.With):
                rest = _straight_path(statement.body, line)
                return rest and block[:index] + rest
            return block[: index + 1] if isinstance(statement, ast.Expr | ast.Assign) else []
    return []


def _may_leave(nodes: list[ast.stmt], raisers: set[str] | tuple[()]) -> bool:
    return any(isinstance(each, _JUMPS) or called(each) in ("next", "exit", *raisers) for each in walk(nodes))


def _raises(node: ast.AST) -> bool:
    return any(isinstance(each, ast.Raise) or called(each) == "exit" for each in ast.walk(node))


def _end(node: ast.stmt | ast.expr | ast.ExceptHandler) -> int:
    return node.end_lineno or node.lineno
