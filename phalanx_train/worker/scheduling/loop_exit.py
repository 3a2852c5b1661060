"""Calls back when a script leaves its training loop, before it runs the code after the loop.

From Python 3.12 on, `sys.monitoring` watches only the lines outside the loop, so a step costs nothing. On 3.11 the
trace hook is on from a `commit()` until the next is certain to come, and off inside the functions that the loop calls.
"""

import inspect
import opcode
import sys
import threading
from collections.abc import Callable, Collection
from types import CodeType, FrameType
from typing import Any, NamedTuple

from phalanx_train.worker import resets

_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_TRIALS = 2  # calls from one place that must have been seen to end, before the trace hook is turned off for the next


class Bounds(NamedTuple):
    """What to watch after a `commit()`. The outer frame has the outermost loop; the inner one, the innermost."""

    lines: Collection[int]  # of the outer frame: while it runs these, it has not left the loop
    handlers: Collection[int] = ()  # the outer frame's `except` lines around the loop, after which the script goes on
    certain: int = 0  # a line of the inner frame from which it is sure to come to the next commit
    early: Collection[int] = ()  # lines of the inner frame at which it may leave the loop before the next commit
    raisers: Collection[str] = ()  # the script's functions that may raise an exception, or exit


class LoopExitWatch:
    """Calls `on_exit` when the script leaves its loop, with whether an exception led there.

    It is not called for a script that is crashing.
    """

    def __init__(self, on_exit: Callable[[bool], None], on_early_line: Callable[[], None]) -> None:
        self._on_exit, self._on_early_line = on_exit, on_early_line
        self._bounds = Bounds(())
        self._outer: FrameType | None = None
        self._inner_code: CodeType | None = None
        self._handled: BaseException | None = None  # the loop itself may run inside an `except` block
        self._raised = self._exiting = False

    def start(self, bounds: Bounds, inner: FrameType, outer: FrameType) -> None:
        """Watch from a commit on. `inner` and `outer` are the frames of the innermost and the outermost loop."""
        self._bounds, self._outer, self._inner_code = bounds, outer, inner.f_code
        self._handled, self._raised, self._exiting = sys.exception(), False, False

    def stop(self) -> None:
        """Stop watching, until the next `start`."""
        self._outer = self._handled = None

    def _on_line(self, frame: FrameType, line: int) -> None:
        bounds = self._bounds
        if line in bounds.early and frame.f_code is self._inner_code:
            self._on_early_line()
        if frame is self._outer and line not in bounds.lines:
            is_unwinding = sys.exception() is not self._handled or _instruction(frame) == "PUSH_EXC_INFO"
            if not is_unwinding or self._exiting or line in bounds.handlers:
                self._leave()

    def _on_exception(self, error: BaseException) -> None:
        if not isinstance(error, StopIteration):
            self._raised, self._exiting = True, isinstance(error, SystemExit) and not error.code

    def _leave(self) -> None:
        self.stop()
        self._on_exit(self._raised and not self._exiting)


class _Monitor(LoopExitWatch):
    """The watch that uses `sys.monitoring`."""

    def __init__(self, on_exit: Callable[[bool], None], on_early_line: Callable[[], None], tool: int) -> None:
        super().__init__(on_exit, on_early_line)
        self._api: Any = sys.monitoring  # type: ignore[attr-defined,unused-ignore]
        self._tool = tool
        self._codes: tuple[CodeType, ...] = ()
        events = self._api.events
        self._api.use_tool_id(tool, "phalanx")
        for event, callback in {
            events.LINE: self._line,
            events.PY_RETURN: self._return,
            events.RAISE: self._raise,
            events.PY_UNWIND: self._unwind,
        }.items():
            self._api.register_callback(tool, event, callback)
        self._api.set_events(tool, events.RAISE | events.PY_UNWIND)

    def start(self, bounds: Bounds, inner: FrameType, outer: FrameType) -> None:
        if bounds is not self._bounds:
            for code in self._codes:  # which enables the lines that were inside the last loop again
                self._api.set_local_events(self._tool, code, 0)
            self._codes = inner.f_code, outer.f_code
            for code in self._codes:
                self._api.set_local_events(self._tool, code, 0)  # an earlier epoch's watch may have disabled lines
                self._api.set_local_events(self._tool, code, self._api.events.LINE | self._api.events.PY_RETURN)
        super().start(bounds, inner, outer)

    def _line(self, code: CodeType, line: int) -> object:
        is_early = code is self._inner_code and line in self._bounds.early
        if not is_early and (code is not self._codes[-1] or line in self._bounds.lines):
            return self._api.DISABLE
        if self._outer:
            self._on_line(sys._getframe(1), line)
        return None

    def _return(self, *_: object) -> None:
        if sys._getframe(1) is self._outer:
            self._leave()

    def _raise(self, code: CodeType, offset: int, error: BaseException) -> None:
        if code is self._inner_code or sys._getframe(1) is self._outer:
            self._on_exception(error)

    def _unwind(self, *_: object) -> None:
        if sys._getframe(1) is self._outer:
            self._leave() if self._exiting else self.stop()


class _Tracer(LoopExitWatch):
    """The watch that uses the trace hook.

    Tracing slows all Python code, so a function that the loop calls runs without it.

    The hook comes back when that call's frame is freed. A function may keep its frame alive, as a stored traceback
    does, so this is done only for calls that were seen not to.
    """

    def __init__(self, on_exit: Callable[[bool], None], on_early_line: Callable[[], None]) -> None:
        super().__init__(on_exit, on_early_line)
        self._hook, self._local_hook = self._on_call, self._on_event
        self._earlier: Any = None  # a debugger's hook, or that of a coverage tool
        self._traced: dict[FrameType, Any] = {}  # each with the hook that it had
        self._trials: dict[tuple[int, int, int], int] = {}  # by place of call
        self._paused_for = 0  # the id of a `_Call`
        self._thread = 0

    def start(self, bounds: Bounds, inner: FrameType, outer: FrameType) -> None:
        super().start(bounds, inner, outer)
        self._earlier, self._thread = sys.gettrace(), threading.get_ident()
        self._traced = {inner: inner.f_trace, outer: outer.f_trace}
        inner.f_trace = outer.f_trace = self._local_hook
        sys.settrace(self._hook)

    def stop(self) -> None:
        if self._outer:
            if sys.gettrace() is self._hook:
                sys.settrace(self._earlier)
            for frame, earlier in self._traced.items():
                if frame.f_trace is self._local_hook:
                    frame.f_trace = earlier
            self._traced, self._paused_for, self._outer, self._handled = {}, 0, None, None

    def _on_event(self, frame: FrameType, event: str, argument: Any) -> None:
        if earlier := self._traced.get(frame):
            earlier(frame, event, argument)
        if event == "line":
            if frame.f_lineno == self._bounds.certain and frame.f_code is self._inner_code:
                self.stop()
            else:
                self._on_line(frame, frame.f_lineno)
        elif event == "exception":
            self._on_exception(argument[1])
        elif event == "return" and (instruction := _instruction(frame)) != "YIELD_VALUE":
            if frame is not self._outer:
                self._traced.pop(frame, None)
            elif instruction == "RETURN_VALUE" or self._exiting:
                self._leave()
            else:
                self.stop()

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        code, caller = frame.f_code, frame.f_back
        if code is self._inner_code:
            self._traced.setdefault(frame, None)
            return self._local_hook
        if caller is None or code.co_flags & _RESUMABLE or code.co_name in self._bounds.raisers:
            return None
        if frame.f_globals is globals():  # the end of a `_Call` must not make another
            return None
        place = id(caller.f_code), caller.f_lasti, id(code)
        call = _Call(self, place, self._trials.pop(place, 0))
        frame.f_trace_lines = False
        if call.trials >= _TRIALS:
            self._paused_for = id(call)
            sys.settrace(self._earlier)
        return call

    def ended(self, call: "_Call", current: FrameType | None) -> None:
        """Turn the hook on again: the call's frame has been freed, and `current` is running."""
        if is_prompt := current is not None and (id(current.f_code), current.f_lasti) == call.place[:2]:
            self._trials[call.place] = call.trials + 1
        if id(call) != self._paused_for:
            return
        self._paused_for = 0
        if not is_prompt:  # a traceback has held the frame, and the script has gone on unwatched
            while current and current is not self._outer:
                current = current.f_back
            line, self._raised = current.f_lineno if current else 0, True
            if line not in self._bounds.lines and line not in self._bounds.handlers:
                return
        if sys.gettrace() is self._earlier and threading.get_ident() == self._thread:
            sys.settrace(self._hook)


class _Call:
    """The trace hook of a function that the loop has called. It lives as long as that call's frame."""

    __slots__ = ("place", "tracer", "trials")

    def __init__(self, tracer: _Tracer, place: tuple[int, int, int], trials: int) -> None:
        self.tracer, self.place, self.trials = tracer, place, trials

    def __call__(self, *_: object) -> None:
        pass

    def __del__(self, frame: Callable[[], FrameType] = sys._getframe) -> None:  # `sys` may be gone at shutdown
        self.tracer.ended(self, frame().f_back)


def watch(on_exit: Callable[[bool], None], on_early_line: Callable[[], None]) -> LoopExitWatch:
    """The cheapest kind of watch that this Python offers."""
    if api := getattr(sys, "monitoring", None):
        for tool in (4, 3, 5, 2, 1, 0):  # the first two are not set aside for any kind of tool
            if api.get_tool(tool) is None:
                return _Monitor(on_exit, on_early_line, tool)
    return _Tracer(on_exit, on_early_line)


@resets.register
def _free_tools() -> None:
    if api := getattr(sys, "monitoring", None):
        for tool in (each for each in range(6) if api.get_tool(each) == "phalanx"):
            api.set_events(tool, 0)
            for event in (api.events.LINE, api.events.PY_RETURN, api.events.RAISE, api.events.PY_UNWIND):
                api.register_callback(tool, event, None)
            api.free_tool_id(tool)


def _instruction(frame: FrameType) -> str:
    return opcode.opname[frame.f_code.co_code[frame.f_lasti]]
